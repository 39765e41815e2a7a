import json
from pathlib import Path

import pytest

from omni.app.cli import OmniCLI, ResolvedOptions
from omni.app.commands import run
from omni.app.plan import make_plan
from omni.modules import GRPO, build_tiny_omni

# Nemotron-3-Nano-Omni's language model, as public descriptions of its config.json give it.
RELEASED = {
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "vocab_size": 131072,
    "max_position_embeddings": 131072,
    "hidden_size": 2688,
    "num_attention_heads": 32,
    "head_dim": 128,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    """A folder with the released sizes and no weights."""
    folder = build_tiny_omni(tmp_path_factory.mktemp("full"), label="released")
    (folder / "model.safetensors").unlink()
    config = json.loads((folder / "config.json").read_text())
    config["llm_config"] |= RELEASED
    config["vision_config"] |= {"hidden_size": 1280, "num_hidden_layers": 32, "max_img_size": 2048}
    config["sound_config"] |= {"hidden_size": 1024, "num_hidden_layers": 24, "intermediate_size": 4096}
    config |= {"vit_hidden_size": 1280, "projector_hidden_size": 20480}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        *((f"{name}.yaml", 0) for name in ("clevr", "mmpr", "geometry3k", "mixture", "video", "video-async", "audio")),
        ("clevr.yaml --model.sharding.cpu_offload false", 1),
    ],
)
def test_the_full_recipes_fit_as_shipped(full_size, capsys, options, status):
    assert run(["plan", "--config", *options.split(), "--model.name_or_path", full_size]) == status
    output, errors = capsys.readouterr()
    assert output.startswith("31,5")
    assert "does not fit" in errors if status else "This fits GPUs of 80 GB" in output


def test_the_counted_parts_are_what_a_run_holds(monkeypatch):
    options = "--config tiny.yaml --model.loss.kl_coefficient 0.1 --trainer.max_steps 1 --data.val_fraction 0".split()  # noqa: SIM905
    plan, held = make_plan(ResolvedOptions(options, run=False)), {}

    def measure(module, optimizer):
        own = {id(parameter) for parameter in module.policy.parameters()}
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        held["weights"] = sum(parameter.nbytes for parameter in trained)
        held["gradients"] = sum(parameter.grad.nbytes for parameter in trained)
        held["optimizer"] = sum(value.nbytes for state in optimizer.state.values() for value in state.values())
        held["reference"] = sum(p.nbytes for p in module.reference.parameters() if id(p) not in own)

    monkeypatch.setattr(GRPO, "on_before_optimizer_step", measure)
    OmniCLI(["fit", *options])
    assert {part: plan.phases["update"][part] for part in held} == pytest.approx(held, rel=0.01)
    (checkpoint,) = Path().glob("runs/*/checkpoints/*")
    assert plan.checkpoint == pytest.approx(checkpoint.stat().st_size, rel=0.05)
