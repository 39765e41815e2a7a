"""The image-text-to-text models that transformers' Auto classes load."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import PIL.Image
import torch
from torch import Tensor
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForImageTextToText,
    AutoProcessor,
    ProcessorMixin,
)
from transformers.video_utils import VideoMetadata

from omni.modules.errors import require
from omni.modules.families.family import Family
from omni.modules.families.frames import VideoPlan, frame_indices, frame_pixels
from omni.modules.settings.policy import PolicySettings
from omni.modules.settings.saved_files import differences, saved_fields, saved_image_settings
from omni.modules.types import Arguments
from omni.modules.types.prompts import MediaKind, Message, Video
from omni.modules.types.rollouts import Encoded, Media

_PROCESSOR_TOKENS = ("image_token", "video_token", "audio_token", "fake_image_token", "global_image_tag")
_ENCLOSING_TOKENS = ("vision_start_token", "vision_end_token", "boi_token", "eoi_token")
_OTHER_OUTPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "video_metadata")
_TEMPLATE_PARAMETERS = inspect.signature(ProcessorMixin.apply_chat_template).parameters


class VisionLanguage(Family):
    """Models whose image features simply replace token embeddings, such as SmolVLM and LLaVA."""

    model_class = AutoModelForImageTextToText
    tested_model_types: ClassVar[tuple[str, ...]] = ("idefics3",)

    def __init__(self, path: str, config: Any, settings: PolicySettings) -> None:
        self.processor = self.load_processor(path, settings)
        super().__init__(path, config, settings)
        self.image_placeholder = str(self.processor.image_token)

    @classmethod
    def matches(cls, fields: Mapping[str, Any]) -> bool:
        label = fields.get("model_type")
        return label in CONFIG_MAPPING and CONFIG_MAPPING[label] in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    def load_processor(self, path: str, settings: PolicySettings) -> Any:
        options = settings.processor_kwargs
        return AutoProcessor.from_pretrained(path, trust_remote_code=settings.trust_remote_code, **options)

    def load_tokenizer(self) -> Any:
        for name in self.settings.processor_kwargs:
            require(
                self.knows_processor_option(name),
                f"model.policy.processor_kwargs has `{name}`, which the processor of {self.path} does not know.",
            )
        self.require_template(self.processor.chat_template)
        return self.processor.tokenizer

    def knows_processor_option(self, name: str) -> bool:
        return hasattr(self.processor, name) or hasattr(self.processor.image_processor, name)

    def use_template(self, text: str) -> None:
        super().use_template(text)
        self.processor.chat_template = text

    def media_token_ids(self) -> list[int]:
        names = (*_PROCESSOR_TOKENS, *_ENCLOSING_TOKENS)
        by_name = self.known_token_ids([str(getattr(self.processor, name, None)) for name in names])
        by_id = [getattr(self.config, f"{name}_id", None) for name in names]
        vocabulary = self.config.get_text_config().vocab_size
        return sorted({token for token in (*by_name, *by_id) if token is not None and token < vocabulary})

    def is_media(self, ids: Tensor) -> Tensor:
        return ids == self.config.image_token_id

    def content(self, message: Message) -> Any:
        return [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind} for part in message.parts
        ]

    def media_text(self, kind: MediaKind) -> str:
        # Where a model has these two, it is the template that writes them, and not the processor.
        ids = [getattr(self.config, f"vision_{side}_token_id", None) for side in ("start", "end")]
        start, end = ("", "") if None in ids else self.tokenizer.convert_ids_to_tokens(ids)
        return f"{start}{super().media_text(kind)}{end}"

    def apply_template(self, turns: list[Arguments], **kwargs: Any) -> str:
        # Of a variable that its template never names, such as `enable_thinking`, a processor warns at every prompt.
        template = f"{self.processor.chat_template} {kwargs.get('chat_template')}"
        used = {name: value for name, value in kwargs.items() if name in _TEMPLATE_PARAMETERS or name in template}
        return self.processor.apply_chat_template(turns, tokenize=False, **used)

    def process_image(self, image: PIL.Image.Image, limit: int | None) -> Media:
        return self.processed("image", images=[image])

    def processed(self, kind: MediaKind, **arguments: Any) -> Media:
        """What the processor makes of the one image, video or sound in `arguments`, and of its placeholder."""
        output = self.processor(
            text=self._placeholders[kind], add_special_tokens=False, return_tensors="pt", **arguments
        )
        text = self.tokenizer.decode(output["input_ids"][0], clean_up_tokenization_spaces=False)
        inputs = {name: value for name, value in output.items() if name not in _OTHER_OUTPUTS}
        return Media(text, inputs, kind=kind)

    def features(self, model: Any, media: Media) -> Tensor:
        accepted = inspect.signature(model.model.get_image_features).parameters
        inputs = {name: value for name, value in media.inputs.items() if name in accepted}
        return self.tower_features(model.model.get_image_features(**inputs, return_dict=True))

    def tower_features(self, output: Any) -> Tensor:
        """[media tokens, width], from what the model's `get_image_features` returned."""
        return _flatten(output.pooler_output)

    def own_inputs(self, prompt: Encoded, images: Sequence[PIL.Image.Image]) -> Mapping[str, Tensor]:
        if not images:
            return super().own_inputs(prompt, images)
        return self.processor(text=prompt.text, images=list(images), add_special_tokens=False, return_tensors="pt")

    def processor_differences(self, folder: Path) -> Arguments:
        own = {name: value for name, value in vars(self.processor).items() if isinstance(value, int | float | str)}
        found = differences(saved_fields(folder / "processor_config.json"), own)
        if saved := saved_image_settings(folder):
            images = self.processor.image_processor
            # Through the class, since the files may spell one setting in several ways.
            found |= differences(type(images).from_dict(saved).to_dict(), images.to_dict())
        return found

    def save_processor(self, folder: Path) -> None:
        self.processor.save_pretrained(folder)
        self.processor.image_processor.save_pretrained(folder)  # the older file, which some servers still read

    def engine_media_arguments(self) -> Arguments:
        if self.engine_takes_features:
            return super().engine_media_arguments()
        return {"limit_mm_per_prompt": {"video": 0, "audio": 0}, "mm_processor_kwargs": self.settings.processor_kwargs}

    def engine_input(self, prompt: Encoded) -> Arguments:
        if self.engine_takes_features:
            return super().engine_input(prompt)
        # vLLM expands the placeholders itself, and would expand expanded ones again.
        images = [media.image for media in prompt.media]
        return {"prompt_token_ids": self.unexpanded_ids(prompt), "multi_modal_data": {"image": images}}

    def unexpanded_ids(self, prompt: Encoded) -> list[int]:
        """The prompt with a placeholder for each image. Its text would not do: special tokens may be typed in it."""
        rest = prompt.ids.tolist()
        ids: list[int] = []
        for media in prompt.media:
            expanded = self.tokenize(media.text)
            start = rest.index(self.config.image_token_id) - expanded.index(self.config.image_token_id)
            ids += rest[:start] + self.tokenize(str(self.image_placeholder))
            rest = rest[start + len(expanded) :]
        return ids + rest


class SmolVLM2(VisionLanguage):
    """A video is a series of single tiles, each after its time."""

    tested_model_types = ("smolvlm",)
    video_placeholder = "<video>"
    media_note = "SmolVLM2 takes video without sound"
    frames_per_run = 32

    @classmethod
    def matches(cls, fields: Mapping[str, Any]) -> bool:
        return fields.get("model_type") == "smolvlm"

    def apply_template(self, turns: list[Arguments], **kwargs: Any) -> str:
        # Without `processor_kwargs`, the processor adds its sampling options as loose arguments and warns of them.
        return super().apply_template(turns, processor_kwargs={"fps": None}, **kwargs)

    def process_video(self, video: Video) -> Media:
        indices = frame_indices(video.timing()[0], self.settings.video_frames)
        return replace(self.process_frames(frame_pixels(video, indices)), text=self._video_text(video, indices))

    def plan_video(self, video: Video) -> VideoPlan:
        indices = frame_indices(video.timing()[0], self.settings.video_frames)
        (first,) = video.frames(indices[:1])
        return VideoPlan(self._video_text(video, indices), indices, first.size)

    def process_frames(self, frames: Iterable[Tensor]) -> Media:
        options = {"do_sample_frames": False, "input_data_format": "channels_first", "return_tensors": "pt"}
        tiles = [self.processor.video_processor([frame], **options)["pixel_values"] for frame in frames]
        return Media("", {"pixel_values": torch.cat(tiles, dim=1)}, kind="video")

    def _video_text(self, video: Video, indices: list[int]) -> str:
        total, fps = video.timing()
        metadata = VideoMetadata(total, fps=fps, duration=total / fps, frames_indices=indices)
        if video.whole is not None:  # the processor divides each index by `fps`, so at 1 an index is a time
            times = video.times()
            stamps = [int(round(times[index], 3)) for index in indices]
            metadata = VideoMetadata(total, fps=1, duration=video.whole.seconds(), frames_indices=stamps)
        no_pixels = torch.empty(1, len(indices), 0)  # the processor only counts the frames
        return self.processor.replace_video_token({"pixel_values": no_pixels, "video_metadata": [metadata]}, 0)


class MultiAxis(VisionLanguage):
    """Models such as GLM-4V, whose positions follow the image grid. vLLM gets their images, and runs its own tower."""

    position_inputs: tuple[str, ...] = ("image_grid_thw",)
    engine_takes_features = False

    @classmethod
    def matches(cls, fields: Mapping[str, Any]) -> bool:
        # Older files keep the language model's fields at the top, and have another name for this one.
        sections = (fields, fields.get("text_config") or {})
        ropes = [section.get(name) or {} for section in sections for name in ("rope_parameters", "rope_scaling")]
        return super().matches(fields) and any("mrope_section" in rope for rope in ropes)

    def tower_features(self, output: Any) -> Tensor:
        # Qwen3-VL also feeds some of the tower's layers to the first decoder layers; they travel side by side.
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.cat([_flatten(level) for level in levels], dim=-1)

    def feature_levels(self) -> int:
        return 1 + len(getattr(self.config.vision_config, "deepstack_visual_indexes", None) or ())

    def positions(self, model: Any, ids: Tensor, media: Sequence[Media]) -> Tensor:
        if not media:
            return torch.arange(len(ids)).expand(3, -1)
        positions, _ = model.model.get_rope_index(
            ids[None],
            mm_token_type_ids=self.is_media(ids)[None].int(),
            image_grid_thw=torch.cat([item.inputs["image_grid_thw"] for item in media]),
        )
        return positions[:, 0]

    def insert_features(self, embeddings: Tensor, is_media: Tensor, features: Tensor) -> Arguments:
        first, *deeper = features.split(embeddings.shape[-1], dim=-1)
        arguments = super().insert_features(embeddings, is_media, first)
        return arguments | ({"visual_pos_masks": is_media, "deepstack_visual_embeds": deeper} if deeper else {})

    def engine_patches(self) -> int:
        if self.engine_takes_features:
            return 0
        images = self.processor.image_processor
        return images.size["longest_edge"] // images.patch_size**2  # these processors count that size in pixels


def _flatten(features: Tensor | Sequence[Tensor]) -> Tensor:
    pieces = [features] if isinstance(features, Tensor) else features
    return torch.cat([piece.reshape(-1, piece.shape[-1]) for piece in pieces])
