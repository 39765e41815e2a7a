"""Real vLLM on models with experts: the routes that it records, and a refit that it only claims to have made."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from omni.modules import OmniError, VLLMSettings
from omni.modules.distributed.ranks import Ranks
from omni.modules.engines import vllm_reload
from omni.modules.engines.engine import Request
from omni.modules.engines.vllm_engine import VLLMEngine, to_rollouts
from omni.modules.policy.batching import plain_batch
from omni.modules.policy.routing import routers_of, with_routes
from omni.modules.types.samples import Sample
from tests.helpers import encode, load_policy, question

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

SMALL = VLLMSettings(engine_kwargs={"kv_cache_memory_bytes": 128 << 20, "max_num_seqs": 16}, prefix_caching=False)


def sampled_with_routes(engine, prompt):
    """A rollout with the routes of vLLM's own recorder, which on a CPU no request can ask for."""
    from vllm.model_executor.layers.fused_moe import routed_experts_capturer as recording

    (model,) = engine.llm.apply_model(lambda model: model)
    recorder = recording.RoutedExpertsCapturer(1024, engine.llm.llm_engine.vllm_config)
    recording.bind_routed_experts_capturer(model, recorder)
    rows = []
    hook = model.register_forward_hook(lambda _, __, hidden: rows.append(recorder.snapshot_routing_data(len(hidden))))
    ((rollout,),) = engine.generate([Request(prompt, 1, 12)], 1.0, seed=0)
    hook.remove()
    ids = rollout.ids.tolist()
    completion = SimpleNamespace(
        token_ids=ids,
        logprobs=[{token: SimpleNamespace(logprob=p)} for token, p in zip(ids, rollout.logprobs.tolist(), strict=True)],
        finish_reason="length",
        routed_experts=torch.cat(rows).numpy(),
    )
    return to_rollouts(Request(prompt, 1, 12, routes=True), [completion], engine.policy.family)[0]


@torch.no_grad()
def assert_routes_replay(policy, engine):
    prompt = encode(policy, question())
    rollout = sampled_with_routes(engine, prompt)
    item = replace(Sample.of_rollout(prompt, rollout), routes=rollout.routes)
    given = torch.cat([rollout.routes.prompt, rollout.routes.response])
    _, own = with_routes(routers_of(policy), lambda: policy(plain_batch([replace(item, routes=None)])))
    assert torch.equal(given.sort().values, own[: len(given)].sort().values)
    assert (policy(plain_batch([item])) - rollout.logprobs).abs().max() < 1e-3

    others = replace(rollout.routes, response=(rollout.routes.response + 1) % policy.family.layers.num_experts)
    assert (policy(plain_batch([replace(item, routes=others)])) - rollout.logprobs).abs().max() > 0.1


def test_vllms_routes_are_the_trainers_own_behind_a_dense_layer(checkpoint):
    policy = load_policy(checkpoint("deepseek-moe"))
    with closing(VLLMEngine(policy, SMALL, 1024, Ranks())) as engine:
        engine.refit()
        assert_routes_replay(policy, engine)


def test_a_refit_fails_if_vllm_drops_weights_that_it_reports_as_loaded(checkpoint, monkeypatch):
    policy = load_policy(checkpoint("gpt-oss"))
    with closing(VLLMEngine(policy, SMALL, 1024, Ranks())) as engine:
        engine.refit()
        assert_routes_replay(policy, engine)
        monkeypatch.setattr(vllm_reload, "_expert_by_expert", lambda weights: weights)
        with pytest.raises(OmniError, match=r"8 tensors of the engine received nothing.*w13_bias"):
            engine.refit()
