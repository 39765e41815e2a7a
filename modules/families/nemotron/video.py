"""Omni's video input, as vLLM builds it when it serves the model."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import NemotronH_Omni_Reasoning_V3VideoProcessor

from omni.modules.errors import require
from omni.modules.families.frames import VideoPlan, frame_indices, frame_pixels
from omni.modules.families.nemotron.images import features_in_batch, image_text
from omni.modules.types.prompts import Video
from omni.modules.types.rollouts import Media

log = logging.getLogger(__name__)

VIDEO_OPTIONS = ("video_target_num_patches", "video_maintain_aspect_ratio")

# The most that the tower takes in one call.
_RUN_FRAMES = 32
_RUN_PATCHES = 32768


class VideoInput:
    """Turns a video into frames with time stamps, and those into features."""

    def __init__(self, config: Any, mean: Sequence[float], std: Sequence[float], overrides: Mapping[str, Any]) -> None:
        vision = config.vision_config
        self._patch = vision.video_temporal_patch_size or 1
        self._pruning_rate = config.video_pruning_rate
        config.video_pruning_rate = 0.0
        side = getattr(vision, "video_target_img_size", None) or config.force_image_size or 512
        options = {
            "video_target_num_patches": getattr(vision, "video_target_num_patches", None)
            or math.ceil(side / vision.patch_size) ** 2,
            "video_maintain_aspect_ratio": getattr(vision, "video_maintain_aspect_ratio", False),
            **overrides,
        }
        patches = options["video_target_num_patches"]
        require(
            isinstance(patches, int) and patches >= 4,
            f"model.policy.processor_kwargs.video_target_num_patches must be a whole number from 4, not {patches!r}.",
        )
        frames = min(_RUN_FRAMES, _RUN_PATCHES // patches)
        self.frames_per_run = max(frames // self._patch, 1) * self._patch
        self._processor = NemotronH_Omni_Reasoning_V3VideoProcessor(
            norm_mean=list(mean),
            norm_std=list(std),
            patch_size=vision.patch_size,
            downsample_ratio=config.downsample_ratio,
            **options,
        )

    def __call__(self, video: Video, wanted: int) -> Media:
        indices = frame_indices(video.timing()[0], wanted, self._patch)
        media = self.process_frames(frame_pixels(video, indices))
        return replace(media, text=self._text(video, indices, media))

    def plan(self, video: Video, wanted: int) -> VideoPlan:
        """Only the first frame is decoded, since all get as many tokens as that one."""
        indices = frame_indices(video.timing()[0], wanted, self._patch)
        (first,) = frame_pixels(video, indices[:1])
        height, width = first.shape[2:]
        return VideoPlan(self._text(video, indices, self.process_frames([first])), indices, (width, height))

    def process_frames(self, frames: Iterable[Tensor]) -> Media:
        """The pixels of some frames, with the text of one temporal patch."""
        self._mention_pruning()
        outputs = [self._processor(videos=[frame], input_data_format="channels_first") for frame in frames]
        pixels = torch.cat([output["pixel_values_videos"] for output in outputs])
        return Media(image_text(int(outputs[0]["num_tokens"][0])), {"pixel_values_videos": pixels}, kind="video")

    def features(self, model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        if model.config.vision_config.video_temporal_patch_size is None:  # such a tower sees each frame as an image
            return features_in_batch(model, inputs["pixel_values_videos"])
        return model.get_video_features(**inputs).pooler_output.flatten(0, 1)

    def _text(self, video: Video, indices: Sequence[int], frames: Media) -> str:
        stamps = [f"{number} sampled at {time:.2f} seconds" for number, time in enumerate(_times(video, indices), 1)]
        patches = (stamps[start : start + self._patch] for start in range(0, len(stamps), self._patch))
        return "\n".join(f"Frame {' and frame '.join(patch)}: {frames.text}" for patch in patches)

    def _mention_pruning(self) -> None:
        if self._pruning_rate:
            log.warning(
                "The checkpoint's video_pruning_rate of %g is switched off: trainer and engine both see every video "
                "token. Serve the result without pruning to match.",
                self._pruning_rate,
            )
            self._pruning_rate = 0.0


def _times(video: Video, indices: Sequence[int]) -> list[float]:
    """The time stamps of some frames, in seconds. Those of a stretch are the true ones."""
    if video.whole is not None:
        times = video.times()
        return [times[index] for index in indices]
    # vLLM counts in whole milliseconds a frame, so its times run early: by 1% at 30 frames a second.
    return [index * int(1000 / video.timing()[1]) / 1000 for index in indices]
