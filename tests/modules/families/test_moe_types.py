"""Every language model with experts that transformers has, in a tiny size, against its own unpatched classes."""

import copy
import re
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

from omni.modules import LoRASettings
from omni.modules.families.layers import Experts, Layers, layers_of
from omni.modules.families.layers.moe_blocks import moe_blocks
from omni.modules.families.transformers_compat import decoder_blocks, empty_decoder, match_engine_numerics
from omni.modules.policy.routing import accept_routes, routers_of, with_routes
from tests.helpers import assert_same_gradients, gradients_of, load_policy
from tests.tiny.moe import randomise

EXPERTS = 8
CHOICES = 2
LAYERS = 4
# Each config takes those of these fields that it has.
SIZES = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), EXPERTS),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "num_experts_per_token"), CHOICES),
    **dict.fromkeys(("intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 24),
    **dict.fromkeys(("moe_intermediate_size", "expert_ffn_hidden_size", "ffn_hidden_size", "share_expert_dim"), 16),
    **dict.fromkeys(("head_dim", "v_head_dim", "global_head_dim", "kv_lora_rank", "q_lora_rank"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "linear_num_key_heads"), 2),
    **dict.fromkeys(("linear_num_value_heads", "n_group", "index_n_heads", "linear_num_heads"), 2),
    **dict.fromkeys(("topk_group", "first_k_dense_replace", "n_shared_experts"), 1),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 50),
    "hidden_size": 32,
    "router_jitter_noise": 0.1,
    "linear_head_dim": 16,
    "num_hidden_layers": LAYERS,
    "routed_scaling_factor": 1.7,
    "route_scale": 1.7,
    "enable_moe_block": True,
    "hidden_size_per_layer_input": 0,
}
OWN_SIZES = {
    "dbrx": {
        "d_model": 32,
        "n_heads": 2,
        "n_layers": LAYERS,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 100.0, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": EXPERTS, "moe_top_k": CHOICES},
    },
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [16, 16], "head_dim": 128, "hidden_size": 256},
    "glm4v_moe": {"hidden_size": 256},
    "glm5_next": {"qk_rope_head_dim": 0, "head_dim": 0},
    "granitemoehybrid": {"layer_types": ["attention"] * LAYERS, "mamba_n_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"num_layers": 2, "zero_expert_num": 2},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "nemotron_h": {"mamba_num_heads": 2, "mamba_head_dim": 8, "n_groups": 1, "ssm_state_size": 4, "chunk_size": 8},
    "qwen2_moe": {"decoder_sparse_step": 2, "mlp_only_layers": [1]},
    "qwen4_exp": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "step3p7": {"sliding_window": 4},
    "zaya": {"num_experts_per_tok": 1},
}
# The types that lack a `Router`, `Experts` or both. They train with transformers' own classes.
LEFT = {
    "dbrx",
    "deepseek_v4",
    "ernie4_5_vl_moe",
    "inkling_mm_model",
    "jetmoe",
    "longcat_flash",
    "phimoe",
    "step3p7",
    "zaya",
}
QUICK = ("qwen2_moe", "gemma4", "gpt_oss", "deepseek_v2", "granitemoe", "jamba", "llama4")


def moe_types():
    trainable = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    found = {}
    for kind in sorted(trainable | {"qwen3_omni_moe_thinker"}):
        module = configuration_auto.model_type_to_module_name(kind)
        file = Path(transformers.__file__).with_name("models") / module / f"modeling_{module}.py"
        if file.exists() and re.search(r"^class \w+Experts\(", file.read_text(), re.MULTILINE):
            found.setdefault(module, kind)
    return list(found.values())


def tiny_decoder(kind, **own):
    whole = transformers.CONFIG_MAPPING[kind]
    text = type(whole().get_text_config()) if "text_config" in whole.sub_configs else whole
    names = {field.name for field in fields(text)}
    config = text(**{name: value for name, value in SIZES.items() if name in names} | OWN_SIZES.get(kind, {}) | own)
    torch.manual_seed(0)
    return randomise(type(empty_decoder(config))(config)).eval()


def patched(decoder, layers_class=Layers):
    ours = copy.deepcopy(decoder)
    layers = layers_class(ours.config)
    match_engine_numerics(ours)
    layers.patch(ours)
    accept_routes(ours)
    return ours.train(), layers


def hidden_states(decoder, **routes):
    ids = torch.arange(1, 23).view(2, 11)
    return decoder(input_ids=ids, use_cache=False, **routes).last_hidden_state


def outcome(decoder, **routes):
    decoder.zero_grad()
    hidden = hidden_states(decoder, **routes)
    hidden.backward(torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)))
    return gradients_of(decoder) | {"hidden": hidden.detach()}


def received_by_experts(decoder, run):
    """The chosen experts and their weights, for each layer."""
    calls = []
    blocks = moe_blocks(decoder)
    hooks = [block.experts.register_forward_pre_hook(lambda _, given: calls.append(given[1:])) for block in blocks]
    run()
    for hook in hooks:
        hook.remove()
    return calls


@pytest.mark.parametrize("kind", [pytest.param(k, marks=() if k in QUICK else pytest.mark.slow) for k in moe_types()])
def test_a_model_gets_every_feature_exactly_or_says_why_not(kind):
    theirs = tiny_decoder(kind)
    ours, layers = patched(theirs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    expected = outcome(theirs)
    assert_same_gradients(outcome(ours), expected, 1e-4)

    obstacle = layers.moe_obstacle(ours) or ""
    routers = routers_of(ours)
    assert bool(obstacle) == (kind in LEFT), obstacle
    assert bool(layers_of(ours, Experts)) != ("no expert parallelism" in obstacle)
    assert bool(routers) != ("routing replay" in obstacle)
    if not routers:
        assert layers.moe_layers == []
        return
    assert layers.moe_layers == [index for index, block in enumerate(decoder_blocks(theirs)) if moe_blocks(block)]

    _, routes = with_routes(routers, lambda: hidden_states(ours))
    assert routes.shape == (22, len(layers.moe_layers), layers.experts_per_token)
    routes = routes.unflatten(0, (2, 11))
    # The order of a token's experts is each engine's own.
    assert_same_gradients(outcome(ours, routes=routes.flip(-1)), expected, 1e-4)

    others = (routes + 1) % layers.num_experts
    calls = received_by_experts(ours, lambda: hidden_states(ours, routes=others))
    assert torch.equal(torch.stack([chosen.view(22, -1) for chosen, _ in calls], 1), others.flatten(0, 1).long())
    assert all((weights > 0).all() for _, weights in calls)

    with torch.autocast("cpu", torch.bfloat16):
        calls = received_by_experts(ours, lambda: hidden_states(ours))
    for _, weights in calls:
        assert weights.dtype == torch.float32


@pytest.mark.parametrize("kind", QUICK)
def test_a_router_is_not_rounded_under_autocast(kind):
    """Its input is given, so any difference is the router's own."""
    decoder, layers = patched(tiny_decoder(kind))
    block = moe_blocks(decoder)[0]
    first = getattr(block.module, "router", block.router)
    tokens = torch.randn(64, 32)
    exact = first(tokens)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(first(tokens), exact, rtol=0, atol=0)
    assert all(layers.keeps_float32(part) for part in first.modules())
    assert {weight for router in layers.routers(decoder) for weight in router.parameters()} >= set(first.parameters())


def test_a_router_whose_weights_fit_no_formula_is_left_alone_in_every_layer():
    theirs = tiny_decoder("qwen3_moe")
    gate = theirs.layers[-1].mlp.gate

    class SlightlyOtherRouter(type(gate)):
        def forward(self, hidden_states):
            logits, weights, chosen = super().forward(hidden_states)
            return logits, weights**1.001, chosen

    gate.__class__ = SlightlyOtherRouter
    ours, layers = patched(theirs)
    assert not routers_of(ours)
    assert "routes by a rule that Omni does not know" in layers.moe_obstacle(ours)


@pytest.mark.parametrize("freezes", [False, True])
def test_a_frozen_router_takes_no_adapter(checkpoint, freezes):
    policy = load_policy(checkpoint("gemma4-moe"), freeze_router=freezes)
    policy.freeze(torch.float32)
    adapted = policy.add_adapters(LoRASettings(rank=2)).layers
    assert any(".router." in name for name in adapted) != freezes
    assert any(".experts." in name for name in adapted)


@pytest.mark.parametrize("kind", ["qwen3-moe", "qwen3-next", "qwen3.5-moe", "qwen3-vl-moe", "qwen3-omni"])
def test_vllm_gets_qwens_experts_uncut_and_transposed_for_qwen3_vl(checkpoint, kind):
    policy = load_policy(checkpoint(kind))
    own = layers_of(policy.decoder, Experts)[0].down_proj
    sent = next(weight for name, weight in policy.engine_weights() if name.endswith(".experts.down_proj"))
    assert torch.equal(sent, own.mT if kind == "qwen3-vl-moe" else own)
