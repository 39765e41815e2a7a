"""`model.policy.compile`, with the real compiler."""

import pytest
import torch
from torch._dynamo.utils import counters

from omni.modules import LossSettings, PolicySettings
from omni.modules.policy import compilation
from tests import processes
from tests.helpers import assert_same_gradients, fit_given_rollouts, question, read_jsonl

SPECS = [(question(1), [(9, 1.0), (20, 0.0), (5, 0.5)])]


def fit(path, specs=SPECS, **settings):
    policy = PolicySettings(activation_checkpointing=True, **settings)
    return fit_given_rollouts(path, specs, policy=policy, loss=LossSettings(kl_coefficient=0.1))


def compare(path):
    torch._dynamo.config.disable = True  # as beside vLLM on a CPU
    compiled = fit(path, compile=True)
    assert compiled.policy.kernels.compile
    assert_same_gradients(compiled.gradients[0], fit(path).gradients[0])
    graphs = counters["stats"]["unique_graphs"]
    assert graphs > 0
    fit(path, [(question(2), [(31, 1.0), (17, 0.0)]), (question(0), [(3, 1.0), (44, 0.0)])], compile=True)
    assert counters["stats"]["unique_graphs"] == graphs


@pytest.mark.slow
def test_the_gradient_stays_and_other_lengths_need_no_new_graph(checkpoint):
    assert processes.finish(processes.start(compare, checkpoint("omni"))) == 0


@pytest.mark.slow
def test_it_trains_sharded_experts(capfd):
    options = "fit --config tiny.yaml --model.policy.compile true --trainer.devices 2 --trainer.strategy fsdp"
    options += " --model.sharding.expert_parallel_size 2 --trainer.max_steps 2 --data.val_fraction 0"
    assert processes.omni(f"{options} --trainer.default_root_dir run", ranks=2) == 0
    assert "switched off" not in "".join(capfd.readouterr())
    for record in read_jsonl("run/metrics.jsonl"):
        assert record["train/grad_norm"] > 0
        assert record["train/token_mult_prob_error"] < 1.001


def test_without_a_working_compiler_the_run_goes_on_plainly(checkpoint, monkeypatch, caplog):
    def fail(forward):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(compilation, "_compiled", fail)
    found = fit_given_rollouts(checkpoint("omni"), SPECS, policy=PolicySettings(compile=True))
    assert caplog.text.count("switched off") == 1
    assert "model.policy.compile is switched off" in caplog.text
    torch.testing.assert_close(found.gradients, fit_given_rollouts(checkpoint("omni"), SPECS).gradients)
