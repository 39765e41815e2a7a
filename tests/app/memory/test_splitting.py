"""What `omni plan` and the start of `omni fit` make of context parallelism."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from omni.app.commands import run
from omni.app.memory import passes, splitting
from omni.app.memory.setup import read_setup
from omni.app.memory.sizes import measure
from omni.app.memory.verdict import Planner
from omni.app.run.stops.causes import Foreseen, out_of_memory
from omni.modules import LoRASettings, OmniError, TeacherSettings
from omni.modules.families.layers import Layers
from tests import real_sizes
from tests.app.memory.test_plan import advice, resolved, slow, start_on_gpu

OPTION = "--model.sharding.context_parallel_size"


def with_teams(setup, size, **policy):
    sharding = replace(setup.sharding, context_parallel_size=size)
    return replace(setup, sharding=sharding, policy=replace(setup.policy, **policy))


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    """What it takes to plan video-long.yaml on four layers. They have 32 heads of width 128, and two key heads."""
    folder = real_sizes.nemotron_omni(tmp_path_factory.mktemp("layers"), "ME*E")
    options = resolved(f"--config video-long.yaml --model.name_or_path {folder}")
    family = options.load_family()
    return SimpleNamespace(family=family, sizes=measure(family, LoRASettings()), setup=read_setup(options, 8, 80e9))


@pytest.mark.parametrize(("recipe", "model"), [slow("helpsteer3", "49B"), ("tulu3", "49B"), ("video-long", "omni")])
def test_a_long_recipe_fits_and_has_under_a_third_of_the_activations(weightless, recipe, model):
    options = resolved(f"--config {recipe}.yaml {weightless(model)}")
    planner = Planner(options.load_family())
    setup = read_setup(options, 8, 80e9)
    assert planner.shortage(setup) is None  # so vLLM's share holds a whole context too
    assert setup.policy.micro_batch_tokens <= setup.policy.context_length / 4
    split, whole = (planner.plan(each).phases["update"] for each in (setup, with_teams(setup, 1)))
    assert 0.25 < split["activations"] / whole["activations"] <= 0.3
    assert split["output head"] == whole["output head"]


def test_the_advice_names_the_smallest_team_that_fits(weightless, capsys):
    command = f"plan --config tulu3.yaml {weightless('49B')} --model.policy.context_length 65536"
    assert run(f"{command} {OPTION} 1".split()) == 1
    assert advice(capsys.readouterr().err) == f"{OPTION} 4"
    assert run(f"{command} {OPTION} 2".split()) == 1
    assert run(f"{command} {OPTION} 4".split()) == 0
    assert "context_parallel_size: 4, so a rank runs up to 16,384 tokens at once" in capsys.readouterr().out


def test_the_suggested_team_divides_the_ranks(weightless):
    options = resolved(f"--config tulu3.yaml {weightless('49B')} --model.policy.context_length 65536 {OPTION} 1")
    setup = replace(read_setup(options, 5, 80e9), nodes=14)
    assert advice(Planner(options.load_family()).advice(setup)) == f"{OPTION} 5"


def test_a_model_that_cannot_split_is_refused_and_gets_other_advice(weightless, monkeypatch, capsys):
    monkeypatch.setattr(Layers, "splitting_obstacle", lambda *_: "it has an unknown layer")
    command = f"plan --config clevr.yaml {weightless('3B')} --model.sharding.expert_parallel_size 1"
    command += " --model.policy.context_length 120000 --model.vllm.gpu_memory_utilization null"
    command += " --hardware.gpu_memory_gb 40"
    assert run(f"{command} {OPTION} 4".split()) == 1
    assert "cannot split a sequence over ranks: it has an unknown layer" in capsys.readouterr().err
    assert run(command.split()) == 1
    assert OPTION not in advice(capsys.readouterr().err)
    monkeypatch.undo()
    assert run(command.split()) == 1
    assert OPTION in advice(capsys.readouterr().err)


def test_a_team_that_does_not_divide_the_ranks_is_refused(weightless, capsys):
    options = f"--config video-long.yaml {weightless('omni')} {OPTION} 3"
    assert run(f"plan {options}".split()) == 1
    assert "is 3, which does not divide the 8 ranks" in capsys.readouterr().err
    with pytest.raises(OmniError, match="is 3, which does not divide the 8 ranks"):
        start_on_gpu(options, 80)


def test_fit_names_the_team_in_its_warning_and_again_if_memory_runs_out(weightless, caplog):
    error = torch.OutOfMemoryError("CUDA out of memory.")
    start_on_gpu(f"--config tulu3.yaml {weightless('49B')} {OPTION} 1", 80)
    assert advice(caplog.text) == f"{OPTION} 2"
    assert advice(str(out_of_memory(error))) == f"{OPTION} 2"
    start_on_gpu(f"--config tulu3.yaml {weightless('49B')}", 80)
    assert Foreseen.advice is None
    assert "model.sharding.context_parallel_size splits long sequences" in str(out_of_memory(error))


@pytest.mark.parametrize(("size", "copies"), [(1, 0), (2, 0), (4, 2), (8, 6)])
def test_key_heads_count_for_each_rank_that_holds_them(planned, size, copies):
    keys_and_values = 2 * 128 * 2
    assert splitting.repeated_heads(planned.sizes, with_teams(planned.setup, size)) == copies * keys_and_values


def test_the_exchange_counts_for_the_widest_layer(planned):
    mamba = 2 * 4096 + 2 * 8 * 128 + 64 + 4096  # out of its first projection, and into its second
    assert splitting.exchange_buffers(planned.sizes, planned.setup) == 2 * 2 * mamba
    assert splitting.exchange_buffers(planned.sizes, with_teams(planned.setup, 1)) == 0


@pytest.mark.parametrize(("size", "heads"), [(4, 8), (5, 7)])
def test_unfused_attention_holds_whole_tables_for_a_ranks_own_heads(planned, size, heads):
    setups = (with_teams(planned.setup, size, fused_attention=fuses, context_length=20480) for fuses in (False, True))
    unfused, fused = (passes.activations(planned.sizes, setup) for setup in setups)
    assert unfused - fused == 2 * 2 * 4 * heads * 20480**2  # in two blocks, before and after the softmax


def test_a_tower_that_takes_a_long_video_in_runs_needs_no_more_than_for_a_short_one(planned):
    short = passes.tower_pass(planned.sizes, with_teams(planned.setup, 4, video_frames=32))
    assert passes.tower_pass(planned.sizes, planned.setup) == short
    assert passes.tower_pass(replace(planned.sizes, frames_per_run=None), planned.setup) == 4 * short  # a full context


def test_a_teacher_splits_too_but_its_hidden_states_are_whole(planned):
    planner = Planner(planned.family)
    taught = replace(planned.setup, teacher=TeacherSettings(name_or_path="self"))
    states = 2 * 65536 * 2688
    split, whole, untaught = (planner.plan(setup).phases for setup in (taught, with_teams(taught, 1), planned.setup))
    assert split["update"]["activations"] - untaught["update"]["activations"] == states
    assert states + whole["teach"]["activations"] / 4 < split["teach"]["activations"]
    assert split["teach"]["activations"] < whole["teach"]["activations"] / 3
