"""The two ways in which Nemotron's models see an image: whole at a size of its own, or cut into tiles."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

import PIL.Image
import torch
from torch import Tensor
from transformers import NemotronH_Omni_Reasoning_V3ImageProcessor
from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas
from transformers.models.nemotron_h_omni.image_processing_nemotron_h_omni import get_patch_grid_size

from omni.modules.errors import require
from omni.modules.families.frames import pixels_of
from omni.modules.types.rollouts import Media

_MAX_TILES = 12
_ENCLOSING_TOKENS = 2  # of each image


class WholeImages:
    """An image keeps its shape, and can shrink to leave room in the context."""

    def __init__(self, config: Any, fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
        """`fields` configure transformers' image processor, and `overrides` are the user's changes to them."""
        known = NemotronH_Omni_Reasoning_V3ImageProcessor.valid_kwargs.__annotations__
        for name in overrides:
            require(name in known, f"model.policy.processor_kwargs has `{name}`, which Omni's image processor lacks.")
        kept = {name: value for name, value in fields.items() if name in (*known, "norm_mean", "norm_std")}
        self.processor = NemotronH_Omni_Reasoning_V3ImageProcessor(**{**kept, **overrides})
        self.mean = self.processor.image_mean
        self.std = self.processor.image_std
        self._merge = _merged_patches(config)

    def __call__(self, image: PIL.Image.Image, limit: int | None) -> Media:
        output = self.processor(images=[image], max_num_patches=self._max_patches(limit), return_tensors="pt")
        return Media(image_text(int(output["image_grid_hw"].prod()) // self._merge**2), dict(output))

    def limits(self, sizes: Sequence[tuple[int, int]], budget: int) -> list[int | None]:
        """Shrink the largest images to one common limit, but never below the model's smallest size."""
        natural = [self._token_count(width, height) for width, height in sizes]
        budget -= _ENCLOSING_TOKENS * len(sizes)
        if sum(natural) <= budget:
            return [None] * len(sizes)
        smallest = self.processor.min_num_patches // self._merge**2
        limits = range(smallest, max(smallest, *natural) + 1)
        fitting = bisect_right(limits, budget, key=lambda limit: sum(min(count, limit) for count in natural))
        limit = limits[max(fitting - 1, 0)]
        return [limit if count > limit else None for count in natural]

    def grid(self, size: tuple[int, int], limit: int | None) -> tuple[int, int] | None:
        """As the processor will choose it, which also keeps an image within a context length of its own."""
        processor = self.processor
        width, height = size
        ceiling = (processor.max_model_len - 4) * self._merge**2
        bounds = (processor.min_num_patches, max(processor.min_num_patches, min(self._max_patches(limit), ceiling)))
        rows, columns = get_patch_grid_size(height, width, processor.patch_size, self._merge, *bounds)
        return rows // self._merge, columns // self._merge

    def features(self, model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        return model.get_image_features(**inputs).pooler_output[0]

    def _max_patches(self, limit: int | None) -> int:
        return self.processor.max_num_patches if limit is None else limit * self._merge**2

    def _token_count(self, width: int, height: int) -> int:
        bounds = (self.processor.min_num_patches, self.processor.max_num_patches)
        rows, columns = get_patch_grid_size(height, width, self.processor.patch_size, self._merge, *bounds)
        return rows * columns // self._merge**2


class TiledImages:
    """An image is cut into square tiles, which a thumbnail follows."""

    def __init__(self, config: Any, overrides: Mapping[str, Any]) -> None:
        unknown = sorted(set(overrides) - {"max_num_tiles"})
        require(
            not unknown, f"model.policy.processor_kwargs has {unknown}, but this model's images take max_num_tiles."
        )
        tiles = overrides.get("max_num_tiles", _MAX_TILES)
        require(isinstance(tiles, int) and tiles > 0, "model.policy.processor_kwargs.max_num_tiles must be 1 or more.")
        self.mean = config.norm_mean
        self.std = config.norm_std
        self._max_tiles = tiles
        self._config = config

    def __call__(self, image: PIL.Image.Image, limit: int | None) -> Media:
        side = self._config.force_image_size
        pixels = pixels_of(image).float()
        columns, rows = get_optimal_tiled_canvas((image.height, image.width), (side, side), 1, self._max_tiles)
        canvas = self._resized(pixels, rows * side, columns * side)
        tiles = [tile for row in canvas.split(side, dim=1) for tile in row.split(side, dim=2)]
        if len(tiles) > 1 and getattr(self._config, "use_thumbnail", True):
            tiles.append(self._resized(pixels, side, side))
        tokens = len(tiles) * (side // self._config.patch_size // _merged_patches(self._config)) ** 2
        return Media(image_text(tokens), {"pixel_values": torch.stack(tiles)})

    def limits(self, sizes: Sequence[tuple[int, int]], budget: int) -> list[int | None]:
        return [None] * len(sizes)

    def grid(self, size: tuple[int, int], limit: int | None) -> tuple[int, int] | None:
        return None

    def features(self, model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        return features_in_batch(model, inputs["pixel_values"])

    def _resized(self, pixels: Tensor, height: int, width: int) -> Tensor:
        resized = torch.nn.functional.interpolate(pixels, (height, width), mode="bicubic", antialias=True)
        mean, std = torch.tensor([self.mean, self.std])[..., None, None]
        return (resized[0] / 255 - mean) / std


def image_text(tokens: int) -> str:
    """What stands in a prompt for a picture of that many tokens."""
    return "<img>" + "<image>" * tokens + "</img>"


def features_in_batch(model: Any, pixels: Tensor) -> Tensor:
    """[tokens, width] for pictures of one size, [count, 3, height, width]."""
    rows, columns = (side // model.vision_model.patch_size for side in pixels.shape[2:])
    return model.project_vision_features(model.vision_model(pixels).features, rows, columns).flatten(0, 1)


def _merged_patches(config: Any) -> int:
    """A token stands for a square of patches with this side."""
    return round(1 / config.downsample_ratio)
