"""LoRA: what is trained, what is stored, and that every merge is the trained model."""

from pathlib import Path

import pytest
import safetensors.torch
import torch

from omni.app.commands import run
from omni.modules import LoRASettings, LossSettings, OmniError, OptimizerSettings
from omni.modules.policy.batching import plain_batch
from tests.helpers import encode, fit_given_rollouts, load_policy, question, read_jsonl, sample

LAYER = "language_model.model.layers"


@torch.no_grad()
def adapted(path, **settings):
    policy = load_policy(path)
    policy.freeze(torch.float32)
    policy.add_adapters(LoRASettings(rank=2, alpha=3, **settings))
    for name, parameter in policy.named_parameters():
        if "lora_B" in name:
            parameter.normal_(std=0.1, generator=torch.Generator().manual_seed(0))
    return policy


@torch.no_grad()
def logprobs(policy, images=0):
    return policy(plain_batch([sample(encode(policy, question(images)), 12)]))


def test_omni_gets_adapters_on_experts_and_in_proj_but_not_where_the_kernel_would_skip_them(checkpoint):
    names = {name.removeprefix(LAYER) for name in adapted(checkpoint("omni")).adapters.layers}
    assert {".0.mixer.in_proj.weight", ".1.mixer.experts.up_proj", ".1.mixer.experts.down_proj"} <= names
    assert {".1.mixer.shared_experts.up_proj.weight", ".3.mixer.q_proj.weight"} <= names
    assert not [name for name in names if any(part in name for part in ("out_proj", "conv1d", "gate", "vision"))]


@pytest.mark.parametrize(
    ("target", "complaint"), [("out_proj", "fused kernel"), ("conv1d", "fused kernel"), ("qproj", "q_proj")]
)
def test_targets_that_cannot_work_are_refused(checkpoint, target, complaint):
    with pytest.raises(OmniError, match=complaint):
        adapted(checkpoint("omni"), targets=["in_proj", target])


@pytest.mark.parametrize("targets", [None, ["experts"], ["up_proj"]])
def test_merged_weights_compute_what_the_adapters_do_and_without_them_the_model_is_as_it_was(checkpoint, targets):
    policy, plain = adapted(checkpoint("omni"), targets=targets), load_policy(checkpoint("omni"))
    before = logprobs(plain, 1)
    with policy.adapters.switched_off():
        torch.testing.assert_close(logprobs(policy, 1), before, atol=0, rtol=0)
    with torch.no_grad():
        for name in policy.adapters.layers:
            plain.model.get_parameter(name).add_(policy.adapters.delta(name))
    torch.testing.assert_close(logprobs(policy, 1), logprobs(plain, 1), atol=1e-4, rtol=0)
    assert (logprobs(policy, 1) - before).abs().median() > 1e-3
    torch.testing.assert_close(dict(policy.engine_weights()), dict(plain.engine_weights()))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_only_adapters_are_trained_and_the_reference_is_no_copy(checkpoint, precision):
    module = fit_given_rollouts(
        checkpoint("omni"),
        [(question(1), [(9, 1.0), (7, 0.0)])],
        trainer={"precision": precision},
        steps=2,
        lora=LoRASettings(rank=2),
        loss=LossSettings(kl_coefficient=0.1),
        optimizer=OptimizerSettings(learning_rate=1e-2),
    )
    assert all("lora_" in name and g.dtype == torch.float32 and g.any() for name, g in module.gradients[1].items())
    assert module.reference is None
    assert module.latest_metrics["train/kl"] > 0


@pytest.mark.slow
@pytest.mark.vllm
def test_a_run_refits_vllm_stores_only_adapters_and_exports_the_merged_model(checkpoint, capsys):
    """The export must be complete without the adapters."""
    source = checkpoint("omni")
    options = f"fit --config tiny.yaml --model.name_or_path {source} --model.lora.rank 2 --model.lora.alpha 3"
    options += " --model.engine vllm --model.optimizer.learning_rate 0.03 --data.val_fraction 0"
    options += " --data.prompts_per_step 4 --trainer.default_root_dir run --trainer.max_steps"
    assert [run(f"{options} {steps}".split()) for steps in (1, 3)] == [0, 0]
    assert max(record["train/token_mult_prob_error"] for record in read_jsonl("run/metrics.jsonl")) < 1.001
    assert run(f"{options} 4 --model.lora.alpha 4".split()) == 1
    assert "model.lora.alpha: 3" in capsys.readouterr().err

    stored = torch.load("run/checkpoints/step-000003.ckpt")["state_dict"]
    assert all("lora_" in name for name in stored)
    # These names and shapes are part of the checkpoint format, whatever a later peft does.
    shapes = {name.removeprefix(f"policy.model.{LAYER}.1.mixer."): tuple(t.shape) for name, t in stored.items()}
    assert shapes["experts.base_layer.lora_B.default.weight"] == (32, 2 * 8)
    assert shapes["experts.lora_A.default.weight"] == (2 * 8, 32)

    assert run(["export", "run", "out", "--float32"]) == 0
    exported, original = (safetensors.torch.load_file(Path(folder, "model.safetensors")) for folder in ("out", source))
    assert exported.keys() == original.keys()
    policy = adapted(source)
    policy.load_state_dict({name.removeprefix("policy."): tensor for name, tensor in stored.items()}, strict=False)
    torch.testing.assert_close(logprobs(load_policy("out"), 1), logprobs(policy, 1), atol=1e-4, rtol=0)
    assert (logprobs(load_policy(source), 1) - logprobs(policy, 1)).abs().median() > 1e-2


def test_averaging_takes_the_mean_of_the_merged_models(checkpoint):
    options = f"fit --config tiny.yaml --config lora.yaml --model.name_or_path {checkpoint('llama')} --method sft"
    options += " --data.train rows.csv --trainer.max_steps 2 --checkpoint.every_n_steps 1"
    Path("rows.csv").write_text("question,answer\na,b\n")
    assert run([*options.split(), "--trainer.default_root_dir", "run"]) == 0
    assert [run(["export", "run", step, "--step", step]) for step in "12"] == [0, 0]
    assert run(["average", "run", "mean", "--steps", "1,2"]) == 0
    first, second, mean = (safetensors.torch.load_file(f"{name}/model.safetensors") for name in ("1", "2", "mean"))
    torch.testing.assert_close(mean, {name: (first[name] + second[name]) / 2 for name in first}, atol=1e-7, rtol=0)
    assert not torch.equal(*(weights["model.layers.0.mlp.up_proj.weight"] for weights in (first, second)))


def test_the_reference_follows_a_policy_that_is_moved(checkpoint):
    policy = adapted(checkpoint("llama"), dropout=0.5)
    adapters = policy.adapters
    adapters._initial = {
        name: [factor.detach().clone() for factor in adapters.factors(name)] for name in adapters.layers
    }
    policy.to("meta")
    with adapters.as_at_the_start():
        assert all(layer.lora_A["initial"].weight.is_meta for layer in adapters.layers.values())
