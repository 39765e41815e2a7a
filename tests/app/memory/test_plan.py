"""`omni plan`, and what `omni fit` does with the plan before it downloads weights."""

import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml

from omni.app.commands import run
from omni.app.memory.command import make_plan
from omni.app.memory.setup import read_setup
from omni.app.memory.sizes import measure
from omni.app.memory.start import plan_start
from omni.app.memory.verdict import Planner
from omni.app.options import hardware
from omni.app.options.parser import parse_options
from omni.modules import GRPO, LoRASettings, OmniError, TeacherSettings, VLLMSettings
from omni.modules.engines.vllm_engine import engine_arguments
from tests import real_sizes
from tests.helpers import load_policy

ONE_GPU = "--config clevr.yaml --config one-gpu.yaml"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def resolved(options):
    return parse_options(options.split())


def start_on_gpu(options, gigabytes, occupied=0, host=2000, trains=True):
    """vLLM's settings, once the start of a command has planned for a node of such GPUs."""
    parsed = resolved(options)
    strategy = SimpleNamespace(root_device=torch.device("cuda", 0))
    trainer = SimpleNamespace(strategy=strategy, num_devices=parsed.trainer.devices, is_global_zero=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "mem_get_info", lambda _: ((gigabytes - occupied) * 1e9, gigabytes * 1e9))
        patch.setattr("omni.modules.engines.choice.is_vllm_installed", lambda _: True)
        patch.setattr(hardware, "host_memory_limit", lambda: host * 1e9)
        patch.setattr("psutil.swap_memory", lambda: SimpleNamespace(total=0))
        return plan_start(parsed, trainer, trains).model.vllm


def advice(text):
    return re.search("It would fit with: (.*)", text)[1]


@pytest.mark.parametrize(
    "name", ["clevr", "video-async", *map(slow, ["mmpr", "geometry3k", "mixture", "video", "audio"])]
)
def test_the_full_recipes_fit_as_shipped(weightless, capsys, name):
    assert run(f"plan --config {name}.yaml {weightless('omni')}".split()) == 0
    output = capsys.readouterr().out
    assert output.startswith("31,5")
    assert "This fits GPUs of 80 GB" in output


@pytest.mark.parametrize(
    ("size", "options", "gigabytes"),
    [
        ("3B", ONE_GPU, 80),
        slow("7B", f"{ONE_GPU} --config lora.yaml", 80),
        slow("3B", "--config clevr-small.yaml --config one-gpu.yaml", 80),
        slow("3B", "--config one-gpu.yaml --config lora.yaml --hardware.gpu_memory_gb 24 --model.engine torch", 24),
    ],
)
def test_one_gpu_fits_what_it_promises(weightless, capsys, size, options, gigabytes):
    assert run(f"plan {options} {weightless(size)}".split()) == 0
    output = capsys.readouterr().out
    assert f"This fits GPUs of {gigabytes} GB" in output
    assert "bf16-mixed" in output


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        slow("omni", "--config clevr.yaml --model.sharding.offload_by_phase false", "offload_by_phase true"),
        slow("3B", "--hardware.gpus 1 --hardware.gpu_memory_gb 80", "activation_checkpointing true"),
        ("3B", f"{ONE_GPU} --model.vllm.gpu_memory_utilization 0.05", "gpu_memory_utilization null"),
        slow("3B", f"{ONE_GPU} --hardware.gpu_memory_gb 19", "--model.engine torch"),
    ],
)
def test_following_the_advice_makes_the_plan_fit(weightless, capsys, model, options, expected):
    command = f"plan {options} {weightless(model)}"
    assert run(command.split()) == 1
    remedy = advice(capsys.readouterr().err)
    assert expected in remedy
    assert run(f"{command} {remedy}".split()) == 0


def test_advice_to_shrink_micro_batches_names_its_price(weightless, capsys):
    options = f"plan {ONE_GPU} {weightless('3B')} --model.policy.micro_batch_tokens 1000000"
    assert run(options.split()) == 1
    error = capsys.readouterr().err
    assert advice(error) == "--model.policy.micro_batch_tokens 1024"
    assert "run a long prompt again for each rollout" in error


def test_a_run_that_cannot_fit_is_stopped_and_one_that_may_is_only_warned(weightless, caplog):
    large = f"{ONE_GPU} {weightless('7B')}"
    with pytest.raises(OmniError, match=r"(?s)does not fit.*--hardware\.check_memory false") as refusal:
        start_on_gpu(large, 80)
    start_on_gpu(f"{large} {advice(str(refusal.value))}", 80)
    assert "not fit" not in caplog.text
    # Without the check, vLLM still gets room for its 16.6 GB of weights.
    assert start_on_gpu(f"{large} --hardware.check_memory false", 80).gpu_share * 80 > 16.6
    caplog.clear()
    start_on_gpu(f"--trainer.accelerator gpu {weightless('3B')}", 80)  # short rollouts would fit
    assert "may not fit" in caplog.text


def test_vllm_gets_what_is_left_unless_its_share_is_given(weightless):
    def share(options="", **machine):
        return start_on_gpu(f"{ONE_GPU} {weightless('3B')} {options}", 80, **machine).gpu_share

    # 3.09B weights with Adam's moments are 37 GB, the reference 6.8, the tower 2.7, its pass and the runtime 4.5.
    assert share() == 0.36
    assert share(occupied=8) == 0.26
    assert share(trains=False) == 0.75
    assert share('--config lora.yaml --data.rewards [{"name":"reward_model","options":{"name_or_path":"m"}}]') == 0.5
    assert share("--model.vllm.gpu_memory_utilization 0.2") == 0.2


@pytest.mark.parametrize(
    ("strategy", "per_parameter"), [slow("auto", 4), ("ddp", 4), slow("deepspeed_stage_3", 2), ("fsdp", 0)]
)
def test_vllm_leaves_room_for_gradient_buffers_that_outlive_an_update(weightless, strategy, per_parameter):
    plan = make_plan(resolved(f"{ONE_GPU} {weightless('3B')} --trainer.devices 2 --trainer.strategy {strategy}"))
    assert plan.phases["generate"]["gradients"] == per_parameter * plan.trained


@pytest.mark.slow
@pytest.mark.parametrize(("family", "saved"), [("vision_language.MultiAxis", 1.9e9), ("qwen.vl.QwenVL", 0)])
def test_an_engine_with_a_tower_counts_with_the_largest_image(weightless, family, saved):
    model = f"{ONE_GPU} {weightless('3B')} --model.policy.family omni.modules.families.{family}"
    small = '--model.policy.processor_kwargs {"size":{"shortest_edge":3136,"longest_edge":802816}}'
    plans = [make_plan(resolved(f"{model} {options}")) for options in ("", small)]
    assert plans[0].engine_minimum - plans[1].engine_minimum == pytest.approx(saved, rel=0.05)


@pytest.mark.slow
def test_attention_in_float32_counts_with_the_square_of_the_length(weightless):
    precisions = (f"--trainer.precision {name}" for name in ("32-true", "bf16-mixed"))
    plans = [make_plan(resolved(f"{ONE_GPU} {weightless('3B')} {option}")) for option in precisions]
    full, half = (plan.phases["update"]["activations"] for plan in plans)
    assert full > 2 * half


@pytest.mark.parametrize(("share", "offloads"), [(0.3, False), (0.6, True)])
def test_one_gpu_offloads_by_phase_only_if_it_must(weightless, share, offloads):
    plan = make_plan(resolved(f"{ONE_GPU} {weightless('3B')} --model.vllm.gpu_memory_utilization {share}"))
    assert plan.setup.sharding.offload_by_phase is offloads
    assert plan.peak <= 80e9
    assert (plan.host > 37e9) == offloads  # the weights, and Adam's moments


@pytest.mark.parametrize(("model", "reduces_once"), [("3B", True), slow("omni", False)])
def test_gradients_are_reduced_once_where_the_whole_of_them_fits(weightless, model, reduces_once):
    options = f"--config clevr.yaml --model.sharding.expert_parallel_size 1 {weightless(model)}"
    assert make_plan(resolved(options)).setup.sharding.reduce_once is reduces_once


@pytest.mark.slow
def test_what_cannot_be_parked_counts(weightless):
    def phases(options):
        return make_plan(
            resolved(f"{ONE_GPU} {weightless('3B')} --model.sharding.offload_by_phase true {options}")
        ).phases

    assert phases("")["generate"]["weights"] < 2e9
    assert phases("--trainer.devices 2")["generate"]["weights"] > 12e9


@pytest.mark.slow
def test_experts_outside_fsdp_keep_their_bf16_copies(weightless):
    plan = make_plan(
        resolved(f"--config clevr.yaml {weightless('omni')} --model.policy.activation_checkpointing false")
    )
    assert plan.phases["update"]["bf16 copies"] == 2 * 23 * 16 * 2 * 2688 * 1856  # 16 experts in each of 23 layers


def test_episodes_count_with_contexts_that_results_have_filled(weightless, capsys):
    options = f"--config zoom.yaml {weightless('omni')} --model.rollout.max_new_tokens 16"
    assert run(f"plan {options}".split()) == 0
    output = capsys.readouterr().out
    # A rank plays 2 groups of 16, and an engine has two ranks. A context of features is 8192 * 2688 * 2 bytes.
    assert re.search(r"\nepisodes +2\.8 +0\.0\n", output)
    assert "episodes' media: up to 45.1 GB on a node" in output  # 8 ranks hold 64 contexts, and their embeddings


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    """What it takes to plan zoom.yaml on four layers."""
    folder = real_sizes.nemotron_omni(tmp_path_factory.mktemp("layers"), "ME*E")
    options = resolved(f"--config zoom.yaml --model.name_or_path {folder}")
    family = options.load_family()
    return SimpleNamespace(planner=Planner(family), family=family, setup=read_setup(options, 8, 80e9))


def test_what_episodes_take_follows_the_engine(planned):
    def plan(**changes):
        return planned.planner.plan(replace(planned.setup, **changes))

    context = 8192 * 2688 * 2
    few_at_once = replace(planned.setup.vllm, engine_kwargs={"max_num_seqs": 8})
    assert plan(vllm=few_at_once).phases["generate"]["episodes"] == 8 * context
    keys = 8192 * 2 * 128 * 2  # of the one attention layer, on each of two GPUs
    assert plan(episodes=10**6).phases["generate"]["episodes"] == 80e9 / keys * context
    # With servers, the first rank also holds the features of the 15 others, and the embeddings of all.
    for engine, contexts in [("torch", 8), ("server", 8 + 15 + 16)]:
        assert "episodes" not in plan(engine=engine).phases["generate"]
        assert plan(engine=engine).episodes_on_host == 32 * contexts * context
    assert "episodes" not in plan(episodes=0).phases["generate"]
    assert plan(episodes=0).episodes_on_host == 0


def test_a_teacher_counts_where_it_is_in_each_phase(planned):
    sizes = measure(planned.family, LoRASettings())
    language, towers, head = sizes.trained + sizes.frozen, 4 * sizes.frozen_towers, 2 * 131072 * 2688

    def counted(teacher=None, **changes):
        settings = TeacherSettings(**{"name_or_path": "large"} | (teacher or {}))
        families = () if settings.is_self else (planned.family,)
        plan = planned.planner.plan(replace(planned.setup, teacher=settings, teacher_families=families, **changes))
        return [plan.phases[phase]["teachers"] for phase in ("generate", "teach", "update")], plan.host

    in_phases, host = counted()
    assert in_phases == [0, 2 * language / 16 + towers, head]
    assert host - planned.planner.plan(planned.setup).host > 8 * (in_phases[1] + head)
    assert counted({"divergence": "sampled"}, strategy="ddp")[0] == [0, 2 * language + towers, 0]
    assert counted({"name_or_path": "self"})[0] == [0, 0, head]
    staying, scoring, updating = counted(strategy="deepspeed_stage_3")[0]
    assert staying == scoring == updating - head > 4 * language / 16 + towers


def test_clevr_with_a_teacher_of_its_own_size_fits_with_smaller_chunks(weightless, capsys):
    model = weightless("omni")
    options = f"plan --config clevr.yaml --config distill.yaml {model} {model.replace('model.', 'model.teacher.', 1)}"
    assert run(options.split()) == 1
    out, error = capsys.readouterr()
    assert re.search(r"\nteachers +0\.0 +\d+\.\d +0\.7\n", out)
    assert error.strip().endswith("It would fit with: --model.policy.head_chunk_tokens 512")


def test_vllm_leaves_room_for_episodes(planned):
    setup = replace(planned.setup, vllm=replace(planned.setup.vllm, gpu_memory_utilization=None))
    shares = [planned.planner.plan(replace(setup, episodes=count)).engine_share for count in (0, 256)]
    assert shares[0] - shares[1] == pytest.approx(512 * 8192 * 2688 * 2 / 80e9, abs=0.01)


def test_episodes_that_may_fill_the_host_neither_stop_a_run_nor_make_it_offload(planned):
    setup = replace(planned.setup, sharding=replace(planned.setup.sharding, offload_by_phase=None))
    planner = Planner(planned.family, host_memory=40e9)
    assert planner.shortage(replace(setup, episodes=0)) is None
    shortage = planner.shortage(setup)
    assert "45.1 GB of host memory" in shortage.text and not shortage.is_certain
    assert planner.plan(setup).setup.sharding.offload_by_phase is False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "episodes"),
    [
        ("--config mmpr.yaml", 0),
        ("--config zoom.yaml --data.prompts_per_step 33", 48),
        ("--config tulu3.yaml --data.tools [zoom]", 0),
        ('--config mmpr.yaml --data.train {"own":{"path":"rows.csv","tools":["zoom"]}}', 32),
    ],
)
def test_the_busiest_rank_plays_whole_groups(options, episodes):
    assert read_setup(resolved(f"{options} --model.name_or_path builtin:tiny-omni"), 8, 80e9).episodes == episodes


def test_a_single_step_is_only_warned(weightless, caplog):
    options = "--model.vllm.gpu_memory_utilization 0.6 --model.sharding.offload_by_phase false --trainer.max_steps 1"
    start_on_gpu(f"{ONE_GPU} {weightless('3B')} {options}", 80)
    assert "may not fit" in caplog.text


def test_under_a_stock_trainer_vllm_takes_half(checkpoint):
    arguments = engine_arguments(load_policy(checkpoint("llama")), VLLMSettings(), 64, on_gpu=True)
    assert arguments["gpu_memory_utilization"] == 0.5


@pytest.mark.slow
def test_offloading_is_checked_against_the_hosts_limit(weightless):
    with pytest.raises(OmniError, match=r"533\.\d GB of host memory.*allows 32\.0 GB.*--mem=0"):
        start_on_gpu(f"--config clevr.yaml {weightless('omni')}", 85, host=32)


def test_on_a_cpu_fit_stops_before_it_reads_weights_or_makes_a_folder(weightless, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "host_memory_limit", lambda: 32e9)
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(total=0))
    assert run(f"fit {weightless('3B')}".split()) == 1
    assert "--model.lora.rank 16" in advice(capsys.readouterr().err)
    assert not Path("runs").exists()


def test_ranks_beyond_a_shard_group_hold_copies(weightless):
    plan = make_plan(resolved(f"--config mmpr.yaml --trainer.num_nodes 3 {weightless('omni')}"))
    assert plan.phases["update"]["weights"] == 4 * plan.trained / 8  # 8 of 24 ranks divide 128 experts


def test_autocasts_copies_are_those_that_a_pass_keeps(checkpoint):
    path = checkpoint("llama")
    plan = make_plan(resolved(f"--model.name_or_path {path} --trainer.precision bf16-mixed"))
    policy = load_policy(path, torch.bfloat16)
    sizes = {weight.numel() for weight in policy.parameters() if weight.ndim == 2}
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        policy(policy.filler())
    copies = sum(tensor.nbytes for tensor in kept if tensor.dtype == torch.bfloat16 and tensor.numel() in sizes)
    assert plan.phases["update"]["bf16 copies"] == pytest.approx(copies, rel=0.01)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step/task", {"job/memory.max": "4096", "job/step/task/memory.max": "max"}),
        ("0::/", {"memory.max": "4096\n"}),
        ("5:cpu:/other\n4:memory:/job", {"memory/job/memory.limit_in_bytes": "4096", "other/memory.max": "1"}),
        ("4:memory:/docker/unmounted", {"memory/memory.limit_in_bytes": "4096"}),
    ],
)
def test_the_hosts_limit_is_the_lowest_of_its_control_groups(tmp_path, membership, files):
    assert hardware.host_memory_limit(tmp_path) > 4096
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert hardware.host_memory_limit(tmp_path) == 4096


@pytest.mark.parametrize(
    ("options", "generation", "expected"),
    [
        ("", None, "32-true"),
        ("--trainer.accelerator gpu", None, "bf16-mixed"),  # on a login node
        ("", 9, "bf16-mixed"),
        ("", 7, "32-true"),
        ("--trainer.accelerator cpu", 9, "32-true"),
        ("--trainer.precision null", 9, None),
    ],
)
def test_the_default_precision_follows_the_gpu(monkeypatch, options, generation, expected):
    if generation:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=generation))
    parsed = resolved(f"--model.name_or_path m {options}")
    assert parsed.trainer.precision == (expected or "32-true")  # as Lightning reads null
    assert yaml.safe_load(parsed.config_text)["trainer"]["precision"] == expected
    assert yaml.safe_load(parsed.job_config_text)["trainer"]["precision"] == (expected and "auto")  # it decides again


@pytest.mark.parametrize("precision", ["32-true", slow("bf16-mixed")])
def test_the_counted_parts_are_what_a_run_holds(monkeypatch, precision):
    options = "--config tiny.yaml --model.loss.kl_coefficient 0.1 --trainer.max_steps 1 --data.val_fraction 0".split()  # noqa: SIM905
    options += ["--trainer.precision", precision]
    plan = make_plan(resolved(" ".join(options)))
    held = {}

    def measure(module, optimizer):
        own = {id(parameter) for parameter in module.policy.parameters()}
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        held["weights"] = sum(parameter.nbytes for parameter in trained)
        held["gradients"] = sum(parameter.grad.nbytes for parameter in trained)
        held["optimizer"] = sum(value.nbytes for state in optimizer.state.values() for value in state.values())
        held["reference"] = sum(p.nbytes for p in module.reference.parameters() if id(p) not in own)

    monkeypatch.setattr(GRPO, "on_before_optimizer_step", measure)
    assert run(["fit", *options]) == 0
    assert {part: plan.phases["update"][part] for part in held} == pytest.approx(held, rel=0.01)
    (checkpoint,) = Path().glob("runs/*/checkpoints/*")
    assert plan.checkpoint == pytest.approx(checkpoint.stat().st_size, rel=0.05)
