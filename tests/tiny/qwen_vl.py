"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL, and what later Qwen models share with them."""

from functools import partial

import numpy
import transformers
from transformers.video_utils import VideoMetadata

from tests import models
from tests.tiny.model import Tiny

TEMPLATE = models.template("<|vision_start|><|' ~ p.type ~ '_pad|><|vision_end|>")
SPECIAL_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
TOKEN_IDS = {"vision_start_token_id": 257, "vision_end_token_id": 258, "image_token_id": 259, "video_token_id": 260}
TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": 64}

_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
_QWEN3 = {
    "num_hidden_layers": 3,  # the tower's features join after the first two, and a response sees them in the third
    "rope_parameters": _ROPE | {"mrope_interleaved": True, "mrope_section": [6, 5, 5]},
}
_DEEPSTACK = {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def processor(name, words):
    """That of `Qwen2VL`, `Qwen2_5_VL` or `Qwen3VL`, for small images. Qwen3.5 has the last."""
    sizes = {"patch_size": 16, "size": {"shortest_edge": 32 * 32, "longest_edge": 128 * 128}}
    videos = transformers.Qwen3VLVideoProcessor if name == "Qwen3VL" else transformers.Qwen2VLVideoProcessor
    images = transformers.Qwen2VLImageProcessor(**sizes)
    return getattr(transformers, f"{name}Processor")(images, words, videos(**sizes), chat_template=TEMPLATE)


def qwen3_processor(words):
    return processor("Qwen3VL", words)


def build(name, text, vision, folder, tokenizer=models.tokenizer, **fields):
    words = tokenizer(*SPECIAL_TOKENS)
    sizes = {"head_dim": 32, "vocab_size": len(words), "eos_token_id": 256, "rope_parameters": dict(_ROPE)}
    config = getattr(transformers, f"{name}Config")(
        text_config=models.TEXT | sizes | text,
        vision_config=TOWER | {"patch_size": 16} | vision,
        **TOKEN_IDS | fields,
    )
    model_class = getattr(transformers, f"{name}ForConditionalGeneration")
    return models.save(folder, model_class, config, processor(name.removesuffix("Moe"), words))


def sampled(clip, wanted):
    """An even number of evenly spaced frames, and their metadata."""
    total, fps = clip.timing()
    count = max(2, min(wanted, total) // 2 * 2)
    indices = numpy.linspace(0, total - 1, count).round().astype(int).tolist()
    frames = numpy.stack([numpy.asarray(frame) for frame in clip.frames(indices)])
    return frames, VideoMetadata(total, fps=fps, frames_indices=indices)


def own_inputs(folder, messages, settings):
    """The whole prompt in one call of transformers' processor."""
    whole = transformers.AutoProcessor.from_pretrained(folder)
    turns = [{"role": message.role, "content": list(map(_entry, message.parts))} for message in messages]
    text = whole.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    parts = [part for message in messages for part in message.parts if not isinstance(part, str)]
    media = {"images": [part.load() for part in parts if part.kind == "image"] or None}
    if clips := [sampled(part, settings.video_frames) for part in parts if part.kind == "video"]:
        frames, metadata = map(list, zip(*clips, strict=True))
        media |= {"videos": frames, "video_metadata": metadata, "do_sample_frames": False}
    return whole(text=text, **media, add_special_tokens=False, return_tensors="pt")


def _entry(part):
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind}


def _tiny(title, *arguments, **fields):
    return Tiny(title, "QwenVL", partial(build, *arguments, **fields), ("text", "image", "video"), own_inputs)


MODELS = {
    "qwen2-vl": _tiny("Qwen2-VL", "Qwen2VL", {}, {"embed_dim": 32, "hidden_size": 64}, tie_word_embeddings=True),
    # With so many positions to a second, the time of a short clip runs past its rows and columns.
    "qwen2.5-vl": _tiny(
        "Qwen2.5-VL", "Qwen2_5_VL", {}, {"fullatt_block_indexes": [1], "window_size": 64, "tokens_per_second": 25}
    ),
    "qwen3-vl": _tiny("Qwen3-VL", "Qwen3VL", _QWEN3, _DEEPSTACK),
    "qwen3-vl-moe": _tiny("Qwen3-VL MoE", "Qwen3VLMoe", _QWEN3 | _EXPERTS, _DEEPSTACK),
}
