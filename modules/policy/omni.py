"""Nemotron-3-Nano-Omni, through transformers' native classes and never the checkpoint's own code."""

import json
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import PIL.Image
from torch import Tensor, nn
from transformers import NemotronH_Omni_Reasoning_V3, NemotronH_Omni_Reasoning_V3ImageProcessor
from transformers.models.nemotron_h_omni.image_processing_nemotron_h_omni import get_patch_grid_size
from transformers.utils import cached_file

from omni.modules.errors import require
from omni.modules.policy.family import Family
from omni.modules.settings.policy import PolicySettings
from omni.modules.types import Media, Message

MEDIA_TOKENS = ("<image>", "<img>", "</img>", "<so_embedding>", "<so_start>", "<so_end>")


class Omni(Family):
    model_class = NemotronH_Omni_Reasoning_V3
    image_placeholder = "<image>"

    def __init__(self, path: str, config: Any, settings: PolicySettings) -> None:
        super().__init__(path, config, settings)
        self.image_processor = _load_image_processor(path, settings.processor_kwargs)
        self._merge = round(1 / self.image_processor.downsample_ratio)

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
        return ids == self.config.image_token_id

    def content(self, message: Message) -> str:
        # A string keeps images between their texts; given a list, Nemotron's templates move them all to the front.
        if all(isinstance(part, str) for part in message.parts):
            return super().content(message)
        parts = [part.strip() if isinstance(part, str) else "<image>" for part in message.parts]
        return "\n".join(part for part in parts if part)

    def image_limits(self, sizes: Sequence[tuple[int, int]], budget: int) -> list[int | None]:
        """Shrink the largest images to one common limit, but never below the model's smallest size."""
        natural = [self._token_count(size, None) for size in sizes]
        if sum(natural) + 2 * len(sizes) <= budget:
            return [None] * len(sizes)
        smallest = self.image_processor.min_num_patches // self._merge**2
        limits = range(smallest, max(smallest, *natural) + 1)
        # Each image is also enclosed by two tokens.
        fitting = bisect_right(limits, budget, key=lambda limit: sum(min(count, limit) + 2 for count in natural))
        limit = limits[max(fitting - 1, 0)]
        return [limit if count > limit else None for count in natural]

    def process_image(self, image: PIL.Image.Image, limit: int | None) -> Media:
        output = self.image_processor(images=[image], max_num_patches=self._max_patches(limit), return_tensors="pt")
        tokens = int(output["image_grid_hw"].prod()) // self._merge**2
        return Media("<img>" + "<image>" * tokens + "</img>", dict(output))

    def image_features(self, model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        return model.get_image_features(**inputs).pooler_output[0]

    def save_processor(self, folder: Path) -> None:
        overrides = self.settings.processor_kwargs
        # vLLM takes the limits from config.json.
        limits = {name: value for name, value in overrides.items() if name.endswith("_num_patches")}
        _update_json(folder, "config.json", ("vision_config", "args"), limits)
        _update_json(folder, "processor_config.json", ("image_processor",), overrides)
        _update_json(folder, "preprocessor_config.json", (), overrides)

    def _max_patches(self, limit: int | None) -> int:
        return self.image_processor.max_num_patches if limit is None else limit * self._merge**2

    def _token_count(self, size: tuple[int, int], limit: int | None) -> int:
        processor = self.image_processor
        rows, columns = get_patch_grid_size(
            size[1], size[0], processor.patch_size, self._merge, processor.min_num_patches, self._max_patches(limit)
        )
        return rows * columns // self._merge**2


def _load_image_processor(path: str, overrides: Mapping[str, Any]) -> Any:
    """Read the settings directly: the released files name a remote class, which the Auto classes would import."""
    fields = _read_json(path, "processor_config.json").get("image_processor")
    fields = fields or _read_json(path, "preprocessor_config.json")
    require(fields, f"{path} has no preprocessor_config.json. Copy it from the released checkpoint.")
    known = NemotronH_Omni_Reasoning_V3ImageProcessor.valid_kwargs.__annotations__
    for name in overrides:
        require(name in known, f"model.policy.processor_kwargs has `{name}`, which Omni's image processor lacks.")
    fields = {name: value for name, value in fields.items() if name in (*known, "norm_mean", "norm_std")}
    return NemotronH_Omni_Reasoning_V3ImageProcessor(**{**fields, **overrides})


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
