"""Text-only models with experts, one for each way of routing and of storing the experts."""

from functools import partial

import torch
import transformers

from tests import models
from tests.tiny.model import Tiny


@torch.no_grad()
def randomise(model):
    """Weights under which every part shows: biases, sinks and the routers' corrections are not zero."""
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if name.endswith("sinks"):
            tensor.normal_(mean=1.0)
        elif name.endswith("bias"):
            tensor.normal_(std=0.1)
        elif tensor.ndim > 1:
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
        elif "norm" not in name:
            tensor.mul_(torch.empty_like(tensor).uniform_(0.5, 1.5))
    return model


def with_experts(name, folder, **fields):
    words = models.tokenizer()
    config = getattr(transformers, f"{name}Config")(**models.TEXT | fields, vocab_size=len(words), eos_token_id=256)
    torch.manual_seed(0)
    randomise(getattr(transformers, f"{name}ForCausalLM")(config)).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
# The positions are the released model's. Its experts' matrices are square too, which hides a transposition.
GPT_OSS = {
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "sliding_window": 8,
    "max_position_embeddings": 131072,
}
MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_jitter_noise": 0.1}
# A dense first layer, a shared expert, and a choice among groups. The widths of its attention are the released ones.
DEEPSEEK = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 32,
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
}

MODELS = {
    "qwen3-moe": Tiny("Qwen3-MoE", "QwenMoe", partial(with_experts, "Qwen3Moe", **QWEN)),
    "gpt-oss": Tiny("gpt-oss", "Family", partial(with_experts, "GptOss", **GPT_OSS)),
    "mixtral": Tiny("Mixtral", "Family", partial(with_experts, "Mixtral", **MIXTRAL)),
    "deepseek-moe": Tiny("DeepSeek-V3", "Family", partial(with_experts, "DeepseekV3", **DEEPSEEK)),
}
