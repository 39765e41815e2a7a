"""Messages to tokens and features. Each image, video and sound is decoded, processed and encoded once."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor

from omni.modules.encoding.chat_text import ChatText
from omni.modules.encoding.clips import Clip, Clips
from omni.modules.encoding.refusals import processing, refusal_as_bad_row
from omni.modules.encoding.tools import probes
from omni.modules.encoding.tools.bridges import Bridges
from omni.modules.encoding.tools.replies import Replies
from omni.modules.encoding.typed_tokens import unmarked
from omni.modules.errors import require
from omni.modules.families.loading import media_advice
from omni.modules.policy.policy import Policy
from omni.modules.types.prompts import Audio, Image, MediaPart, Message, Video
from omni.modules.types.rollouts import Encoded, Media

log = logging.getLogger(__name__)

_SMALL_SHARE = 0.25  # of its tokens: an image that keeps no more has lost half of its width and height
_NOUNS = {"image": "an image", "video": "a video", "audio": "a sound"}


@dataclass(frozen=True)
class _Key:
    """What makes two media the same to the feature cache."""

    placeholder: str  # tells a video from its own sound track
    digest: str
    grid: tuple[int, int] | None = None  # of an image that can shrink: its rows and columns of tokens
    limit: int | None = field(default=None, compare=False)  # on those tokens; many limits give the same grid


class Encoder:
    """Turns conversations into the policy's input. It runs the towers, and caches the features of frozen ones."""

    def __init__(self, policy: Policy, context_length: int, max_new_tokens: int) -> None:
        self.policy = policy
        self.family = policy.family
        self.text = ChatText(policy.family)
        self.bridges = Bridges(policy.family, self.text)
        self.replies = Replies(policy.family, self.text, self.bridges)
        self.clips = Clips(policy)
        self.context_length = context_length
        self.max_new_tokens = max_new_tokens
        # Images that can shrink do so until this much is left for the response.
        self._answer_room = min(max_new_tokens, context_length // 4)
        capacity = 0 if policy.trains_towers else policy.settings.feature_cache_mib << 20
        self.cache: LRUCache[_Key, Media] = LRUCache(capacity, getsizeof=_bytes_held)
        self._borrowed_images: Mapping[_Key, Media] = {}
        self._has_warned_of_shrinking = False

    def borrow_images(self, other: "Encoder") -> None:
        """Take the features that `other` has cached, whose processor, tower and projector must equal these."""
        self._borrowed_images = other.cache

    def encode(
        self, messages: Sequence[Message], template_kwargs: Mapping[str, Any] | None = None, room: int | None = None
    ) -> Encoded | None:
        """The tokens and features of a conversation. None if it leaves no room for a response: nothing is ever cut.

        `room` is how many tokens it and the response may have, if that is less than the context.
        """
        parts = self._media(messages)
        return self._encoded(self.text.render(messages, template_kwargs), parts, room, self._answer_room)

    def encode_with_opening(
        self,
        messages: Sequence[Message],
        opening: tuple[str | MediaPart, ...],
        template_kwargs: Mapping[str, Any] | None = None,
        room: int | None = None,
    ) -> Encoded | None:
        """The same, with what an environment has begun with at the end of the last turn. Its tags are a result's."""
        *earlier, last = messages
        observed = self.text.typed.marked(Message("user", opening), is_result=True)
        return self.encode([*earlier, replace(last, parts=last.parts + observed.parts)], template_kwargs, room)

    def read_turn(
        self, ids: Sequence[int] | Tensor, context_text: str, template_kwargs: Mapping[str, Any] | None = None
    ) -> Message:
        """A whole sampled turn as its calls and the text around them. A malformed call has a `fault`.

        Args:
            ids: As they were sampled, with the stop token if there is one.
            context_text: The text of the prompt or bridge that the turn follows, which may have opened its thinking.
            template_kwargs: The row's. Unless they list tools, nothing is a call.
        """
        tokens = ids.tolist() if isinstance(ids, Tensor) else list(ids)
        return self.replies.read(tokens, context_text, template_kwargs or {})

    def bridge(
        self,
        reply: Message,
        results: Sequence[Message],
        last_token: int,
        template_kwargs: Mapping[str, Any] | None,
        room: int,
        prompt: Sequence[Message] = (),
        tokens_left: int | None = None,
    ) -> Encoded | None:
        """All tokens between the last sampled one and the next. None unless they are fewer than `room`.

        Args:
            reply: The turn that was sampled, as `read_turn` gave it.
            results: What answers it: a `tool` message for each call, or an environment's `user` turn.
            last_token: Unless the template closes such a turn with this one, the bridge begins with the one that does.
            template_kwargs: The row's.
            room: The tokens left in the context. Images that can shrink do so to fit, once and for all.
            prompt: The messages with which the episode began, for a template that heeds words such as /no_think.
            tokens_left: How many more the episode may sample. Images leave no more room than that.
        """
        parts = self._media(results)
        bridge = self.bridges.between(reply, results, template_kwargs or {}, prompt)
        answer_room = self._answer_room if tokens_left is None else min(self._answer_room, tokens_left)
        is_closed = int(last_token) == bridge.closing_id
        return self._encoded(bridge.text, parts, room, answer_room, bridge.closing_id, is_closed)

    def check_episodes(self, template_kwargs: Mapping[str, Any] | None = None) -> None:
        """Raise an `OmniError` if the template cannot be bridged, or calls of the listed tools could not be read."""
        options = template_kwargs or {}
        if options.get("tools"):
            self.replies.parser()
            self.bridges.closing_id(Message("assistant", (), (probes.CALL,)), options)
        self.bridges.closing_id(Message("assistant", ()), options)

    def _warn_if_much_shrunk(self, part: MediaPart, media: Media) -> None:
        if self._has_warned_of_shrinking or not isinstance(part, Image) or media.features is None:
            return
        whole = self.family.image_grid(part.size(), None)
        if whole is not None and len(media.features) <= _SMALL_SHARE * math.prod(whole):
            self._has_warned_of_shrinking = True
            log.warning(
                "An image in a result was shrunk from %d to %d tokens for lack of room, so the model sees little of "
                "its detail. A prompt's own images leave room for the response, but none for results. Raise "
                "model.policy.context_length (now %d), or make all images smaller with model.policy.processor_kwargs.",
                math.prod(whole),
                len(media.features),
                self.context_length,
            )

    def _media(self, messages: Sequence[Message]) -> list[tuple[MediaPart, str]]:
        """Each with its placeholder. Those that the model cannot take are refused before the template sees them."""
        return [(part, self._placeholder(part)) for part in self.family.media_of(messages)]

    @torch.no_grad()
    def _encoded(
        self,
        text: str,
        placed: Sequence[tuple[MediaPart, str]],
        room: int | None,
        answer_room: int,
        closing_id: int | None = None,
        is_closed: bool = False,
    ) -> Encoded | None:
        """A bridge's text begins with its `closing_id`, which is left out if the model has written it itself."""
        if self.is_far_too_long(text):
            return None
        room = self.context_length if room is None else room
        parts = [part for part, _ in placed]
        placeholders = [placeholder for _, placeholder in placed]
        texts = _split(text, placeholders)
        keys = [_Key(placeholder, self.family.digest_of(part)) for part, placeholder in placed]
        # Videos and sounds have one size. Images share the room that they and the text leave.
        fixed = {key: part for key, part in zip(keys, parts, strict=True) if part.kind != "image"}
        found = self._cached_or_processed(fixed)
        all_but_images = _join(texts, [found[key].text if key in found else "" for key in keys])
        keys = self._with_image_limits(keys, parts, all_but_images, room - answer_room)
        images = {key: part for key, part in zip(keys, parts, strict=True) if key not in found}
        found |= self._cached_or_processed(images)
        tokens = self.text.tokenize(_join(texts, [found[key].text for key in keys]))
        if closing_id is not None:  # on its own, what follows that token might gain a space at its start
            tokens = tokens[tokens.index(closing_id) + is_closed :]
            text = text.removeprefix(self.family.tokenizer.decode([closing_id])) if is_closed else text
        if len(tokens) >= room:
            return None
        ids = torch.tensor(tokens, dtype=torch.long)
        finished = self._all_with_features(found)
        if closing_id is not None:  # only a bridge has results
            for key, part in zip(keys, parts, strict=True):
                self._warn_if_much_shrunk(part, finished[key][0])
        media = tuple(item for key in keys for item in finished[key])
        is_media = self.family.is_media(ids)
        features = sum(len(item.features) for item in media if item.features is not None)
        if features != is_media.sum():  # no `OmniError`, which would blame the row and skip it
            raise RuntimeError(
                f"The processor wrote {int(is_media.sum())} media tokens for {', '.join(part.name for part in parts)}, "
                f"but the towers gave {features} features. Check model.policy.processor_kwargs and the model's family."
            )
        return Encoded(ids, self.family.positions(self.policy.model, ids, media), is_media, media, unmarked(text))

    def is_far_too_long(self, text: str) -> bool:
        """Whether a rendered conversation can be dropped without the time and memory that tokenizing it takes."""
        return self.text.far_exceeds(text, self.context_length)

    def _placeholder(self, part: MediaPart) -> str:
        family = self.family
        kind = _NOUNS[part.kind]
        require(
            family.image_placeholder,
            f"it has {kind}, but {family.path} is a text-only model. Use a multimodal model or text-only data.",
        )
        require(
            self.policy.image_fault is None,
            f"it has {kind}, and models of type {family.config.model_type} are supported for text alone: with images, "
            f"{self.policy.image_fault}. Choose another model, or use text-only data.",
        )
        placeholder = family.placeholder(part)
        require(
            placeholder,
            f"it has {kind} ({part.name}), which {family.path} cannot be given here. Remove it, or change the model: "
            f"{media_advice()}.",
        )
        return str(placeholder)

    def _with_image_limits(
        self, keys: list[_Key], parts: Sequence[MediaPart], all_but_images: str, room: int
    ) -> list[_Key]:
        sizes = {index: part.size() for index, part in enumerate(parts) if isinstance(part, Image)}
        if not sizes:
            return keys
        budget = room - len(self.text.tokenize(all_but_images))
        with refusal_as_bad_row():
            limits = dict(zip(sizes, self.family.image_limits(list(sizes.values()), budget), strict=True))
            grids = {index: self.family.image_grid(size, limits[index]) for index, size in sizes.items()}
        return [replace(key, grid=grids.get(index), limit=limits.get(index)) for index, key in enumerate(keys)]

    def _cached_or_processed(self, parts: Mapping[_Key, MediaPart]) -> dict[_Key, Media | Clip]:
        return {key: self._cached(key, part) or self._process(part, key.limit) for key, part in parts.items()}

    def _cached(self, key: _Key, part: MediaPart) -> Media | None:
        own = self.cache.get(key) or self.clips.kept(key)
        return own or (self._borrowed_images.get(key) if part.kind == "image" else None)

    def _process(self, part: MediaPart, limit: int | None) -> Media | Clip:
        """A long video is only planned, so that none of it is encoded for a prompt that proves too long."""
        if isinstance(part, Video) and (clip := self.clips.plan(part)):
            return clip
        with processing():
            if isinstance(part, Video):
                return self.family.process_video(part)
            if isinstance(part, Audio):
                return self.family.process_audio(part)
            pixels = part.load()
            media = self.family.process_image(pixels, limit)
        return media if self.family.engine_takes_features else replace(media, image=pixels)

    def _all_with_features(self, found: Mapping[_Key, Media | Clip]) -> dict[_Key, tuple[Media, ...]]:
        """Each is one `Media`, but for a long video under trained towers. This may raise `HelpWanted`."""
        clips = {key: item for key, item in found.items() if isinstance(item, Clip)}
        finished: dict[_Key, tuple[Media, ...]] = {}
        for key, item in found.items():
            if isinstance(item, Media):
                finished[key] = (self._with_features(key, item),)
                if clips:
                    self.clips.keep(key, finished[key][0])
        self.clips.ask_for_help(clips.values())
        for key, clip in clips.items():
            finished[key] = self.clips.encode(clip)
            if not self.policy.trains_towers:
                self.clips.keep(key, self._remembered(key, finished[key][0]))
        return finished

    def _with_features(self, key: _Key, media: Media) -> Media:
        if media.features is not None:
            return media
        media = replace(media, features=self.policy.run_tower(media).cpu())
        return self._remembered(key, media if self.policy.trains_towers else self.family.without_pixels(media))

    def _remembered(self, key: _Key, media: Media) -> Media:
        if _bytes_held(media) <= self.cache.maxsize:
            self.cache[key] = media
        return media


def _split(text: str, placeholders: list[str]) -> list[str]:
    """The texts before, between and after the placeholders."""
    if not placeholders:
        return [text]
    texts = re.split(f"({'|'.join(map(re.escape, set(placeholders)))})", text)
    require(
        texts[1::2] == placeholders,
        f"the chat template wrote {len(texts) // 2} placeholders for {len(placeholders)} images, videos and sounds, "
        "or changed their order. Put media in user and tool turns only.",
    )
    return texts[::2]


def _join(texts: Sequence[str], between: Sequence[str]) -> str:
    return texts[0] + "".join(text + after for text, after in zip(between, texts[1:], strict=True))


def _bytes_held(media: Media) -> int:
    tensors = [*media.inputs.values(), *([] if media.features is None else [media.features])]
    pixels = 0 if media.image is None else 4 * media.image.width * media.image.height
    return len(media.text) + pixels + sum(tensor.nbytes for tensor in tensors)
