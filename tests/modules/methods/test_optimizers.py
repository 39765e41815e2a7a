"""Any optimizer trains and resumes exactly, or is refused before the model loads."""

from pathlib import Path

import pytest
import torch

from omni.modules import FSDP2Strategy, LoRASettings, OmniError, OptimizerSettings, ZeROStrategy
from omni.modules.methods.base import PolicyModule
from tests import processes
from tests.app.run import accidents
from tests.helpers import fit_given_rollouts, load_policy, question, whole

GROUP = (question(0), [(4, 0.0), (9, 1.0), (12, 0.0)])


class Lion(torch.optim.Optimizer):
    """As other packages write theirs: a plain number in its state, and none of torch's fast paths."""

    def __init__(self, params, lr, beta=0.9):
        super().__init__(params, {"lr": lr, "beta": beta})

    @torch.no_grad()
    def step(self, closure=None):
        closure()
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                state["step"] = state.get("step", 0) + 1
                state.setdefault("mean", torch.zeros_like(weight)).lerp_(weight.grad, 1 - group["beta"])
                weight.sub_(state["mean"].tanh(), alpha=group["lr"] / state["step"])


class Pickling(Lion):
    def state_dict(self):
        return super().state_dict() | {"where": Path()}


def slow_norms(weights, lr):
    matrices = [weight for weight in weights if weight.ndim > 1]
    others = [weight for weight in weights if weight.ndim == 1]
    return torch.optim.SGD([{"params": matrices}, {"params": others, "lr": lr / 10}], lr=lr)


def settings(name, **more):
    class_path = name if "." in name else f"{__name__}.{name}"
    return OptimizerSettings(class_path=class_path, **{"learning_rate": 0.1, "max_grad_norm": None} | more)


def weights(module):
    return {name: whole(weight) for name, weight in module.named_parameters() if weight.requires_grad}


def test_each_group_follows_the_schedule_at_its_own_rate(checkpoint):
    optimizer = settings("slow_norms", warmup_steps=5, warmup_start_factor=0.5)
    module = fit_given_rollouts(checkpoint("llama"), [GROUP], optimizer=optimizer)
    before = dict(load_policy(checkpoint("llama")).named_parameters("policy"))
    for name, weight in weights(module).items():
        rate = 0.05 if weight.ndim > 1 else 0.005
        torch.testing.assert_close(weight, before[name] - rate * module.gradients[0][name], atol=1e-7, rtol=0)


def test_a_class_keeps_its_own_defaults_but_for_the_weight_decay(checkpoint):
    optimizer = settings("torch.optim.Muon", init_args={"momentum": 0.5})
    module = fit_given_rollouts(checkpoint("llama"), [GROUP], optimizer=optimizer, lora=LoRASettings(rank=2))
    (group,) = module.trainer.optimizers[0].param_groups
    assert (group["momentum"], group["eps"], group["weight_decay"]) == (0.5, 1e-7, 0)
    with pytest.raises(OmniError, match=r"only matrices needs model\.lora"):
        fit_given_rollouts(checkpoint("llama"), [GROUP], optimizer=optimizer)


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("nowhere.AdamW8bit", {}, "No module named 'nowhere'.*Install its package"),
        ("absent.py:Mine", {}, "cannot import absent.py:Mine"),
        ("math.pi", {}, "is no class"),
        ("torch.optim.SGD", {"init_args": {"momentun": 0.9}}, "momentun"),
        ("torch.optim.SGD", {"betas": (0.9, 0.95)}, "unexpected keyword argument 'betas'"),
        ("torch.optim.SGD", {"init_args": {"lr": 1}}, "Use model.optimizer.learning_rate"),
        ("torch.optim.SGD", {"weight_decay": 0.1, "init_args": {"weight_decay": 0.2}}, "both set"),
        ("torch.optim.LBFGS", {}, "needs only the gradient"),
        ("Pickling", {}, "keeps Python objects"),
    ],
)
def test_a_mistake_shows_before_the_model_loads(checkpoint, monkeypatch, name, more, message):
    monkeypatch.setattr(PolicyModule, "configure_model", lambda _: pytest.fail("the model was loaded"))
    with pytest.raises(OmniError, match=message):
        fit_given_rollouts(checkpoint("llama"), [GROUP], optimizer=settings(name, **more))


def test_a_run_resumes_exactly_and_only_with_its_own_optimizer(checkpoint, capsys):
    accidents.write_inputs(checkpoint("llama"))
    Path("mine.py").write_text("from torch.optim import RMSprop\n")
    Path("mine.yaml").write_text("model: {optimizer: {class_path: 'mine.py:RMSprop', init_args: {alpha: 9e-1}}}")
    assert accidents.fit("--config mine.yaml --trainer.max_steps 2", "whole") == 0
    assert accidents.fit("--config mine.yaml --trainer.max_steps 1") == 0
    for other in ("", "--config mine.yaml --model.optimizer.init_args.alpha 0.5"):
        assert accidents.fit(f"{other} --trainer.max_steps 2") == 1
        assert 'holds the state of RMSprop with {"alpha": 0.9}' in capsys.readouterr().err
    assert accidents.fit("--config mine.yaml --trainer.max_steps 2") == 0
    assert "square_avg" in accidents.state("run", 2)[1][0]
    accidents.assert_same_state(accidents.state("run", 2), accidents.state("whole", 2))


def on_two_ranks(path, options):
    for strategy, name, message in (
        (FSDP2Strategy(), "torch.optim.Adafactor", "another shape"),
        (FSDP2Strategy(), "slow_norms", "several groups"),
        (ZeROStrategy(2), "torch.optim.SGD", "under DeepSpeed"),
    ):
        with pytest.raises(OmniError, match=message):
            fit_given_rollouts(path, [GROUP], {"devices": 2, "strategy": strategy}, optimizer=settings(name))
    for steps in (1, 2):
        sharded = "--trainer.devices 2 --trainer.strategy fsdp --model.sharding.offload_by_phase true"
        assert accidents.fit(f"{options} {sharded} --trainer.max_steps {steps}") == 0


@pytest.mark.slow
def test_shards_train_and_resume_like_one_process_or_refuse(checkpoint):
    accidents.write_inputs(checkpoint("llama"))
    options = f"--model.optimizer.class_path {__name__}.Lion --model.optimizer.learning_rate 0.1"
    assert processes.finish(processes.start(on_two_ranks, checkpoint("llama"), options, ranks=2)) == 0
    assert accidents.fit(f"{options} --trainer.max_steps 2", "alone") == 0
    assert accidents.state("run", 2)[1][0]["step"] >= 2
    torch.testing.assert_close(accidents.state("run", 2), accidents.state("alone", 2), atol=1e-6, rtol=1e-4)
