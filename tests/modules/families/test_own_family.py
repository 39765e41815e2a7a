"""A family of the user's own, given by its path. The one that trains here is the example of docs/families.md."""

import re
from pathlib import Path

import pytest
import torch

from omni.app.commands import run
from omni.modules import OmniError, PolicySettings
from omni.modules.families.family import Family
from omni.modules.families.layers import Layers, Mamba, Router
from omni.modules.families.loading import load_family
from omni.modules.policy.routing import routers_of
from tests.helpers import ROOT, load_policy, read_jsonl

PAGE = (ROOT / "docs" / "families.md").read_text()


@pytest.fixture(autouse=True)
def _example(_isolated):
    for language, file in (("python", "qwen3_moe.py"), ("yaml", "own.yaml")):
        Path(file).write_text(re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1])


def test_the_example_trains_with_replayed_routes_and_exports(checkpoint, capsys):
    Path("rows.csv").write_text("question,answer\n" + "".join(f"Say {number}.,{number}\n" for number in range(4)))
    Path("reward.py").write_text("def even(response, answer):\n    return float(len(response) % 2 == 0)\n")
    Path("data.yaml").write_text("data:\n  train: rows.csv\n  val: null\n  rewards: [{name: 'reward.py:even'}]\n")
    options = "fit --config tiny.yaml --config own.yaml --config data.yaml"
    options += f" --model.name_or_path {checkpoint('qwen3-moe')}"
    options += " --data.val_fraction 0 --data.prompts_per_step 2 --trainer.max_steps 1 --trainer.default_root_dir"
    assert run(f"{options} general --model.policy.family null".split()) == 1
    assert "routing_replay needs" in capsys.readouterr().err

    assert run(f"{options} run".split()) == 0
    metrics = read_jsonl("run/metrics.jsonl")[-1]
    assert metrics["train/grad_norm"] > 0
    assert metrics["train/expert_load_max"] >= 1
    assert metrics["train/token_mult_prob_error"] < 1.0001
    assert run(["export", "run", "out"]) == 0


def test_the_examples_router_weighs_a_replayed_choice_as_its_own(checkpoint):
    policy = load_policy(checkpoint("qwen3-moe"), torch.bfloat16, family="qwen3_moe.py:Qwen3Moe")
    routers = routers_of(policy.decoder)
    assert len(routers) == len(policy.family.layers.moe_layers) == 2
    with policy.autocast():
        logits, weights, chosen = routers[0](torch.randn(5, 64).bfloat16())
    assert logits.dtype == torch.float32
    torch.testing.assert_close(routers[0].weights_of(logits, chosen), weights)


def test_the_page_names_members_that_exist():
    rows = [line for line in PAGE.partition("## What a family can change")[2].splitlines() if line.startswith("|")]
    named = {name.rpartition(".")[2] for row in rows for name in re.findall(r"`([\w.]+)`", row)}
    known = {name for owner in (Family, Layers, Router, Mamba) for name in dir(owner)}
    assert named - known == {"Family", "Layers", "Router", "Experts", "Mamba", "branches"}


def test_a_module_path_overrides_what_the_config_would_choose(checkpoint, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    assert type(load_family(checkpoint("llama"), PolicySettings(family="qwen3_moe.Qwen3Moe"))).__name__ == "Qwen3Moe"


def test_the_general_family_still_freezes_the_routers_of_any_moe(checkpoint):
    policy = load_policy(checkpoint("qwen3-moe"), freeze_router=True)
    frozen = {name for name, weight in policy.decoder.named_parameters() if not weight.requires_grad}
    assert frozen == {"layers.0.mlp.gate.weight", "layers.1.mlp.gate.weight"}


@pytest.mark.parametrize(
    ("path", "complaint"),
    [
        ("absent.py:Mine", "cannot import absent.py:Mine .FileNotFoundError"),
        ("broken.py:Mine", "cannot import broken.py:Mine .SyntaxError"),
        ("absent.Mine", "No module named 'absent'.*package.module.Class or file.py:Class"),
        ("", "cannot import"),
        ("qwen3_moe.py:Absent", "names no subclass"),
        ("qwen3_moe.py:MoeLayers", "names no subclass"),
        ("json.loads", "names no subclass"),
    ],
)
def test_a_bad_path_is_explained(checkpoint, path, complaint):
    Path("broken.py").write_text("class Mine(")
    with pytest.raises(OmniError, match=f"model.policy.family: .*{complaint}"):
        load_family(checkpoint("llama"), PolicySettings(family=path))
