"""Real ranks in bf16 under CUDA's autocast rules, with experts that get no token."""

import os
from functools import cache

import pytest
import safetensors.torch
import torch

from omni.modules import LoRASettings, OptimizerSettings, ShardingSettings, build_tiny_omni
from tests import processes
from tests.cuda_autocast import follow_cuda_rules
from tests.helpers import fit_given_rollouts
from tests.modules.sharding.test_ranks import CASES, EXPERTS, OPTIMIZER, STRATEGIES, TWO_UPDATES, in_tiers

# On the whole gradient. Rounding moves it by 1% or 2%, and a lost share or a wrong divisor by tens.
BOUND = 0.05
# Every case with expert parallelism. Under the other strategies, the two with several updates.
PAIRS = [(strategy, name) for strategy in STRATEGIES[2] for name in CASES if "experts" in strategy or "two" in name]
QUICK = (EXPERTS, TWO_UPDATES)
LAUNCHES = [(2, (QUICK,)), (2, tuple(pair for pair in PAIRS if pair != QUICK))]


def run_case(path, name, count=1, strategy=lambda: "auto", sharding=None):
    specs, settings = CASES[name]
    settings = {"optimizer": OptimizerSettings(**OPTIMIZER), "sharding": sharding or ShardingSettings(), **settings}
    trainer = {"devices": count, "strategy": strategy(), "precision": "bf16-mixed"}
    module = fit_given_rollouts(path, specs, trainer=trainer, **settings)
    sent = dict(module.policy.engine_weights())
    is_trained = settings.get("lora", LoRASettings()).rank == 0
    decays = [tensor for key, tensor in sent.items() if key.endswith(("A_log", "dt_bias", ".D"))]
    return {
        "gradient": torch.cat([gradient.flatten() for gradient in module.gradients[0].values()]),
        "keeps small updates": not is_trained or all(tensor.ne(tensor.bfloat16()).any() for tensor in decays),
    }


def run_pairs(path, pairs, folder):
    follow_cuda_rules()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.ones(1, 1, dtype=torch.bfloat16).sum(0).dtype == torch.float32
    if "WORLD_SIZE" not in os.environ:
        torch.save({name: run_case(path, name) for name in {name for _, name in pairs}}, folder / "0.pt")
        return
    found = {(strategy, name): run_case(path, name, 2, *STRATEGIES[2][strategy]) for strategy, name in pairs}
    torch.save(found, folder / f"{os.environ['LOCAL_RANK']}.pt")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The routers choose the same two experts for every token, both on the first rank."""
    model = build_tiny_omni(tmp_path_factory.mktemp("starving"))
    weights = safetensors.torch.load_file(model / "model.safetensors")
    for name in (name for name in weights if name.endswith("e_score_correction_bias")):
        weights[name] = torch.tensor([9.0, 9.0, 0, 0, 0, 0, 0, 0])
    safetensors.torch.save_file(weights, model / "model.safetensors", {"format": "pt"})

    @cache
    def launch(count, pairs):
        folder = tmp_path_factory.mktemp("ranks")
        status = processes.finish(processes.start(run_pairs, str(model), pairs, folder, ranks=count))
        return [torch.load(folder / f"{rank}.pt") for rank in range(count)] if status == 0 else None

    return launch


@pytest.mark.parametrize(("count", "pairs", "strategy", "name"), in_tiers(LAUNCHES))
def test_ranks_equal_one_process(results, count, pairs, strategy, name):
    assert results(1, pairs) and results(count, pairs), "the ranks failed"
    expected = results(1, pairs)[0][name]["gradient"]
    for rank in results(count, pairs):
        error = (rank[strategy, name]["gradient"] - expected).norm() / expected.norm()
        assert error < BOUND
        assert rank[strategy, name]["keeps small updates"]
