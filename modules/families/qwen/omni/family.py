"""The two families, and all that they share."""

import copy
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy
import PIL.Image
import torch
import transformers
from torch import Tensor, nn

from omni.modules.common.files import write_whole, writing
from omni.modules.families.frames import frame_pixels
from omni.modules.families.qwen.omni import timeline
from omni.modules.families.qwen.omni.checkpoint import WithoutTalker, no_warnings_of_talker, thinker_of
from omni.modules.families.qwen.processor_options import PIXEL_OPTIONS, ProcessorOptions
from omni.modules.families.qwen.vl import QwenVL
from omni.modules.settings.policy import PolicySettings
from omni.modules.settings.saved_files import saved_fields
from omni.modules.types import Arguments
from omni.modules.types.prompts import Audio, MediaKind, Video
from omni.modules.types.rollouts import Media

_VOICES = "spk_dict.pt"
_FRAME_LIMITS = "frame_limits"  # the field of an export's video processor that holds them
_FEWEST_SPECTRA = 3  # that make a token. A shorter sound is filled up with silence.


class QwenOmni(QwenVL, ABC):
    """A thinker, which takes images, sounds, and clips whose frames and sound are interleaved by time.

    `config` is the thinker's, whether the checkpoint is of the whole model or of the thinker alone.
    """

    class_prefix: ClassVar[str]  # of transformers' classes

    joins_sound = True
    media_note = "Qwen2.5-Omni and Qwen3-Omni take video and sound"
    position_inputs = ("positions",)  # those of one medium's tokens, from 0

    def __init__(self, path: str, config: Any, settings: PolicySettings) -> None:
        self._whole = WithoutTalker(getattr(transformers, f"{self.class_prefix}ForConditionalGeneration"))
        self._is_whole = hasattr(config, "thinker_config")
        thinker_class = getattr(transformers, f"{self.class_prefix}ThinkerForConditionalGeneration")
        self.loads_whole_model = not self._is_whole
        self.model_class = self._whole if self._is_whole else thinker_class
        super().__init__(path, config.thinker_config if self._is_whole else config, settings)
        self.video_placeholder = str(self.processor.video_token)
        self.audio_placeholder = str(self.processor.audio_token)

    # Loading

    @classmethod
    def load_config(cls, path: str, fields: Mapping[str, Any], settings: PolicySettings) -> Any:
        with no_warnings_of_talker():
            return super().load_config(path, fields, settings)

    def decoder(self, model: Any) -> nn.Module:
        return thinker_of(model).model

    def head(self, model: Any) -> nn.Linear:
        return thinker_of(model).lm_head

    # Text

    def media_token_ids(self) -> list[int]:
        enclosing = self.known_token_ids([*self._enclosing("image"), *self._enclosing("audio")])
        return sorted({*super().media_token_ids(), *enclosing})

    def media_text(self, kind: MediaKind) -> str:
        start, end = self._enclosing(kind)
        return f"{start}{self._placeholders[kind]}{end}"

    def is_media(self, ids: Tensor) -> Tensor:
        return super().is_media(ids) | (ids == self.config.audio_token_id)

    def _enclosing(self, kind: MediaKind) -> tuple[str, str]:
        if kind == "audio":
            return self.processor.audio_bos_token, self.processor.audio_eos_token
        return self.processor.vision_bos_token, self.processor.vision_eos_token

    # Media

    @abstractmethod
    def frames(self, video: Video) -> timeline.Frames:
        """Those of a clip that the model is shown."""

    @abstractmethod
    def whole_positions(self, times: Tensor) -> Tensor:
        """The times of a clip's patches, which are given in positions, as whole numbers."""

    @abstractmethod
    def sound_options(self, samples: int) -> Arguments:
        """The processor's `audio_kwargs` for a sound of that length."""

    def advances(self, ids: Tensor) -> Tensor:
        """Which tokens of text take a new position."""
        return torch.ones_like(ids, dtype=torch.bool)

    def process_image(self, image: PIL.Image.Image, limit: int | None) -> Media:
        media = super().process_image(image, limit)
        return _with_inputs(media, positions=self._grid_positions(media.inputs["image_grid_thw"], torch.tensor(0.0)))

    def process_audio(self, audio: Audio) -> Media:
        media = self.processed("audio", **self._sound_arguments(audio))
        return _with_inputs(media, positions=timeline.sound_positions(len(self.tokenize(media.text))))

    def process_video(self, video: Video) -> Media:
        frames = self.frames(video)
        start, end = self._enclosing("video")
        output = self.processor(
            text=self.media_text("video"),  # it interleaves only between these two tokens
            videos=[torch.cat(list(frame_pixels(video, frames.indices)))],
            fps=frames.rate,
            size=self._frame_size(),
            do_sample_frames=False,
            input_data_format="channels_first",
            use_audio_in_video=video.sound is not None,
            position_id_per_seconds=self.config.position_id_per_seconds,
            seconds_per_chunk=float(getattr(self.config, "seconds_per_chunk", 2)),
            **(self._sound_arguments(video.sound) if video.sound else {}),
            add_special_tokens=False,
            return_tensors="pt",
        )
        ids = output.pop("input_ids")[0]
        output.pop("attention_mask", None)
        text = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        media = Media(text.removeprefix(start).removesuffix(end), dict(output), kind="video")
        seen = self._grid_positions(output["video_grid_thw"], output["video_second_per_grid"][0])
        if video.sound is None:
            return _with_inputs(media, positions=seen)
        is_sound = ids[self.is_media(ids)] == self.config.audio_token_id
        heard = timeline.sound_positions(int(is_sound.sum()))
        return _with_inputs(media, positions=timeline.interleaved(seen.T, heard.T, is_sound).T, is_sound=is_sound)

    def features(self, model: Any, media: Media) -> Tensor:
        thinker = thinker_of(model)
        inputs = media.inputs
        if media.kind == "audio":
            return self._sound_features(thinker, inputs)
        if media.kind == "image":
            output = thinker.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"], return_dict=True)
            return self.tower_features(output)
        output = thinker.get_video_features(inputs["pixel_values_videos"], inputs["video_grid_thw"], return_dict=True)
        seen = self.tower_features(output)
        if "is_sound" not in inputs:
            return seen
        return timeline.interleaved(seen, self._sound_features(thinker, inputs), inputs["is_sound"])

    def positions(self, model: Any, ids: Tensor, media: Sequence[Media]) -> Tensor:
        if not media:
            return super().positions(model, ids, media)
        of_media = [item.inputs["positions"] for item in media]
        return timeline.prompt_positions(self.is_media(ids), self.advances(ids), of_media)

    def _sound_arguments(self, audio: Audio) -> Arguments:
        extractor = self.processor.feature_extractor
        samples = audio.samples(extractor.sampling_rate)
        samples = numpy.pad(samples, (0, max(0, _FEWEST_SPECTRA * extractor.hop_length - len(samples))))
        options = {"sampling_rate": extractor.sampling_rate, **self.sound_options(len(samples))}
        return {"audio": [samples], "audio_kwargs": options}

    def _sound_features(self, thinker: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        """As wide as those of images. Sound adds nothing to deeper layers, so its levels for them are zero."""
        output = thinker.get_audio_features(inputs["input_features"], inputs["feature_attention_mask"])
        features = output.last_hidden_state
        deeper = self.feature_levels() - 1
        return nn.functional.pad(features, (0, deeper * features.shape[1]))

    def _grid_positions(self, grid: Tensor, seconds_per_patch: Tensor) -> Tensor:
        patches, height, width = grid[0].tolist()
        merge = self.config.vision_config.spatial_merge_size
        times = torch.arange(patches) * seconds_per_patch.float() * self.config.position_id_per_seconds
        return timeline.grid_positions(self.whole_positions(times), height // merge, width // merge)

    def _frame_size(self) -> dict[str, int]:
        """The least and most pixels of a frame. The processor's class sets them, whatever `size` its files have."""
        given = self._frame_limits()
        size = self.processor.valid_processor_kwargs._defaults["videos_kwargs"]["size"] | given
        if size["shortest_edge"] > size["longest_edge"]:  # the limit that the user did not set gives way
            return dict.fromkeys(size, given.get("longest_edge", size["shortest_edge"]))
        return size

    def _frame_limits(self) -> dict[str, int]:
        """Those that `processor_kwargs` sets: this run's, or else those of the run that exported the model."""
        exported = getattr(self.processor.video_processor, _FRAME_LIMITS, {})
        return exported | ProcessorOptions.of(self.settings.processor_kwargs).frame_limits()

    # Export

    def save_processor(self, folder: Path) -> None:
        setattr(self.processor.video_processor, _FRAME_LIMITS, self._frame_limits())
        super().save_processor(folder)
        older = folder / "preprocessor_config.json"  # images and sounds share it
        for_sound = self.processor.feature_extractor.to_dict()
        for name in PIXEL_OPTIONS:  # it has kept the source's limits on images, which would win over `size`
            for_sound.pop(name, None)
        write_whole(older, json.dumps(for_sound | saved_fields(older), indent=2) + "\n")

    # vLLM

    def engine_model(self, scratch: Path, for_server: bool = False) -> tuple[str, Arguments]:
        """vLLM knows only the whole model's config. It reads no weights, and builds no talker."""
        config = self._whole.whole_config(self.engine_config())
        config.architectures = [f"{self.class_prefix}ForConditionalGeneration"]
        config.save_pretrained(scratch)
        self.processor.save_pretrained(scratch)
        return str(scratch), {}

    def engine_config(self) -> Any:
        """The thinker's config, with what transformers takes for granted written where vLLM looks for it."""
        config = copy.deepcopy(self.config)
        config.text_config.tie_word_embeddings = config.tie_word_embeddings
        return config

    def engine_name(self, name: str) -> str:
        return name if self._is_whole else f"thinker.{name}"


class Qwen25Omni(QwenOmni):
    """Qwen2.5-Omni. A clip's frames and sound take turns every two seconds."""

    class_prefix = "Qwen2_5Omni"
    tested_model_types = ("qwen2_5_omni", "qwen2_5_omni_thinker")
    side_files = (_VOICES,)

    def frames(self, video: Video) -> timeline.Frames:
        patch = self.processor.video_processor.temporal_patch_size
        return timeline.even_frames(video, self.settings.video_frames, patch)

    def whole_positions(self, times: Tensor) -> Tensor:
        return times.long()

    def sound_options(self, samples: int) -> Arguments:
        # The processor would pad or cut every sound to five minutes. One window of silence gives the same spectra.
        extractor = self.processor.feature_extractor
        hops = (samples + extractor.n_fft) // extractor.hop_length + 1
        return {"max_length": hops * extractor.hop_length}

    def advances(self, ids: Tensor) -> Tensor:
        """The two tokens that open a clip with sound share a position, and so do the two that close it."""
        vision_start, vision_end = self.tokenizer.convert_tokens_to_ids(list(self._enclosing("video")))
        sound_start, sound_end = self.tokenizer.convert_tokens_to_ids(list(self._enclosing("audio")))
        before = nn.functional.pad(ids[:-1], (1, 0), value=-1)
        opens = (before == vision_start) & (ids == sound_start)
        closes = (before == sound_end) & (ids == vision_end)
        return ~(opens | closes)

    def save_settings(self, folder: Path) -> None:
        super().save_settings(folder)
        if self._is_whole and not (folder / _VOICES).exists():  # transformers wants it even of a model with no talker
            with writing(folder / _VOICES) as file:
                torch.save({}, file)


class Qwen3Omni(QwenOmni):
    """Qwen3-Omni, which has experts. A clip's frames and sound are in the order of their times."""

    class_prefix = "Qwen3OmniMoe"
    tested_model_types = ("qwen3_omni_moe", "qwen3_omni_moe_thinker")

    def frames(self, video: Video) -> timeline.Frames:
        patch = self.processor.video_processor.temporal_patch_size
        per_second = self.config.position_id_per_seconds
        return timeline.frames_at_whole_positions(video, self.settings.video_frames, patch, per_second)

    def whole_positions(self, times: Tensor) -> Tensor:
        return times.round().long()  # `frames` has made them whole, but for rounding

    def sound_options(self, samples: int) -> Arguments:
        return {"n_window": self.config.audio_config.n_window}

    def engine_config(self) -> Any:
        config = super().engine_config()
        config.text_config.rope_parameters["mrope_interleaved"] = True
        # vLLM reads these even though it keeps no tower. Only the released files have them.
        vision = config.vision_config
        vision.image_size = math.isqrt(vision.num_position_embeddings) * vision.patch_size
        vision.apply_vit_abs_pos_embed = True
        return config


def _with_inputs(media: Media, **inputs: Tensor) -> Media:
    return replace(media, inputs={**media.inputs, **inputs})
