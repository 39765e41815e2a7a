"""Gemma 4, with towers or without (Unified): images, video, and sound where the checkpoint has weights for it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.video_utils import VideoMetadata

from omni.modules.errors import require
from omni.modules.families.family import Family
from omni.modules.families.frames import frame_indices, frame_pixels
from omni.modules.families.gemma.images import GemmaWithImages
from omni.modules.families.text.chat import as_ids
from omni.modules.settings.policy import PolicySettings
from omni.modules.types import Arguments
from omni.modules.types.prompts import Audio, MediaPart, Message, Video
from omni.modules.types.rollouts import Media
from omni.modules.types.samples import Tokens


class Gemma4(GemmaWithImages):
    """A video is a series of small images, each after its time.

    Only layers with a sliding window look ahead within an image, as in Google's code, vLLM and transformers'
    `generate`. For Unified, the `forward` of transformers 5.19 departs from these, and lets every layer look ahead.
    """

    tested_model_types = ("gemma4", "gemma4_unified")
    spans_in_full_attention = False
    engine_reporter = "language_model"  # of Unified, vLLM builds the embedders of media even if it needs none
    media_note = "Gemma 4 takes video and, in some sizes, sound"

    def __init__(self, path: str, config: Any, settings: PolicySettings) -> None:
        super().__init__(path, config, settings)
        sees = config.vision_config is not None
        self.image_placeholder = self.processor.image_token if sees else None
        self.video_placeholder = self.processor.video_token if sees else None
        self.audio_placeholder = self.processor.audio_token if config.audio_config is not None else None
        self.engine_takes_spans = config.text_config.use_bidirectional_attention == "vision"

    @classmethod
    def matches(cls, fields: Mapping[str, Any]) -> bool:
        return fields.get("model_type") in cls.tested_model_types

    def media_token_ids(self) -> list[int]:
        around_sound = self.known_token_ids([str(self.processor.boa_token), str(self.processor.eoa_token)])
        suppressed = as_ids(self.generation_config().suppress_tokens)  # vLLM never samples these, whatever it is asked
        return sorted({*super().media_token_ids(), *around_sound, *suppressed})

    def content(self, message: Message) -> Any:
        """A sound track is a sound of its own, after its video."""
        parts: list[str | MediaPart] = []
        for part in message.parts:
            parts += [part, part.sound] if isinstance(part, Video) and part.sound is not None else [part]
        return super().content(replace(message, parts=tuple(parts)))

    def is_media(self, ids: Tensor) -> Tensor:
        return self._is_picture(ids) | (ids == self.config.audio_token_id)

    def is_in_span(self, ids: Tensor) -> Tensor:
        return self._is_picture(ids) & self.engine_takes_spans

    def process_video(self, video: Video) -> Media:
        total, _ = video.timing()
        indices = frame_indices(total, self.settings.video_frames)
        options = {"do_sample_frames": False, "input_data_format": "channels_first", "return_tensors": "pt"}
        frames = [self.processor.video_processor([frame], **options) for frame in frame_pixels(video, indices)]
        times = video.times()
        # The processor divides each index by `fps`, so at 1 an index is a time.
        metadata = VideoMetadata(total, fps=1, frames_indices=[int(round(times[index], 3)) for index in indices])
        text = self.processor.replace_video_token({**frames[0], "video_metadata": [metadata]}, 0)
        inputs = {
            "pixel_values": torch.cat([frame["pixel_values_videos"] for frame in frames]),
            "image_position_ids": torch.cat([frame["video_position_ids"] for frame in frames]),
        }
        return Media(text, inputs, kind="video")

    def process_audio(self, audio: Audio) -> Media:
        rate = self.processor.feature_extractor.sampling_rate
        samples = audio.samples(rate)
        seconds = len(samples) / rate
        most = self.processor.audio_seq_length * self.processor.audio_ms_per_token / 1000
        require(  # the processor would drop the rest without a word
            seconds <= most or self.config.model_type == "gemma4_unified",
            f"{audio.name} lasts {seconds:.1f} seconds, and Gemma 4 hears at most {most:g}. Cut it into several sounds",
        )
        return self.processed("audio", audio=[samples])

    def features(self, model: Any, media: Media) -> Tensor:
        if media.kind != "audio":
            return super().features(model, media)
        heard = model.model.get_audio_features(**media.inputs, return_dict=True)
        return heard.pooler_output[heard.attention_mask]

    def decoder_inputs(self, decoder: Any, tokens: Tokens) -> Arguments:
        return super().decoder_inputs(decoder, tokens) | _per_layer_inputs(decoder, tokens)

    def _is_picture(self, ids: Tensor) -> Tensor:
        return (ids == self.config.image_token_id) | (ids == self.config.video_token_id)


class Gemma4Text(Family):
    """The language model of Gemma 4, saved alone."""

    tested_model_types = ("gemma4_text",)

    @classmethod
    def matches(cls, fields: Mapping[str, Any]) -> bool:
        return fields.get("model_type") == "gemma4_text"

    def decoder_inputs(self, decoder: Any, tokens: Tokens) -> Arguments:
        return _per_layer_inputs(decoder, tokens)


def _per_layer_inputs(decoder: Any, tokens: Tokens) -> Arguments:
    """In the small models, each layer has token embeddings of its own. Media get those of the padding token."""
    if not getattr(decoder.config, "hidden_size_per_layer_input", None):
        return {}
    ids = tokens.ids.masked_fill(tokens.is_media, decoder.config.pad_token_id or 0)
    device = decoder.embed_tokens_per_layer.embed_scale.device
    return {"per_layer_inputs": decoder.get_per_layer_inputs(ids.to(device), None)}
