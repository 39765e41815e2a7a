"""`model.policy.processor_kwargs` for the Qwen models, whose processors have a part for images and one for video."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from transformers import Qwen2VLVideoProcessor
from transformers.image_utils import SizeDict

from omni.modules.errors import require
from omni.modules.types import Arguments

VIDEO_OPTIONS = "video_processor"  # the key under which settings are for video alone
FRAME_OPTIONS = ("fps", "num_frames", "min_frames", "max_frames", "do_sample_frames")
PIXEL_OPTIONS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # the usual names of the parts of `size`

_PLACE = "model.policy.processor_kwargs"
_VIDEO_PLACE = f"{_PLACE}.{VIDEO_OPTIONS}"
_SIZE_OPTIONS = ("size", *PIXEL_OPTIONS)


@dataclass(frozen=True)
class ProcessorOptions:
    """The user's settings. Sizes are set after loading, when the `max_pixels` of a checkpoint would win over `size`."""

    sizes: Arguments
    for_video: Arguments
    others: Arguments  # which transformers hands to each part that knows them

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        for_video = given.get(VIDEO_OPTIONS) or {}
        require(isinstance(for_video, Mapping), f"{_VIDEO_PLACE} must map names to values, not {for_video!r}.")
        for name in FRAME_OPTIONS:
            require(
                name not in given and name not in for_video,
                f"{_PLACE} has `{name}`, but Omni chooses the frames itself. Remove it, and set "
                "model.policy.video_frames.",
            )
        sizes = {name: value for name, value in given.items() if name in _SIZE_OPTIONS}
        others = {name: value for name, value in given.items() if name not in (*_SIZE_OPTIONS, VIDEO_OPTIONS)}
        return cls(sizes, dict(for_video), others)

    def frame_limits(self) -> dict[str, int]:
        """The parts of `size` that are set for a video processor which sizes each frame."""
        return _limits(self.sizes, _PLACE) | _limits(self.for_video, _VIDEO_PLACE)

    def apply_to(self, processor: Any) -> None:
        """As in transformers, `max_pixels` does not reach a video processor whose size is that of all frames."""
        _resize(processor.image_processor, self.sizes, _PLACE)
        videos = processor.video_processor
        is_by_frame = isinstance(videos, Qwen2VLVideoProcessor)
        _resize(videos, {name: value for name, value in self.sizes.items() if is_by_frame or name == "size"}, _PLACE)
        _resize(videos, self.for_video, _VIDEO_PLACE)
        for name in self.for_video.keys() - _SIZE_OPTIONS:
            require(
                hasattr(videos, name), f"{_VIDEO_PLACE}.{name} is no setting of {type(videos).__name__}. Remove it."
            )
            setattr(videos, name, self.for_video[name])
        if videos.cap_pixels_per_frame is None:  # it then caps nothing, and warns of an argument that no user can pass
            videos.cap_pixels_per_frame = False


def _limits(options: Mapping[str, Any], place: str) -> dict[str, int]:
    """The parts of `size` that `options` set, under any of their names."""
    given: dict[str, int] = {}
    for name in _SIZE_OPTIONS:
        if name not in options:
            continue
        edges = options[name] if name == "size" else {PIXEL_OPTIONS[name]: options[name]}
        require(
            isinstance(edges, Mapping)
            and all(
                edge in PIXEL_OPTIONS.values() and isinstance(edges[edge], int) and edges[edge] > 0 for edge in edges
            ),
            f"{place}.{name} is {options[name]!r}. Give whole numbers of pixels above 0, as min_pixels and max_pixels.",
        )
        given |= edges
    return given


def _resize(part: Any, options: Mapping[str, Any], place: str) -> None:
    """Give an image or video processor the limits among `options`. A lower limit that was not given gives way."""
    given = _limits(options, place)
    if not given:
        return
    most = given.get("longest_edge", part.size["longest_edge"])
    least = given.get("shortest_edge", min(part.size["shortest_edge"], most))
    require(least <= most, f"{place} asks for at least {least} pixels, but the most are {most}. Raise max_pixels.")
    part.size = SizeDict(shortest_edge=least, longest_edge=most)
