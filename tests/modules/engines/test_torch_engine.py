from dataclasses import replace

import numpy
import pytest
import torch

from omni.modules import OmniError, RolloutSettings
from omni.modules.engines.engine import Request, check_rollouts
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.policy.batching import plain_batch
from omni.modules.policy.shared_keys import SharedKeys
from omni.modules.types.rollouts import Rollout
from omni.modules.types.samples import Sample
from tests.helpers import encode, load_policy, question


@pytest.mark.parametrize(("budget", "share"), [(64, "auto"), (4096, "auto"), (4096, "never")])
@pytest.mark.parametrize("kind", ["omni", "idefics", "qwen3-vl", "llama", "mistral", "deepseek"])
@torch.no_grad()
def test_logprobs_equal_the_trainers_in_a_padded_batch(checkpoint, kind, budget, share):
    """Left padding must not enter Mamba's state, and the temperature must not skew the ratio."""
    policy = load_policy(
        checkpoint(kind), activation_checkpointing=True, micro_batch_tokens=budget, share_prompts=share
    )
    policy.stop_ids += list(range(0, 256, 16))  # so that rollouts leave the batch at different times
    has_images = policy.family.image_placeholder is not None
    requests = [
        Request(encode(policy, question(images * has_images, text="Why? " * (images + 1))), count, limit)
        for images, count, limit in ((3, 4, 20), (0, 3, 7), (1, 5, 20))
    ]
    results = TorchEngine(policy).generate(requests, temperature=0.6, seed=0)
    for request, rollouts in zip(requests, results, strict=True):
        check_rollouts(request, rollouts)
        for rollout in rollouts:
            scored = policy(plain_batch([Sample.of_rollout(request.prompt, rollout)]), 0.6)
            torch.testing.assert_close(rollout.logprobs, scored, atol=1e-4, rtol=0)
            stops = [token in policy.stop_ids for token in rollout.ids.tolist()]
            assert stops == [False] * (len(stops) - 1) + [not rollout.truncated]
    assert {rollout.truncated for rollouts in results for rollout in rollouts} == {False, True}
    assert policy.decoder.training


@torch.no_grad()
def test_samples_follow_the_distribution_and_never_hold_media_tokens(checkpoint):
    """The model would like nothing better than to sample them."""
    policy = load_policy(checkpoint("omni"), micro_batch_tokens=1 << 16)
    policy.head.weight[policy.banned_ids, 0] = 8.0
    encoded = encode(policy, question(text="?"))
    logits = policy.model(input_ids=encoded.ids[None]).logits[0, -1]
    assert logits.softmax(-1)[policy.banned_ids].sum() > 0.99
    logits[policy.banned_ids] = -torch.inf

    (rollouts,) = TorchEngine(policy).generate([Request(encoded, 4000, 1)], temperature=0.5, seed=0)
    shares = torch.cat([rollout.ids for rollout in rollouts]).bincount(minlength=len(logits)) / 4000
    assert shares[policy.banned_ids].sum() == 0
    assert (shares - (logits / 0.5).softmax(-1)).abs().max() < 0.03


@torch.no_grad()
def test_each_token_is_the_quantile_of_its_rollouts_own_random_number(checkpoint):
    policy = load_policy(checkpoint("llama"))
    policy.stop_ids += list(range(0, 256, 8))  # so that rollouts leave the batch at different times
    encoded = encode(policy, question())
    (rollouts,) = TorchEngine(policy).generate([Request(encoded, 6, 12, seed=700)], temperature=0.7, seed=0)
    assert len({len(rollout.ids) for rollout in rollouts}) > 2
    for index, rollout in enumerate(rollouts):
        logits = policy.model(input_ids=torch.cat([encoded.ids, rollout.ids[:-1]])[None]).logits[0, len(encoded) - 1 :]
        cumulative = (logits.double() / 0.7).softmax(-1).cumsum(-1)
        uniforms = torch.from_numpy(numpy.random.default_rng(700 + index).random((len(rollout.ids), 1)))
        assert rollout.ids.tolist() == (cumulative <= uniforms).sum(-1).tolist()


@pytest.mark.parametrize("kind", ["omni", "llama"])
def test_a_rollout_does_not_depend_on_its_batch(checkpoint, kind):
    def tokens(requests, seed=0, **settings):
        policy = load_policy(checkpoint(kind), **settings)
        policy.stop_ids += list(range(0, 256, 16))
        results = TorchEngine(policy).generate(requests, 1.0, seed)
        return [[rollout.ids.tolist() for rollout in rollouts] for rollouts in results]

    policy = load_policy(checkpoint(kind))
    requests = [
        Request(encode(policy, question(text="Why? " * words)), count, limit, seed=100 * words)
        for words, count, limit in ((3, 4, 12), (1, 3, 7), (2, 5, 12))
    ]
    expected = tokens(requests)
    assert tokens(requests, micro_batch_tokens=16) == expected  # which cuts groups apart
    assert tokens(requests[::-1], share_prompts="never") == expected[::-1]
    assert tokens([replace(requests[2], count=2)], seed=1) == [expected[2][:2]]
    unseeded = [replace(requests[0], seed=None)] * 2
    first, second = tokens(unseeded)
    assert first != second
    assert tokens(unseeded, micro_batch_tokens=16) == [first, second] != tokens(unseeded, seed=1)


def test_each_prompt_is_run_once(checkpoint):
    policy = load_policy(checkpoint("omni"))
    encoded, shapes = encode(policy, question(1)), []
    policy.decoder.norm_f.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[:2]))
    TorchEngine(policy).generate([Request(encoded, 8, 1)], 1.0, seed=0)
    assert shapes == [(1, len(encoded))]


@pytest.mark.parametrize("kind", ["omni", "llama"])
def test_a_prompts_keys_are_held_once_and_leave_with_its_last_rollout(checkpoint, monkeypatch, kind):
    policy, held, attend = load_policy(checkpoint(kind)), [], SharedKeys.attend
    policy.stop_ids = [-1]

    def recorded(cache, index, query, *arguments):
        held.append((cache._attention[index].prompts[0].shape[0], len(query)))
        return attend(cache, index, query, *arguments)

    monkeypatch.setattr(SharedKeys, "attend", recorded)
    requests = [Request(encode(policy, question(text=text)), 8, limit) for text, limit in (("Why?", 3), ("How so?", 6))]
    TorchEngine(policy).generate(requests, 1.0, seed=0)
    assert list(dict.fromkeys(held)) == [(2, 16), (1, 8)]


def test_attention_that_ignores_the_shared_keys_is_refused(checkpoint):
    policy = load_policy(checkpoint("llama"))
    policy.decoder.config._attn_implementation = "sdpa"
    with pytest.raises(OmniError, match="share_prompts to never"):
        TorchEngine(policy).generate([Request(encode(policy, question()), 2, 2)], 1.0, seed=0)


def test_top_p_is_refused():
    """It would skew the ratio of the trainer's probabilities to the engine's."""
    with pytest.raises(OmniError, match="top_p"):
        RolloutSettings(top_p=0.9)


@pytest.mark.parametrize(
    ("tokens", "logprobs", "count", "complaint"),
    [
        (3, [0.0, 0.0], 1, "3 tokens but 2 log-probs"),
        (0, [], 1, "0 tokens"),
        (5, [0.0] * 5, 1, "1 to 4"),
        (1, [0.0], 2, "Asked for 2"),
        (1, [torch.nan], 1, "not finite"),
    ],
)
def test_malformed_rollouts_are_errors(tokens, logprobs, count, complaint):
    rollout = Rollout(torch.zeros(tokens, dtype=torch.long), torch.tensor(logprobs), truncated=False)
    with pytest.raises(OmniError, match=complaint):
        check_rollouts(Request(None, count, 4), [rollout])
