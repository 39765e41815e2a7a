"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from omni.modules.families.frames import frame_indices, frame_metadata, frame_pixels
from omni.modules.families.qwen.moe import QwenLayers
from omni.modules.families.qwen.processor_options import FRAME_OPTIONS, PIXEL_OPTIONS, VIDEO_OPTIONS, ProcessorOptions
from omni.modules.families.vision_language import MultiAxis
from omni.modules.settings.policy import PolicySettings
from omni.modules.settings.saved_files import differences, saved_video_settings
from omni.modules.types import Arguments
from omni.modules.types.prompts import Video
from omni.modules.types.rollouts import Media

log = logging.getLogger(__name__)


class QwenVL(MultiAxis):
    """The base of every Qwen model that takes images and video.

    vLLM gets the trainer's features and positions, and so needs neither a tower nor a processor.
    """

    layers_class = QwenLayers
    tested_model_types: ClassVar[tuple[str, ...]] = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
    video_placeholder = "<|video_pad|>"
    media_note = "the Qwen-VL models take video without sound"
    position_inputs: tuple[str, ...] = ("image_grid_thw", "video_grid_thw", "second_per_grid_ts")

    engine_takes_features = True
    engine_takes_positions = True

    _has_warned_of_overlap = False

    @classmethod
    def matches(cls, fields: Mapping[str, Any]) -> bool:
        return fields.get("model_type") in cls.tested_model_types

    def load_processor(self, path: str, settings: PolicySettings) -> Any:
        options = ProcessorOptions.of(settings.processor_kwargs)
        processor = super().load_processor(path, replace(settings, processor_kwargs=options.others))
        options.apply_to(processor)
        return processor

    def knows_processor_option(self, name: str) -> bool:
        return name in PIXEL_OPTIONS or super().knows_processor_option(name)

    def is_media(self, ids: Tensor) -> Tensor:
        return (ids == self.config.image_token_id) | (ids == self.config.video_token_id)

    def process_video(self, video: Video) -> Media:
        patch = self.processor.video_processor.temporal_patch_size
        indices = frame_indices(video.timing()[0], self.settings.video_frames, patch)
        return self.processed(
            "video",
            videos=[torch.cat(list(frame_pixels(video, indices)))],
            video_metadata=[frame_metadata(video, indices)],
            do_sample_frames=False,
            input_data_format="channels_first",
        )

    def features(self, model: Any, media: Media) -> Tensor:
        if media.kind == "image":
            return super().features(model, media)
        pixels = media.inputs["pixel_values_videos"]
        grid = media.inputs["video_grid_thw"]
        return self.tower_features(model.model.get_video_features(pixels, grid, return_dict=True))

    def positions(self, model: Any, ids: Tensor, media: Sequence[Media]) -> Tensor:
        if not media:
            return super().positions(model, ids, media)
        kinds = (ids == self.config.image_token_id) + 2 * (ids == self.config.video_token_id)  # text is 0
        positions, _ = model.model.get_rope_index(ids[None], kinds[None], **self.joined_position_inputs(media))
        self._warn_of_overlap(positions[:, 0], is_text=kinds == 0)
        return positions[:, 0]

    def joined_position_inputs(self, media: Sequence[Media]) -> dict[str, Tensor]:
        """Each of `position_inputs` that some of `media` have, as the processor gives it for a whole prompt."""
        found = {name: [item.inputs[name] for item in media if name in item.inputs] for name in self.position_inputs}
        return {name: torch.cat(values) for name, values in found.items() if values}

    def processor_differences(self, folder: Path) -> Arguments:
        found = super().processor_differences(folder)
        if not (fields := saved_video_settings(folder)):
            return found
        videos = self.processor.video_processor
        saved = type(videos).from_dict(fields).to_dict()
        changed = differences(saved, videos.to_dict())
        for_video = {name: value for name, value in changed.items() if name not in FRAME_OPTIONS}
        if "size" in self.settings.processor_kwargs:  # the user's choice, for video too
            for_video.pop("size", None)
        elif "size" in found:  # which would otherwise replace that of video
            for_video["size"] = saved["size"]
        return found | ({VIDEO_OPTIONS: for_video} if for_video else {})

    def save_processor(self, folder: Path) -> None:
        super().save_processor(folder)
        self.processor.video_processor.save_pretrained(folder)  # the older file, as for images

    def engine_model(self, scratch: Path, for_server: bool = False) -> tuple[str, Arguments]:
        path, arguments = super().engine_model(scratch, for_server)
        if self.config.model_type == "qwen3_vl_moe":  # transformers always does so, and may not write the field
            arguments["hf_overrides"] = {"text_config": {"norm_topk_prob": True}}
        return path, arguments

    def _warn_of_overlap(self, positions: Tensor, is_text: Tensor) -> None:
        """transformers goes on after a video's rows and columns. vLLM, on its own, after its time too."""
        reached = positions.amax(dim=0).cummax(dim=0).values
        is_reused = positions[0, 1:] <= reached[:-1]
        if not self._has_warned_of_overlap and is_reused[is_text[1:]].any():
            self._has_warned_of_overlap = True
            log.warning(
                "A video takes more positions in time than in height and width. This run and its engine place the "
                "text after it as transformers does. A plain vLLM server places that text later, so evaluate the "
                "export with `omni eval` or transformers."
            )


FAMILIES = (QwenVL,)
