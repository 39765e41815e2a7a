"""Routing replay, the frozen router and expert load, on the tiny Omni."""

from dataclasses import replace
from types import SimpleNamespace

import numpy
import pytest
import torch

from omni.modules import GRPO, LossSettings, OmniError, OptimizerSettings, PolicySettings, RolloutSettings, VLLMSettings
from omni.modules.engines.choice import check_vllm_routes
from omni.modules.engines.engine import Request, check_rollouts
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.engines.vllm_engine import to_rollouts
from omni.modules.policy.batching import plain_batch, shared_batch, split_routes
from omni.modules.policy.routing import expert_counts, load_metrics, routers_of, with_routes
from omni.modules.types.rollouts import Routes
from omni.modules.types.samples import Sample
from tests.helpers import (
    assert_same_gradients,
    encode,
    fit_given_rollouts,
    gradients_of,
    load_policy,
    question,
    sample,
)
from tests.modules.methods.test_training import fit

GROUP = (question(1), [(1, 1.0), (3, 0.0), (20, 0.2), (9, 1.0)])
TEXT = (question(0), [(4, 0.0), (9, 1.0), (2, 0.0)])


def own_routes(policy, item):
    batch = plain_batch([replace(item, routes=None)])
    with torch.no_grad():
        return split_routes(batch, with_routes(routers_of(policy), lambda: policy(batch))[1])[batch.samples[0]]


def flat(routes):
    return torch.cat([routes.prompt, routes.response]).sort(-1).values


def test_given_routes_hold_in_the_forward_pass_and_its_recompute(checkpoint):
    """The routes differ from the router's own at every position, the image's included."""
    gradients = []
    for make, recomputes in ((plain_batch, False), (plain_batch, True), (shared_batch, True)):
        policy = load_policy(checkpoint("omni"), activation_checkpointing=recomputes)
        encoded = encode(policy, question(1))
        samples = [sample(encoded, length) for length in (1, 4, 9)]
        live = [own_routes(policy, item) for item in samples]
        samples = [
            replace(item, routes=Routes((live[0].prompt + 1) % 8, (routes.response + 1) % 8))
            for item, routes in zip(samples, live, strict=True)
        ]
        batch, used = make(samples), []
        last = policy.decoder.layers[-1].mixer.experts
        last.register_forward_pre_hook(lambda _, args, used=used: used.append(args[1]))

        loss = policy(batch).sum()
        own_routes(policy, samples[1])  # a pass in between leaves no trace
        loss.backward()

        given = batch.tokens.routes[:, :, -1].flatten(0, 1)
        assert [torch.equal(chosen, given) for chosen in used] == [True, False] + [True] * recomputes
        found = split_routes(batch, batch.tokens.routes.flatten(0, 1))
        assert all(torch.equal(flat(found[item]), flat(item.routes)) for item in samples)
        assert encoded.is_media.any()
        assert all(router.weight.grad.norm() > 0 for router in routers_of(policy))
        gradients.append(gradients_of(policy))
    assert_same_gradients(gradients[1], gradients[0])
    assert_same_gradients(gradients[2], gradients[0])


def test_replaying_the_routers_own_choice_changes_nothing(checkpoint):
    gradients = []
    for replays in (False, True):
        policy = load_policy(checkpoint("omni"))
        item = sample(encode(policy, question(1)), 9)
        if replays:
            item = replace(item, routes=own_routes(policy, item))
        policy(plain_batch([item])).sum().backward()
        gradients.append(gradients_of(policy))
    assert_same_gradients(*gradients)


@pytest.mark.parametrize("budget", [32, 4096])
def test_the_torch_engine_returns_the_routes_that_it_used(checkpoint, budget):
    policy = load_policy(checkpoint("omni"), micro_batch_tokens=budget)
    policy.stop_ids += list(range(0, 256, 8))  # so that rollouts leave the batch at different times
    requests = [Request(encode(policy, question(images)), 4, limit, True) for images, limit in ((1, 8), (0, 1))]
    for request, rollouts in zip(requests, TorchEngine(policy).generate(requests, 1.0, seed=0), strict=True):
        check_rollouts(request, rollouts)
        for rollout in rollouts:
            assert rollout.routes.prompt is rollouts[0].routes.prompt
            expected = own_routes(policy, Sample.of_rollout(request.prompt, rollout))
            assert torch.equal(flat(rollout.routes), flat(expected))
    with pytest.raises(OmniError, match="some are missing"):
        check_rollouts(request, [replace(rollout, routes=None) for rollout in rollouts])


def test_a_run_replays_the_engines_routes_but_its_reference_does_not(checkpoint, monkeypatch):
    passes = []

    def watched(module):
        for policy in (module.policy, module.reference):
            policy.register_forward_pre_hook(lambda own, args: passes.append((own is module.policy, args[0])))

    monkeypatch.setattr(GRPO, "on_train_start", watched)  # after the start-up comparisons
    _, recorder = fit(
        checkpoint("omni"),
        1,
        data={"prompts_per_step": 2},
        rollout={"routing_replay": "engine"},
        loss=LossSettings(kl_coefficient=0.1),
        policy=PolicySettings(share_prompts="never"),
        optimizer=OptimizerSettings(rollouts_per_update=8),
    )
    assert {(own, batch.tokens.routes is not None) for own, batch in passes} == {(True, True), (False, False)}
    assert recorder.metrics[0]["train/token_mult_prob_error"] < 1.0001


def test_later_updates_replay_the_old_policys_routes(checkpoint):
    module = fit_given_rollouts(
        checkpoint("omni"),
        [TEXT, GROUP],
        rollout=RolloutSettings(routing_replay="old_policy"),
        policy=PolicySettings(share_prompts="never", micro_batch_tokens=1, activation_checkpointing=True),
        optimizer=OptimizerSettings(learning_rate=0.03, rollouts_per_update=3),
    )
    trained = [batch.samples[0] for _, with_gradient, batch in module.passes if with_gradient]
    assert [item.routes is not None for item in trained] == [False] * 3 + [True] * 4
    initial = load_policy(checkpoint("omni"))
    for item in trained[3:]:
        assert item.routes.prompt is trained[3].routes.prompt
        assert torch.equal(flat(item.routes), flat(own_routes(initial, item)))
        assert not torch.equal(flat(item.routes), flat(own_routes(module.policy, item)))


def test_vllms_routes_keep_only_layers_with_experts(checkpoint):
    policy = load_policy(checkpoint("omni"))  # layers MEM*E
    request = Request(encode(policy, question()), 2, 4, routes=True)
    length = len(request.prompt)

    def completion(tokens):
        routes = numpy.random.default_rng(tokens).integers(8, size=(length + tokens - 1, 5, 2), dtype=numpy.uint8)
        logprobs = [{7: SimpleNamespace(logprob=-1.0)}] * tokens
        return SimpleNamespace(token_ids=[7] * tokens, logprobs=logprobs, finish_reason="stop", routed_experts=routes)

    completions = [completion(1), completion(4)]
    first, second = rollouts = to_rollouts(request, completions, policy.family)
    check_rollouts(request, rollouts)
    assert first.routes.prompt is second.routes.prompt
    assert first.routes.prompt.tolist() == completions[0].routed_experts[:, [1, 4]].tolist()
    assert second.routes.response.tolist() == completions[1].routed_experts[length:, [1, 4]].tolist()
    completions[1].routed_experts = None
    with pytest.raises(OmniError, match="routes of shape None"):
        to_rollouts(request, completions, policy.family)


def test_routes_that_cannot_be_had_are_refused_before_the_model_loads(checkpoint, monkeypatch):
    """Without them, the trainer may choose other experts than the engine did."""
    monkeypatch.setattr(GRPO, "configure_model", lambda _: pytest.fail("the model was loaded"))
    monkeypatch.setattr(
        "omni.modules.engines.choice.is_vllm_installed", lambda _: True
    )  # whether or not it is installed
    for kind, engine, source, complaint in (
        ("llama", "torch", "engine", "needs a model with experts"),
        ("omni", "vllm", "engine", "does not return its routes on a CPU"),
        ("omni", "torch", "old_policy", "rollouts_per_update"),
    ):
        with pytest.raises(OmniError, match=complaint):
            fit_given_rollouts(checkpoint(kind), [TEXT], engine=engine, rollout=RolloutSettings(routing_replay=source))
    with pytest.raises(OmniError, match="tensor_parallel_size to 1"):
        check_vllm_routes(torch.device("cuda"), VLLMSettings(tensor_parallel_size=2))


def test_a_frozen_router_stays_while_its_experts_learn(checkpoint):
    module = fit_given_rollouts(checkpoint("omni"), [GROUP], policy=PolicySettings(freeze_router=True))
    initial = load_policy(checkpoint("omni")).decoder.state_dict()
    unchanged = {name for name, value in module.policy.decoder.named_parameters() if torch.equal(value, initial[name])}
    assert unchanged == {"layers.1.mixer.gate.weight", "layers.4.mixer.gate.weight"}
    with pytest.raises(OmniError, match="no MoE router"):
        load_policy(checkpoint("llama"), freeze_router=True)


def test_expert_load_counts_each_trained_token_once(checkpoint):
    assert load_metrics(torch.tensor([[3, 1, 0, 0], [1, 1, 1, 1]])) == {
        "expert_load_max": 2,
        "idle_expert_fraction": 0.25,
    }
    policy, reported = load_policy(checkpoint("omni")), []
    for settings in (
        PolicySettings(share_prompts="never"),  # padded rows
        PolicySettings(share_prompts="always", activation_checkpointing=True, micro_batch_tokens=1),
    ):
        module = fit_given_rollouts(checkpoint("omni"), [GROUP, TEXT], policy=settings)
        reported.append({name: value for name, value in module.latest_metrics.items() if name.startswith("train/")})
    assert reported[0] == pytest.approx(reported[1], rel=1e-4, abs=1e-6)
    samples = [Sample.of_rollout(group.encoded, r) for group in module.groups for r in group.rollouts]
    counts = expert_counts(torch.cat([flat(own_routes(policy, item))[-item.target_count :] for item in samples]), 8)
    assert counts.sum(1).tolist() == [2 * 48] * 2
    assert {name: reported[0][f"train/{name}"] for name in load_metrics(counts)} == load_metrics(counts)
