"""Windows, caps, sinks and image spans: in blocks against one whole table, and in real models against transformers."""

import pytest
import torch
import transformers

from omni.modules.engines.engine import Request
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.families.layers.attention import Spans
from omni.modules.policy import attention
from omni.modules.policy.attention import Rule, attend
from omni.modules.policy.batching import packed_batch, plain_batch
from omni.modules.types.samples import Sample
from tests import models
from tests.helpers import assert_same_gradients, encode, gradients_of, load_policy, question, sample


def whole_table(query, key, value, rule, is_image):
    """Attention as it is defined, in float64 or float32. `is_image` is [B, K]."""
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    scores = query @ key.mT * rule.scale
    scores = scores if rule.cap is None else rule.cap * (scores / rule.cap).tanh()
    places = torch.arange(key.shape[2], device=key.device)
    run = (~is_image).cumsum(1)
    same_image = (run[:, :, None] == run[:, None]) & is_image[:, :, None] & is_image[:, None]
    is_visible = ((places[:, None] >= places) | same_image) & (places[:, None] - places < (rule.window or len(places)))
    shares = (scores.exp() * is_visible[:, None, -query.shape[2] :]).to(value.dtype)
    lost = 0 if rule.sinks is None else rule.sinks.exp()[:, None, None]
    return shares / (shares.sum(-1, keepdim=True) + lost) @ value


def test_the_causal_mask_of_a_long_row_takes_no_memory():
    mask = attention._causal_mask(4096, 65536)
    assert (mask.seq_len_q, mask.seq_len_kv, mask.untyped_storage().nbytes()) == (4096, 65536, 0)


@pytest.mark.parametrize("queries", [23, 9], ids=["whole", "after a prompt"])
@pytest.mark.parametrize("has_images", [False, True], ids=["text", "images"])
@pytest.mark.parametrize("has_sinks", [False, True], ids=["no sinks", "sinks"])
@pytest.mark.parametrize("cap", [None, 1.5])
@pytest.mark.parametrize("window", [None, 1, 5, 23])
def test_blocks_give_what_one_table_gives(monkeypatch, window, cap, has_sinks, has_images, queries):
    monkeypatch.setattr(attention, "_BLOCK", 4)
    torch.manual_seed(0)
    query = torch.randn(2, 4, queries, 8, requires_grad=True)
    key, value = (torch.randn(2, 2, 23, 8, requires_grad=True) for _ in range(2))
    sinks = torch.randn(4, requires_grad=True) if has_sinks else None
    is_image = torch.zeros(2, 23, dtype=torch.bool)
    is_image[0, 2:11] = is_image[0, 15:18] = is_image[1, 14:22] = has_images
    spans = Spans.of_runs(is_image, True, torch.device("cpu"))
    rule = Rule(0.6, window, cap, sinks, spans.longest if has_images else 0)
    found = attend(query, key, value, rule, ahead=spans.ahead[:, -queries:] if has_images else None)
    expected = whole_table(query, key, value, rule, is_image)
    torch.testing.assert_close(found, expected)
    inputs = (query, key, value, sinks) if has_sinks else (query, key, value)
    direction = torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, direction) for output in (found, expected)))


@pytest.mark.parametrize("changes", [{"window": 64}, {"cap": 50.0}, {"sinks": torch.zeros(4)}], ids=str)
def test_no_table_of_scores_is_kept_for_the_backward_pass(changes):
    query, key, value = (torch.randn(1, 4, 2048, 8, requires_grad=True) for _ in range(3))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
        attend(query, key, value, Rule(1.0, **changes))
    assert 0 < sum(kept) < 2048 * 2048  # one head's table


def with_sinks(folder):
    models.causal("GptOss", folder, head_dim=32, sliding_window=8, num_local_experts=2, num_experts_per_tok=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for layer in model.model.layers:
        layer.self_attn.sinks.data = torch.tensor([3.0, 1.0])
    model.save_pretrained(folder)
    return str(folder)


def gradients(policy, batches):
    policy.zero_grad()
    for batch in batches:
        policy(batch).sum().backward()
    return gradients_of(policy)


@pytest.mark.parametrize("kind", ["gemma2", "sinks"])
def test_gradients_are_those_of_transformers_eager_attention(checkpoint, tmp_path, kind):
    folder = with_sinks(tmp_path) if kind == "sinks" else checkpoint(kind)
    policy = load_policy(folder, activation_checkpointing=True)
    prompt = encode(policy, question())
    group = [sample(prompt, length) for length in (3, 14)]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    for item in group:
        logits = model(torch.cat([prompt.ids, item.targets])[None]).logits[0, len(prompt) - 1 : -1]
        logits.log_softmax(-1).gather(1, item.targets[:, None]).sum().backward()
    expected = {f"model.{name}": weight.grad for name, weight in model.named_parameters()}
    assert_same_gradients(gradients(policy, [packed_batch([group], [])]), expected)


@pytest.mark.parametrize("kind", ["gemma3", "gemma4", "gemma4-moe"])
def test_an_image_in_a_tail_is_exact_under_checkpointing(checkpoint, kind):
    """As in an episode whose tool returns one. Gemma 4's shared keys and values cross the checkpointed blocks."""
    plain = load_policy(checkpoint(kind))
    prompt = encode(plain, question(1))
    tail = encode(plain, question(1, seed=1))
    group = [sample(prompt, 4), Sample(prompt, tail, torch.arange(len(tail)) >= len(tail) - 20)]
    expected = gradients(plain, [plain_batch([item]) for item in group])
    fast = load_policy(checkpoint(kind), activation_checkpointing=True)
    assert_same_gradients(gradients(fast, [packed_batch([group], [])]), expected)


@pytest.mark.parametrize("sharing", ["auto", "never"])
@pytest.mark.parametrize("kind", ["gemma2", "gemma3", "gemma4", "gemma4-moe", "sinks"])
@torch.no_grad()
def test_the_torch_engine_samples_what_the_trainer_scores(checkpoint, tmp_path, kind, sharing):
    """Prompts of several lengths are padded, and responses outgrow the window."""
    policy = load_policy(with_sinks(tmp_path) if kind == "sinks" else checkpoint(kind), share_prompts=sharing)
    images = int(bool(policy.family.image_placeholder))
    prompts = [encode(policy, question(images)), encode(policy, question(text="Hm"))]
    prompts.append(policy.text_sample([5, 6, 7]).prefix)  # shorter than the window
    requests = [Request(prompt, count, 12) for prompt, count in zip(prompts, (2, 1, 3), strict=True)]
    for prompt, rollouts in zip(prompts, TorchEngine(policy).generate(requests, 1.0, seed=0), strict=True):
        scored = policy(plain_batch([Sample.of_rollout(prompt, rollout) for rollout in rollouts]))
        torch.testing.assert_close(torch.cat([rollout.logprobs for rollout in rollouts]), scored)
