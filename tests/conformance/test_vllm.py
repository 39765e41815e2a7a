"""Real vLLM against the trainer, after a refit."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import torch

from omni.modules import VLLMSettings
from omni.modules.distributed.ranks import Ranks
from omni.modules.engines.engine import Request
from omni.modules.engines.vllm_engine import VLLMEngine
from omni.modules.policy.batching import plain_batch
from omni.modules.types.samples import Sample
from tests.conformance import cells
from tests.conformance.prompts import turn
from tests.helpers import encode, load_policy, perturb
from tests.tiny import MODELS

pytestmark = pytest.mark.vllm

SMALL = VLLMSettings(engine_kwargs={"kv_cache_memory_bytes": 128 << 20, "max_num_seqs": 16})
# On the median and on the largest difference. In bf16 single tokens may be far off.
BOUNDS = {torch.float32: (1e-4, 1e-3), torch.bfloat16: (0.03, torch.inf)}


def with_every_expert(source):
    """A copy whose tokens go to all experts. In bf16, rounding would decide some choices, and differently by CPU."""
    folder = shutil.copytree(source, Path("model"))
    fields = json.loads((folder / "config.json").read_text())
    text = fields.get("text_config", fields)
    if "num_experts" in text:
        text["num_experts_per_tok"] = text["num_experts"]
    (folder / "config.json").write_text(json.dumps(fields))
    return str(folder.absolute())


def sampled(engine, encoded):
    (rollouts,) = engine.generate([Request(encoded, 6, 12)], 1.0, seed=0)
    return rollouts


@torch.no_grad()
def agrees(policy, encoded, rollouts):
    scored = policy(plain_batch([Sample.of_rollout(encoded, rollout) for rollout in rollouts]))
    differences = (scored - torch.cat([rollout.logprobs for rollout in rollouts])).abs()
    median, largest = BOUNDS[policy.compute_dtype]
    return bool(differences.median() < median and differences.max() < largest)


@pytest.mark.parametrize("kind", cells.models_for("vLLM"))
def test_vllm_agrees_after_a_refit_and_only_then(checkpoint, kind):
    """A prompt's twin follows it, so that a cache which knew media by their ids alone would show."""
    model = MODELS[kind]
    path = checkpoint(kind) if model.engine_dtype == torch.float32 else with_every_expert(checkpoint(kind))
    policy = load_policy(path, model.engine_dtype, **model.settings)
    prompts = {
        medium: [encode(policy, turn(medium, twin)) for twin in (False, True)]
        for medium in cells.media_of(kind, "vLLM")
    }
    with closing(VLLMEngine(policy, SMALL, 1024, Ranks())) as engine:
        engine.refit()
        perturb(policy.decoder, 0.2)
        for medium, (prompt, _) in prompts.items():
            assert not agrees(policy, prompt, sampled(engine, prompt)), medium
        engine.refit()
        for medium, (prompt, twin) in prompts.items():
            rollouts = sampled(engine, prompt)
            assert agrees(policy, prompt, rollouts), medium
            assert agrees(policy, twin, sampled(engine, twin)), medium
            assert not agrees(policy, twin, rollouts), medium
