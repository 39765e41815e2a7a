"""Fused attention and grouped experts: on by default, equal to their plain forms, and dropped when they are not."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from omni.modules import LossSettings, OmniError, PolicySettings
from omni.modules.distributed.ranks import Lockstep
from omni.modules.families.loading import empty_model, load_family, load_model
from omni.modules.policy.batching import plain_batch
from omni.modules.policy.policy import Kernels, Policy
from omni.modules.training.startup.kernels import kernel_faults
from tests.helpers import assert_same_gradients, encode, fit_given_rollouts, load_policy, question, sample

SPECS = [(question(1), [(9, 1.0), (20, 0.0), (5, 0.5)])]
OPERATORS = {"fused_attention": "_scaled_dot_product_flash_attention_for_cpu", "grouped_experts": "_grouped_mm"}


class Kernel(TorchDispatchMode):
    """Counts the calls of one kernel, and can break it."""

    def __init__(self, name, fault=None):
        super().__init__()
        self.operator, self.fault, self.calls = OPERATORS[name], fault, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.overloadpacket.__name__ == self.operator:
            self.calls += 1
            if self.fault == "raises":
                raise RuntimeError("no kernel for this card")
            if self.fault == "wrong":
                (result if torch.is_tensor(result) else result[0]).neg_()
        return result


def fit(path, **settings):
    policy = PolicySettings(activation_checkpointing=True, **settings)
    return fit_given_rollouts(path, SPECS, policy=policy, loss=LossSettings(kl_coefficient=0.1))


@pytest.mark.parametrize("is_on", [True, False])
@torch.no_grad()
def test_the_settings_decide_which_kernels_run(checkpoint, is_on):
    policy = load_policy(checkpoint("omni"), **{} if is_on else dict.fromkeys(OPERATORS, False))
    with Kernel("fused_attention") as in_tower:
        encoded = encode(policy, question(1))
    with Kernel("fused_attention") as attention, Kernel("grouped_experts") as experts:
        policy(plain_batch([sample(encoded, 5)]))
    assert [bool(kernel.calls) for kernel in (in_tower, attention, experts)] == [is_on] * 3


@pytest.fixture(scope="module")
def expected(checkpoint):
    """A run whose kernels are all healthy."""
    module = fit(checkpoint("omni"))
    assert module.policy.kernels == Kernels(fused_attention=True, grouped_experts=True)
    assert module.policy.can_share_prompts
    return module


def test_shared_prompts_give_the_same_gradient_without_them(checkpoint, expected):
    plain = fit(checkpoint("omni"), **dict.fromkeys(OPERATORS, False))
    assert plain.passes[-1][2].branches is not None
    assert_same_gradients(plain.gradients[0], expected.gradients[0])


def test_a_model_built_for_sharding_has_them_too(checkpoint):
    config = empty_model(load_policy(checkpoint("omni")).family).config
    assert config.vision_config._attn_implementation == "sdpa"
    assert config.text_config._experts_implementation == "grouped_mm"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["omni", "idefics", "qwen3-vl", "llama"])
def test_healthy_kernels_pass(checkpoint, kind, dtype):
    policy = load_policy(checkpoint(kind), dtype)
    assert kernel_faults(policy, with_tower=True) == {}
    assert policy.kernels == Kernels(fused_attention=True, grouped_experts=kind == "omni")


def test_a_fault_in_the_tower_is_found(checkpoint):
    with Kernel("fused_attention", "wrong"):
        faults = kernel_faults(load_policy(checkpoint("omni")), with_tower=True)
    assert list(faults) == ["fused_attention"]
    assert "image features differ" in faults["fused_attention"]


def test_a_kernel_that_raises_stops_a_sharded_run(checkpoint):
    family = load_family(checkpoint("omni"), PolicySettings())
    policy = Policy(family, load_model(family), lockstep=Lockstep(torch.device("cpu")))
    with Kernel("grouped_experts", "raises"), pytest.raises(OmniError, match=r"grouped_experts to false.*this card"):
        kernel_faults(policy, with_tower=False)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("fused_attention", "wrong"),
        ("grouped_experts", "raises"),
        pytest.param("fused_attention", "raises", marks=pytest.mark.slow),
        pytest.param("grouped_experts", "wrong", marks=pytest.mark.slow),
    ],
)
def test_a_faulty_kernel_is_switched_off_and_the_gradient_stays(checkpoint, expected, caplog, name, fault):
    with Kernel(name, fault):
        faulty = fit(checkpoint("omni"), share_prompts="never")  # its masks cannot be made under a dispatch mode
    assert caplog.text.count("switched off") == 1
    assert f"model.policy.{name} is switched off" in caplog.text
    assert_same_gradients(faulty.gradients[0], expected.gradients[0])
