"""A tail may hold observations with media, and only its sampled tokens are targets."""

from dataclasses import replace

import pytest
import torch

from omni.modules.policy.batching import plain_batch, shared_batch
from omni.modules.types.rollouts import Encoded, Observation, Rollout
from omni.modules.types.samples import Sample
from tests.helpers import assert_same_gradients, encode, gradients_of, load_policy, question, random_ids


def episodes(policy):
    """Three rollouts of one prompt: with two observations, with none, and with one that ends it."""
    prefix = encode(policy, question(1))
    seen = [encode(policy, question(1, seed)) for seed in (1, 2)]
    observations = [(Observation(3, seen[0]), Observation(5, seen[1])), (), (Observation(9, seen[1]),)]
    rollouts = [
        Rollout(random_ids(9, seed), torch.zeros(9), False, observations=own) for seed, own in enumerate(observations)
    ]
    return [Sample.of_rollout(prefix, rollout) for rollout in rollouts], rollouts


def turn_by_turn(policy, prefix, rollout):
    """Each reply as a response of its own, to all that came before it."""
    context, logprobs = prefix, []
    for encoded, is_sampled in rollout.segments:
        if is_sampled and len(encoded):
            positions = policy.family.positions(policy.model, context.ids, context.media)  # of the whole, by the model
            logprobs.append(
                policy(plain_batch([Sample.of_response(replace(context, positions=positions), encoded.ids)]))
            )
        context = context.followed_by(encoded)
    return torch.cat(logprobs)


@pytest.mark.parametrize("layout", [plain_batch, shared_batch])
@pytest.mark.parametrize("kind", ["omni", "qwen3-vl"])
def test_one_pass_over_a_whole_episode_equals_a_pass_for_each_turn(checkpoint, kind, layout):
    policy = load_policy(checkpoint(kind))
    samples, rollouts = episodes(policy)
    assert all(torch.equal(item.targets, rollout.ids) for item, rollout in zip(samples, rollouts, strict=True))
    expected = torch.cat([turn_by_turn(policy, samples[0].prefix, rollout) for rollout in rollouts])
    expected.sum().backward()
    expected_gradients = gradients_of(policy)

    policy.zero_grad()
    found = policy(layout(samples))
    found.sum().backward()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert_same_gradients(gradients_of(policy), expected_gradients)


@torch.no_grad()
def test_where_the_prefix_ends_does_not_change_the_log_probs(checkpoint):
    """Supervised rows have an empty one."""
    policy = load_policy(checkpoint("omni"))
    (item, *_), _ = episodes(policy)
    is_target = torch.cat([torch.zeros(len(item.prefix), dtype=torch.bool), item.is_target])
    whole = Sample(Encoded.of_tokens(item.prefix.ids[:0]), item.prefix.followed_by(item.tail), is_target)
    assert torch.equal(policy(plain_batch([whole])), policy(plain_batch([item])))
