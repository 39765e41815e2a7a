"""Nemotron-3-Nano-Omni, through transformers' native classes and never the checkpoint's own code."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import jinja2
import PIL.Image
import torch
from torch import Tensor, nn
from transformers import NemotronH_Omni_Reasoning_V3
from transformers.utils import cached_file

from omni.modules.errors import require
from omni.modules.families.family import Family
from omni.modules.families.frames import VideoPlan
from omni.modules.families.nemotron.audio import AudioInput
from omni.modules.families.nemotron.config import (
    MEDIA_TOKENS,
    NATIVE_OMNI_LABEL,
    RELEASED_OMNI_LABEL,
    fields_for_vllm,
    native_omni_config,
    restore_legacy_fields,
)
from omni.modules.families.nemotron.hybrid import HybridLayers
from omni.modules.families.nemotron.images import TiledImages, WholeImages
from omni.modules.families.nemotron.tiny import TINY_OMNI, cached_tiny_omni
from omni.modules.families.nemotron.video import VIDEO_OPTIONS, VideoInput
from omni.modules.settings.policy import PolicySettings
from omni.modules.settings.saved_files import differences, saved_image_settings
from omni.modules.types import Arguments
from omni.modules.types.prompts import Audio, MediaPart, Message, Video
from omni.modules.types.rollouts import Media


class Omni(Family):
    """The hybrid language model, with a tower for images and videos and, in most checkpoints, one for sound."""

    model_class = NemotronH_Omni_Reasoning_V3
    layers_class = HybridLayers
    builtin_models: ClassVar = {TINY_OMNI: cached_tiny_omni}
    tested_model_types = (NATIVE_OMNI_LABEL,)
    image_placeholder = "<image>"
    video_placeholder = "<video>"
    part_separator = "\n"
    media_note = "Nemotron Omni takes video and sound"
    # vLLM's wrapper discards its language model's list. It holds no towers here, so that list is the whole.
    engine_reporter = "language_model"

    def __init__(self, path: str, config: Any, settings: PolicySettings) -> None:
        super().__init__(path, config, settings)
        overrides = settings.processor_kwargs.items()
        self._image_overrides = {name: value for name, value in overrides if name not in VIDEO_OPTIONS}
        self._video_overrides = {name: value for name, value in overrides if name in VIDEO_OPTIONS}
        self.images = self.load_images(self._image_overrides)
        self._video = VideoInput(config, self.images.mean, self.images.std, self._video_overrides)
        self.frames_per_run = self._video.frames_per_run
        self.audio_placeholder = None if config.audio_config is None else "<so_embedding>"
        self._feature_ids = torch.tensor(self.known_token_ids(["<image>", "<so_embedding>"]))

    @classmethod
    def matches(cls, fields: Mapping[str, Any]) -> bool:
        return fields.get("model_type") in (NATIVE_OMNI_LABEL, RELEASED_OMNI_LABEL)

    @classmethod
    def load_config(cls, path: str, fields: Mapping[str, Any], settings: PolicySettings) -> Any:
        return native_omni_config(fields)

    def load_images(self, overrides: Mapping[str, Any]) -> WholeImages | TiledImages:
        """How this checkpoint sees images."""
        fields = self._image_fields()
        require(fields, f"{self.path} has no preprocessor_config.json. Copy it from the released checkpoint.")
        return WholeImages(self.config, fields, overrides)

    def decoder(self, model: Any) -> nn.Module:
        return model.language_model.model

    def head(self, model: Any) -> nn.Linear:
        return model.language_model.lm_head

    def trains_tower_weight(self, name: str) -> bool:
        # RADIO's layer scales are identities that the released format, and vLLM, have no place for.
        return "layer_scale" not in name and super().trains_tower_weight(name)

    def media_token_ids(self) -> list[int]:
        return self.known_token_ids(MEDIA_TOKENS)

    def is_media(self, ids: Tensor) -> Tensor:
        return torch.isin(ids, self._feature_ids.to(ids.device))

    def content(self, message: Message) -> str | list[Arguments]:
        """Several images that open a turn go to the template as parts, as they do in a server, and it may label them.

        All else is one string, which keeps media between their texts. Nemotron's templates move parts to the front,
        and may print those of a tool's result as a list.
        """
        if all(isinstance(part, str) for part in message.parts):
            return super().content(message)
        lines = [part.strip() if isinstance(part, str) else self._marks(part) for part in message.parts]
        lines = [line for line in lines if line]
        images = lines.count(self.image_placeholder)
        are_first = images > 1 and self.image_placeholder not in lines[images:]
        if are_first and message.role != "tool" and self._template_takes_parts:
            return _as_parts(images, "\n".join(lines[images:]))
        return "\n".join(lines)

    def image_limits(self, sizes: Sequence[tuple[int, int]], budget: int) -> list[int | None]:
        return self.images.limits(sizes, budget)

    def image_grid(self, size: tuple[int, int], limit: int | None) -> tuple[int, int] | None:
        return self.images.grid(size, limit)

    def process_image(self, image: PIL.Image.Image, limit: int | None) -> Media:
        return self.images(image, limit)

    def process_video(self, video: Video) -> Media:
        return self._video(video, self.settings.video_frames)

    def plan_video(self, video: Video) -> VideoPlan:
        return self._video.plan(video, self.settings.video_frames)

    def process_frames(self, frames: Iterable[Tensor]) -> Media:
        return self._video.process_frames(frames)

    def process_audio(self, audio: Audio) -> Media:
        return self._audio(audio)

    def features(self, model: Any, media: Media) -> Tensor:
        if media.kind == "audio":
            return self._audio.features(model, media.inputs)
        return (self._video if media.kind == "video" else self.images).features(model, media.inputs)

    def processor_differences(self, folder: Path) -> Arguments:
        return differences(saved_image_settings(folder), self._image_fields() | self.settings.processor_kwargs)

    def save_processor(self, folder: Path) -> None:
        overrides = self._image_overrides
        # vLLM takes the limits from config.json.
        limits = {name: value for name, value in overrides.items() if name.endswith("_num_patches")}
        _update_json(folder, "config.json", ("vision_config", "args"), limits)
        _update_json(folder, "processor_config.json", ("image_processor",), overrides)
        _update_json(folder, "preprocessor_config.json", (), overrides | self._video_overrides)
        _update_json(folder, "config.json", ("vision_config",), self._video_overrides)
        _update_json(folder, "processor_config.json", ("video_processor",), self._video_overrides)
        _update_json(folder, "video_preprocessor_config.json", (), self._video_overrides)

    def engine_model(self, scratch: Path, for_server: bool = False) -> tuple[str, Arguments]:
        # vLLM reads no weights, so a relabelled config and the tokenizer are enough.
        (scratch / "config.json").write_text(json.dumps(fields_for_vllm(self.config)))
        self.tokenizer.save_pretrained(scratch)
        # A command line takes no function, and a server has no towers to configure.
        overrides = {"vit_hidden_size": self.config.vision_hidden_size} if for_server else restore_legacy_fields
        return str(scratch), {"hf_overrides": overrides}

    @cached_property
    def _audio(self) -> AudioInput:
        return AudioInput(self.config.audio_config)

    @cached_property
    def _template_takes_parts(self) -> bool:
        """Whether a message may be a list of parts. A template for strings alone fails on a list, or prints it."""
        try:
            text = self.apply_template([{"role": "user", "content": _as_parts(2, "Which?")}])
        except (jinja2.TemplateError, TypeError):
            return False
        return text.count(self.image_placeholder) == 2

    def _image_fields(self) -> dict[str, Any]:
        """Read directly: the released files name a remote class, which the Auto classes would import."""
        newer = _read_json(self.path, "processor_config.json").get("image_processor")
        return newer or _read_json(self.path, "preprocessor_config.json")

    def _marks(self, part: MediaPart) -> str:
        """The placeholders for one part. A sound track follows its video directly, as in vLLM."""
        has_sound = isinstance(part, Video) and part.sound is not None
        return f"{self.placeholder(part)}{self.audio_placeholder if has_sound else ''}"


def _as_parts(images: int, text: str) -> list[Arguments]:
    return [*({"type": "image"} for _ in range(images)), {"type": "text", "text": text}]


def _update_json(folder: Path, name: str, keys: Sequence[str], values: Mapping[str, Any]) -> None:
    """Set `values` in the section of a JSON file that `keys` lead to, if there is such a file and section."""
    section = content = _read_json(str(folder), name)
    for key in keys:
        section = section.get(key) or {}
    if section:
        section.update(values)
        (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")


def _read_json(path: str, name: str) -> dict[str, Any]:
    file = cached_file(path, name, _raise_exceptions_for_missing_entries=False)
    return json.loads(Path(file).read_text(encoding="utf-8")) if file else {}
