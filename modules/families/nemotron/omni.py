"""Nemotron-3-Nano-Omni, through transformers' native classes and never the checkpoint's own code."""

import json
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import PIL.Image
import torch
from torch import Tensor, nn
from transformers import NemotronH_Omni_Reasoning_V3, NemotronH_Omni_Reasoning_V3ImageProcessor
from transformers.models.nemotron_h_omni.image_processing_nemotron_h_omni import get_patch_grid_size
from transformers.utils import cached_file

from omni.modules.errors import require
from omni.modules.families.family import Family
from omni.modules.families.nemotron.audio import AudioInput
from omni.modules.families.nemotron.video import VIDEO_OPTIONS, VideoInput
from omni.modules.settings.policy import PolicySettings
from omni.modules.types import Arguments
from omni.modules.types.prompts import Audio, MediaPart, Message, Video
from omni.modules.types.rollouts import Media

MEDIA_TOKENS = ("<image>", "<img>", "</img>", "<so_embedding>", "<so_start>", "<so_end>")


class Omni(Family):
    model_class = NemotronH_Omni_Reasoning_V3
    image_placeholder = "<image>"
    video_placeholder = "<video>"

    def __init__(self, path: str, config: Any, settings: PolicySettings) -> None:
        super().__init__(path, config, settings)
        self.merge = round(1 / config.downsample_ratio)  # a token stands for `merge` x `merge` patches
        self._image_overrides = dict(settings.processor_kwargs)
        self._video_overrides = {
            name: self._image_overrides.pop(name) for name in VIDEO_OPTIONS if name in settings.processor_kwargs
        }
        self.image_processor = images = self.load_image_processor(self._image_overrides)
        self._video = VideoInput(config, images.image_mean, images.image_std, self._video_overrides)
        if config.audio_config is not None:
            self.audio_placeholder, self._audio = "<so_embedding>", AudioInput(config.audio_config)
        self._feature_ids = torch.tensor(self.known_token_ids(["<image>", "<so_embedding>"]))

    def image_fields(self) -> Arguments:
        """Read directly: the released files name a remote class, which the Auto classes would import."""
        fields = _read_json(self.path, "processor_config.json").get("image_processor")
        fields = fields or _read_json(self.path, "preprocessor_config.json")
        require(fields, f"{self.path} has no preprocessor_config.json. Copy it from the released checkpoint.")
        return fields

    def load_image_processor(self, overrides: Mapping[str, Any]) -> Any:
        known = NemotronH_Omni_Reasoning_V3ImageProcessor.valid_kwargs.__annotations__
        for name in overrides:
            require(name in known, f"model.policy.processor_kwargs has `{name}`, which Omni's image processor lacks.")
        kept = (*known, "norm_mean", "norm_std")
        fields = {name: value for name, value in self.image_fields().items() if name in kept}
        return NemotronH_Omni_Reasoning_V3ImageProcessor(**{**fields, **overrides})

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

        All else is one string, which keeps media between their texts. Nemotron's templates move parts to the front.
        """
        if all(isinstance(part, str) for part in message.parts):
            return super().content(message)
        lines = [part.strip() if isinstance(part, str) else self._marks(part) for part in message.parts]
        lines = [line for line in lines if line]
        images = lines.count(self.image_placeholder)
        if images > 1 and self.image_placeholder not in lines[images:] and self._template_takes_parts:
            return _as_parts(images, "\n".join(lines[images:]))
        return "\n".join(lines)

    def image_limits(self, sizes: Sequence[tuple[int, int]], budget: int) -> list[int | None]:
        """Shrink the largest images to one common limit, but never below the model's smallest size."""
        natural = [self._token_count(size, None) for size in sizes]
        if sum(natural) + 2 * len(sizes) <= budget:
            return [None] * len(sizes)
        smallest = self.image_processor.min_num_patches // self.merge**2
        limits = range(smallest, max(smallest, *natural) + 1)
        # Each image is also enclosed by two tokens.
        fitting = bisect_right(limits, budget, key=lambda limit: sum(min(count, limit) + 2 for count in natural))
        limit = limits[max(fitting - 1, 0)]
        return [limit if count > limit else None for count in natural]

    def process_image(self, image: PIL.Image.Image, limit: int | None) -> Media:
        output = self.image_processor(images=[image], max_num_patches=self._max_patches(limit), return_tensors="pt")
        tokens = int(output["image_grid_hw"].prod()) // self.merge**2
        return Media("<img>" + "<image>" * tokens + "</img>", dict(output))

    def process_video(self, video: Video) -> Media:
        return self._video(video, self.settings.video_frames)

    def process_audio(self, audio: Audio) -> Media:
        return self._audio(audio)

    def features(self, model: Any, media: Media) -> Tensor:
        if "input_features" in media.inputs:
            return self._audio.features(model, media.inputs["input_features"])
        if "pixel_values_videos" not in media.inputs:
            return super().features(model, media)
        if self.config.vision_config.video_temporal_patch_size is None:
            return image_features_in_batch(model, media.inputs["pixel_values_videos"])
        return model.get_video_features(**media.inputs).pooler_output.flatten(0, 1)

    def image_features(self, model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        return model.get_image_features(**inputs).pooler_output[0]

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

    @cached_property
    def _template_takes_parts(self) -> bool:
        """A template that was written for strings alone fails on a list, or prints it."""
        try:
            text = self.apply_template([{"role": "user", "content": _as_parts(2, "Which?")}])
        except (jinja2.TemplateError, TypeError):
            return False
        return text.count(self.image_placeholder) == 2

    def _marks(self, part: MediaPart) -> str:
        """A sound track follows its video directly, as in vLLM."""
        has_sound = isinstance(part, Video) and part.sound is not None
        return f"{self.placeholder(part)}{self.audio_placeholder if has_sound else ''}"

    def _max_patches(self, limit: int | None) -> int:
        return self.image_processor.max_num_patches if limit is None else limit * self.merge**2

    def _token_count(self, size: tuple[int, int], limit: int | None) -> int:
        processor = self.image_processor
        rows, columns = get_patch_grid_size(
            size[1], size[0], processor.patch_size, self.merge, processor.min_num_patches, self._max_patches(limit)
        )
        return rows * columns // self.merge**2


def image_features_in_batch(model: Any, pixels: Tensor) -> Tensor:
    """[tokens, width] for pictures of one size, [count, 3, height, width]."""
    rows, columns = (side // model.vision_model.patch_size for side in pixels.shape[2:])
    return model.project_vision_features(model.vision_model(pixels).features, rows, columns).flatten(0, 1)


def _as_parts(images: int, text: str) -> list[Arguments]:
    return [*({"type": "image"} for _ in range(images)), {"type": "text", "text": text}]


def _update_json(folder: Path, name: str, keys: Sequence[str], values: Mapping[str, Any]) -> None:
    """Where the file has such a section."""
    section = content = _read_json(str(folder), name)
    for key in keys:
        section = section.get(key) or {}
    if section:
        section.update(values)
        (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")


def _read_json(path: str, name: str) -> dict[str, Any]:
    file = cached_file(path, name, _raise_exceptions_for_missing_entries=False)
    return json.loads(Path(file).read_text(encoding="utf-8")) if file else {}
