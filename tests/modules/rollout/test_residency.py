"""Offloading by phase: what is parked when, and that it changes no result."""

import pytest
import torch

from omni.modules import GRPO, LoRASettings, LossSettings, PolicySettings, ShardingSettings
from omni.modules.distributed import parking
from omni.modules.distributed.parking import Parking
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.policy.policy import Policy
from tests import processes
from tests.modules.methods.test_training import fit

BY_PHASE = ShardingSettings(offload_by_phase=True)
KL = LossSettings(kl_coefficient=0.1)


def test_a_parked_tensor_keeps_its_values_its_identity_and_its_buffer():
    weights = [
        torch.nn.Parameter(torch.randn(size, 3).to(dtype))
        for size, dtype in ((700, torch.float32), (5, torch.bfloat16), (0, torch.float32))
    ]
    expected = [weight.detach().clone() for weight in weights]
    place = Parking(torch.device("cpu"), [])
    buffers = set()
    for _ in range(2):
        place.park(weights)
        buffers.add(tuple(weight.data_ptr() for weight in weights))
        torch.testing.assert_close(weights, expected, atol=0, rtol=0)
        place.bring(weights)
        assert weights[0].data_ptr() != next(iter(buffers))[0]
        for tensor in (*weights, *expected):
            tensor.data += 1
    assert len(buffers) == 1


@pytest.mark.parametrize("lora", [LoRASettings(), pytest.param(LoRASettings(rank=2), marks=pytest.mark.slow)])
def test_on_one_device_the_weights_are_those_of_a_run_without(checkpoint, lora):
    settings = {"loss": KL, "lora": lora, "data": {"prompts_per_step": 3}, "trainer": {"val_check_interval": 2}}
    plain, recorder = fit(checkpoint("omni"), 3, **settings)
    parked, _ = fit(checkpoint("omni"), 3, sharding=BY_PHASE, **settings)
    assert sum(metrics["train/grad_norm"] > 0 for metrics in recorder.metrics) >= 2
    torch.testing.assert_close(parked.state_dict(), plain.state_dict(), atol=0, rtol=0)
    states = [module.trainer.optimizers[0].state_dict()["state"] for module in (parked, plain)]
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_each_phase_finds_what_it_needs_and_nothing_else(checkpoint, monkeypatch):
    """The engine claims to have weights of its own, as vLLM has."""
    seen = {}
    modules = []

    def note(phase):
        (module,) = modules
        block = next(module.policy.decoder.layers[0].parameters())
        parts = {
            "blocks": block,
            "Adam": module.trainer.optimizers[0].state.get(block, {}).get("exp_avg"),
            "towers": next(module.policy.model.vision_model.parameters()),
            "reference": next(module.reference.decoder.layers[0].parameters()),
        }
        if module.global_step:
            present = {name for name, tensor in parts.items() if not module.residency.parking.is_parked(tensor)}
            assert seen.setdefault(phase, present) == present

    def observe(owner, name, phase):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **named: note(phase(args[0])) or method(*args, **named))

    monkeypatch.setattr(GRPO, "on_train_start", lambda module: modules.append(module))
    monkeypatch.setattr(TorchEngine, "runs_the_policy", False)
    observe(TorchEngine, "refit", lambda _: "refit")
    observe(TorchEngine, "generate", lambda _: "generating")
    observe(Policy, "forward", lambda policy: "updates" if policy is modules[0].policy else "reference")
    observe(GRPO, "on_before_optimizer_step", lambda _: "updates")
    monkeypatch.setattr("omni.modules.methods.base.drop_faulty_kernels", lambda *_: None)
    fit(checkpoint("omni"), 3, loss=KL, sharding=BY_PHASE, data={"prompts_per_step": 3, "val_fraction": 0})
    assert seen == {
        "refit": {"blocks", "towers"},
        "generating": {"towers"},
        "reference": {"blocks", "Adam", "reference"},
        "updates": {"blocks", "Adam"},
    }


def test_no_tower_is_parked_if_a_part_of_one_is_trained(checkpoint, monkeypatch):
    """Every pass then runs the towers, and the vision tower has weights that are never trained."""
    parked = []
    park = Parking.park
    monkeypatch.setattr(Parking, "park", lambda place, tensors: parked.extend(tensors) or park(place, tensors))
    data = {"prompts_per_step": 2, "val_fraction": 0}
    module, _ = fit(checkpoint("omni"), 2, policy=PolicySettings(train_vision=True), sharding=BY_PHASE, data=data)
    assert parked
    assert not set(parked) & set(map(module.policy.model.get_parameter, module.policy.frozen_tower_names))


def fit_under_ddp(path):
    """A change of dtype stands for that of the device: either gives a weight a new node in autograd."""
    set_values = parking._set_values

    def moved(tensor, values):
        tensor.data = tensor.data.double()
        set_values(tensor, values)

    parking._set_values = moved
    TorchEngine.runs_the_policy = False
    trainer = {"devices": 2, "strategy": "ddp"}
    module, _ = fit(path, 2, sharding=BY_PHASE, trainer=trainer, data={"prompts_per_step": 4, "val_fraction": 0})
    torch.testing.assert_close(*module.ranks.gather(module.policy.state_dict), atol=0, rtol=0)


@pytest.mark.slow
def test_under_ddp_the_ranks_keep_equal_weights(checkpoint):
    assert processes.finish(processes.start(fit_under_ddp, checkpoint("omni"), ranks=2)) == 0
