"""Omni's audio input, as vLLM builds it when it serves the model.

transformers' own extractor needs librosa, does not cut long sounds into clips, and often counts one token more.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

from omni.modules.types.prompts import Audio
from omni.modules.types.rollouts import Media

_CLIP_SECONDS = 30
_SHORTEST_SECONDS = 0.1


class AudioInput:
    """Turns a sound into log-mel spectra, and those into features."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._rate: int = getattr(config, "sampling_rate", 16000)
        self._hop: int = getattr(config, "hop_length", 160)
        self._fft: int = getattr(config, "n_fft", 512)
        self._preemphasis: float = getattr(config, "preemphasis", 0.97)
        self._window = torch.hann_window(getattr(config, "win_length", 400), periodic=False)
        filters = mel_filter_bank(
            self._fft // 2 + 1, config.num_mel_bins, 0, self._rate / 2, self._rate, norm="slaney", mel_scale="slaney"
        )
        self._filters = torch.from_numpy(filters).float()

    def __call__(self, audio: Audio) -> Media:
        samples = torch.from_numpy(audio.samples(self._rate))
        clips = [self._log_mel(clip) for clip in samples.split(_CLIP_SECONDS * self._rate)]
        tokens = sum(self._token_count(len(clip)) for clip in clips)
        text = "<so_start>" + "<so_embedding>" * tokens + "<so_end>"
        return Media(text, {"input_features": torch.cat(clips)}, kind="audio")

    def features(self, model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        # The tower hears each clip alone, so it needs neither padding nor a mask.
        clips = inputs["input_features"].split(_CLIP_SECONDS * self._rate // self._hop)
        return torch.cat([model.get_audio_features(clip[None]).pooler_output for clip in clips])

    def _log_mel(self, clip: Tensor) -> Tensor:
        """[frames, bins], each bin standardised over the clip."""
        clip = torch.nn.functional.pad(clip, (0, max(0, round(_SHORTEST_SECONDS * self._rate) - len(clip))))
        clip = torch.cat([clip[:1], clip[1:] - self._preemphasis * clip[:-1]])
        spectrum = torch.stft(
            clip, self._fft, self._hop, len(self._window), self._window, pad_mode="constant", return_complex=True
        )
        power = spectrum.abs().square().T[: len(clip) // self._hop]
        mel = (power @ self._filters + 2**-24).log()
        return (mel - mel.mean(0)) / (mel.std(0) + 1e-5)

    def _token_count(self, frames: int) -> int:
        layers = int(math.log2(self._config.subsampling_factor))
        return math.ceil(frames / self._config.subsampling_conv_stride**layers)
