"""Qwen3.5 and Qwen3-Next, with their weights laid out as in the released checkpoints."""

from functools import partial

import safetensors.torch
import torch
import transformers

from tests import models
from tests.tiny import qwen_vl
from tests.tiny.model import Tiny

DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,  # the least that vLLM's CPU kernel takes
    "linear_value_head_dim": 64,
    "head_dim": 64,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25}
_MULTI_AXIS = _ROPE | {"mrope_interleaved": True, "mrope_section": [3, 3, 2]}


def with_tower(name, folder, tokenizer=models.tokenizer, **text):
    """The dense model ties its head to its embeddings, as the small released ones do."""
    text = DELTA_NET | {"rope_parameters": dict(_MULTI_AXIS), "tie_word_embeddings": name == "Qwen3_5"} | text
    words = tokenizer(*qwen_vl.SPECIAL_TOKENS)
    config = getattr(transformers, f"{name}Config")(
        text_config=models.TEXT | {"vocab_size": len(words), "eos_token_id": 256} | text,
        vision_config=qwen_vl.TOWER
        | {"patch_size": 16, "num_position_embeddings": 16, "deepstack_visual_indexes": []}
        | {"out_hidden_size": (models.TEXT | text)["hidden_size"]},
        tie_word_embeddings=text["tie_word_embeddings"],
        **qwen_vl.TOKEN_IDS,
    )
    model_class = getattr(transformers, f"{name}ForConditionalGeneration")
    models.save(folder, model_class, config, qwen_vl.qwen3_processor(words))
    return _as_released(folder, stacks_experts=True)


def text_only(name, folder, **fields):
    words = models.tokenizer()
    is_next = name == "Qwen3Next"
    fields = models.TEXT | DELTA_NET | {"rope_parameters": dict(_ROPE if is_next else _MULTI_AXIS)} | fields
    config_class = getattr(transformers, f"{name}Config" if is_next else f"{name}TextConfig")
    config = config_class(**fields, vocab_size=len(words), eos_token_id=256)
    models.save(folder, getattr(transformers, f"{name}ForCausalLM"), config, words)
    return _as_released(folder, stacks_experts=False)


def _as_released(folder, stacks_experts):
    """Add weights of the layer that predicts a further token, which transformers does not load."""
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith(("A_log", "dt_bias")):  # the state fades slowly, so that a fault in passing it on shows
            weight.uniform_(-3, -1)
        elif name.endswith("norm.weight"):
            weight += 0.2 * torch.randn_like(weight)
    if stacks_experts:
        _stack_experts(weights)
    for name in [name for name in weights if ".layers.1.self_attn." in name]:
        weights[f"mtp.layers.0.{name.partition('.layers.1.')[2]}"] = torch.randn_like(weights[name])
    weights["mtp.fc.weight"] = torch.randn(64, 128)
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def _stack_experts(weights):
    """transformers saves each expert apart, but the released Qwen3.5 has two tensors for all those of a layer."""
    for layer in [name.removesuffix(".0.up_proj.weight") for name in weights if name.endswith(".0.up_proj.weight")]:
        gate, up, down = (
            torch.stack(
                [weights.pop(f"{layer}.{index}.{kind}_proj.weight") for index in range(_EXPERTS["num_experts"])]
            )
            for kind in ("gate", "up", "down")
        )
        weights |= {f"{layer}.gate_up_proj": torch.cat([gate, up], dim=1), f"{layer}.down_proj": down}


_tiny = partial(Tiny, engine_dtype=torch.bfloat16)
_MEDIA = {"media": ("text", "image", "video"), "own_inputs": qwen_vl.own_inputs}

MODELS = {
    "qwen3.5": _tiny("Qwen3.5", "Qwen35", partial(with_tower, "Qwen3_5"), **_MEDIA),
    "qwen3.5-moe": _tiny("Qwen3.5 MoE", "Qwen35", partial(with_tower, "Qwen3_5Moe", **_EXPERTS), **_MEDIA),
    "qwen3.5-text": _tiny("Qwen3.5 without its tower", "Qwen35Text", partial(text_only, "Qwen3_5")),
    "qwen3.5-moe-text": _tiny(
        "Qwen3.5 MoE without its tower", "Qwen35Text", partial(text_only, "Qwen3_5Moe", **_EXPERTS)
    ),
    "qwen3-next": _tiny("Qwen3-Next", "Qwen35Text", partial(text_only, "Qwen3Next", **_EXPERTS)),
}
