"""What Gemma 3 and Gemma 4 share: the tokens of one image may all see each other."""

from typing import Any

import torch
from torch import Tensor

from omni.modules.errors import require
from omni.modules.families.layers.attention import Spans
from omni.modules.families.vision_language import VisionLanguage
from omni.modules.types import Arguments
from omni.modules.types.rollouts import Encoded
from omni.modules.types.samples import Tokens


class GemmaWithImages(VisionLanguage):
    """vLLM gets the trainer's features with their places, from which it makes the same mask as the trainer."""

    engine_takes_positions = True
    spans_in_full_attention: bool  # False: only the layers with a sliding window look ahead within an image

    def is_in_span(self, ids: Tensor) -> Tensor:
        """Which of `ids` stand for an image whose tokens see each other."""
        raise NotImplementedError

    def decoder_inputs(self, decoder: Any, tokens: Tokens) -> Arguments:
        if not tokens.media:
            return {}
        is_inside = tokens.is_media & self.is_in_span(tokens.ids)
        if not is_inside.any():
            return {}
        device = next(decoder.buffers()).device  # weights may be offloaded; buffers never are
        return {"spans": Spans.of_runs(is_inside, self.spans_in_full_attention, device)}

    def check_engine_prompt(self, prompt: Encoded, on_gpu: bool) -> None:
        is_inside = self.is_in_span(prompt.ids)
        if not is_inside.any():
            return
        require(
            on_gpu,
            f"The tokens of an image see each other in {self.path}, and vLLM has no such attention on a CPU. Use "
            "--model.engine torch, or a GPU.",
        )
        longest = Spans.of_runs(is_inside[None], self.spans_in_full_attention, torch.device("cpu")).longest
        window = self.config.get_text_config().sliding_window
        require(
            longest <= window,
            f"An image has {longest} tokens, and vLLM lets them see each other only if they fit the sliding window of "
            f"{window}. Make images smaller with model.policy.processor_kwargs, or use --model.engine torch.",
        )
