"""Checkpoints labelled `NemotronH_Nano_VL_V2`: early Omni models with experts, and the dense Nemotron Nano VL.

Both store their weights under Omni's names. They differ in what `config.json` says, which is read as vLLM reads it.
"""

from collections.abc import Mapping
from typing import Any

from omni.modules.errors import require
from omni.modules.families.nemotron.config import native_omni_config
from omni.modules.families.nemotron.images import TiledImages, WholeImages
from omni.modules.families.nemotron.omni import Omni
from omni.modules.settings.policy import PolicySettings
from omni.modules.types import Arguments

V2_LABEL = "NemotronH_Nano_VL_V2"


class TiledV2(Omni):
    """The dense Nano VL, which cuts images into tiles."""

    media_note = "Nemotron Nano VL takes video without sound"

    @classmethod
    def matches(cls, fields: Mapping[str, Any]) -> bool:
        return fields.get("model_type") == V2_LABEL

    @classmethod
    def load_config(cls, path: str, fields: Mapping[str, Any], settings: PolicySettings) -> Any:
        needed = ("vision_config", "force_image_size", "patch_size", "downsample_ratio", "norm_mean", "norm_std")
        missing = [name for name in needed if not fields.get(name)]
        require(not missing, f"The config.json of {path} lacks {missing}. Copy it from the released checkpoint.")
        is_v1 = fields.get("ps_version") == "v1"
        require(not is_v1, f"{path} has ps_version v1, which is not supported. Use a later release.")
        patch = fields["vision_config"].get("video_temporal_patch_size") or 1
        # The native config insists on a temporal patch. A tower without one has no weights for it.
        temporal = {"video_temporal_patch_size": max(patch, 2)}
        vision = _radio_fields(_tower_arguments(fields)) | fields["vision_config"] | temporal
        config = native_omni_config({**fields, **temporal, "vision_config": vision})
        if patch == 1:
            config.vision_config.video_temporal_patch_size = None
        return config

    def load_images(self, overrides: Mapping[str, Any]) -> WholeImages | TiledImages:
        return TiledImages(self.config, overrides)


class OmniV2(TiledV2):
    """An early Omni, whose images keep their shape. Its folder's own processor cuts tiles, but vLLM does not."""

    @classmethod
    def matches(cls, fields: Mapping[str, Any]) -> bool:
        return super().matches(fields) and "min_num_patches" in _tower_arguments(fields)

    def load_images(self, overrides: Mapping[str, Any]) -> WholeImages:
        limits = {name: self.config.vision_config.args[name] for name in ("min_num_patches", "max_num_patches")}
        shared = ("patch_size", "downsample_ratio", "norm_mean", "norm_std")
        return WholeImages(self.config, limits | {name: getattr(self.config, name) for name in shared}, overrides)


def _tower_arguments(fields: Mapping[str, Any]) -> Arguments:
    return (fields.get("vision_config") or {}).get("args") or {}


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
