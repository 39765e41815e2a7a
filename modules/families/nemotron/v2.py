"""Checkpoints labelled `NemotronH_Nano_VL_V2`: early Omni models with experts, and the dense Nemotron Nano VL.

Both store their weights under Omni's names. They differ in what `config.json` says, which is read as vLLM reads it.
"""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import PIL.Image
import torch
from torch import Tensor
from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

from omni.modules.errors import require
from omni.modules.families.frames import pixels_of
from omni.modules.families.nemotron.omni import Omni, image_features_in_batch
from omni.modules.families.transformers_compat import native_omni_config
from omni.modules.settings.policy import PolicySettings
from omni.modules.types import Arguments
from omni.modules.types.rollouts import Media

V2_LABEL = "NemotronH_Nano_VL_V2"

_MAX_TILES = 12


def load_v2(path: str, fields: Mapping[str, Any], settings: PolicySettings) -> Omni:
    needed = ("vision_config", "force_image_size", "patch_size", "downsample_ratio", "norm_mean", "norm_std")
    missing = [name for name in needed if not fields.get(name)]
    require(not missing, f"The config.json of {path} lacks {missing}. Copy it from the released checkpoint.")
    require(fields.get("ps_version") != "v1", f"{path} has ps_version v1, which is not supported. Use a later release.")
    vision = dict(fields["vision_config"])
    arguments = vision.get("args") or {}
    patch = vision.get("video_temporal_patch_size") or 1
    # The native config insists on a temporal patch. A tower without one has no weights for it.
    temporal = {"video_temporal_patch_size": max(patch, 2)}
    config = native_omni_config({**fields, **temporal, "vision_config": _radio_fields(arguments) | vision | temporal})
    if patch == 1:
        config.vision_config.video_temporal_patch_size = None
    return (OmniV2 if "min_num_patches" in arguments else TiledV2)(path, config, settings)


class OmniV2(Omni):
    """Images keep their shape. The folder's own image processor cuts tiles, which vLLM does not do for it."""

    def image_fields(self) -> Arguments:
        limits = {name: self.config.vision_config.args[name] for name in ("min_num_patches", "max_num_patches")}
        shared = ("patch_size", "downsample_ratio", "norm_mean", "norm_std")
        return limits | {name: getattr(self.config, name) for name in shared}


class TiledV2(Omni):
    """Images are cut into square tiles, followed by a thumbnail."""

    def load_image_processor(self, overrides: Mapping[str, Any]) -> Any:
        unknown = sorted(set(overrides) - {"max_num_tiles"})
        require(
            not unknown, f"model.policy.processor_kwargs has {unknown}, but this model's images take max_num_tiles."
        )
        tiles = overrides.get("max_num_tiles", _MAX_TILES)
        require(isinstance(tiles, int) and tiles > 0, "model.policy.processor_kwargs.max_num_tiles must be 1 or more.")
        return SimpleNamespace(image_mean=self.config.norm_mean, image_std=self.config.norm_std, max_num_tiles=tiles)

    def image_limits(self, sizes: Sequence[tuple[int, int]], budget: int) -> list[int | None]:
        return [None] * len(sizes)

    def process_image(self, image: PIL.Image.Image, limit: int | None) -> Media:
        side, pixels = self.config.force_image_size, pixels_of(image).float()
        most = self.image_processor.max_num_tiles
        columns, rows = get_optimal_tiled_canvas((image.height, image.width), (side, side), 1, most)
        canvas = self._resized(pixels, rows * side, columns * side)
        tiles = [tile for row in canvas.split(side, dim=1) for tile in row.split(side, dim=2)]
        if len(tiles) > 1 and getattr(self.config, "use_thumbnail", True):
            tiles.append(self._resized(pixels, side, side))
        tokens = len(tiles) * (side // self.config.patch_size // self.merge) ** 2
        return Media("<img>" + "<image>" * tokens + "</img>", {"pixel_values": torch.stack(tiles)})

    def image_features(self, model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        return image_features_in_batch(model, inputs["pixel_values"])

    def _resized(self, pixels: Tensor, height: int, width: int) -> Tensor:
        resized = torch.nn.functional.interpolate(pixels, (height, width), mode="bicubic", antialias=True)
        mean, std = torch.tensor([self.config.norm_mean, self.config.norm_std])[..., None, None]
        return (resized[0] / 255 - mean) / std


def _radio_fields(arguments: Mapping[str, Any]) -> Arguments:
    """What the tower's training arguments imply. transformers' defaults are those of Omni's tower alone."""
    teachers = arguments.get("teachers") or []
    classes = len({teacher["name"] for teacher in teachers}) if arguments.get("cls_token_per_teacher") else 1
    multiple = arguments.get("register_multiple")
    return {
        "max_img_size": arguments.get("cpe_max_size") or 2048,
        "num_cls_tokens": classes,
        "num_registers": multiple - classes % multiple if multiple else 0,
        "summary_idxs": [index for index, teacher in enumerate(teachers) if teacher.get("use_summary", True)],
    }
