"""Gemma 3 with images."""

from collections.abc import Mapping
from typing import Any

import PIL.Image
from torch import Tensor

from omni.modules.families.gemma.images import GemmaWithImages
from omni.modules.types.rollouts import Media

_PAN_AND_SCAN = (
    "do_pan_and_scan",
    "pan_and_scan_min_crop_size",
    "pan_and_scan_max_num_crops",
    "pan_and_scan_min_ratio_to_activate",
)


class Gemma3(GemmaWithImages):
    """An image is one square of tokens. With pan and scan, a long one is followed by crops of itself."""

    tested_model_types = ("gemma3",)
    spans_in_full_attention = True
    engine_takes_spans = True

    @classmethod
    def matches(cls, fields: Mapping[str, Any]) -> bool:
        return fields.get("model_type") == "gemma3"

    def is_in_span(self, ids: Tensor) -> Tensor:
        return self.is_media(ids)

    def process_image(self, image: PIL.Image.Image, limit: int | None) -> Media:
        # The processor puts its own defaults before the settings of its image processor.
        settings = {name: getattr(self.processor.image_processor, name) for name in _PAN_AND_SCAN}
        given = {name: value for name, value in settings.items() if value is not None}
        return self.processed("image", images=[image], **given)
