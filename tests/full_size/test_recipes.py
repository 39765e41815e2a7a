"""Every GPU recipe takes two steps at the real model's sizes, within the memory that `omni plan` gives it."""

import pytest
import yaml

from omni.app.memory.command import make_plan
from omni.app.options.parser import parse_options
from omni.app.options.recipes import shipped_recipes
from tests.full_size.commands import command
from tests.full_size.rehearsal import rehearse
from tests.full_size.simulation.cluster import TEAM, beyond_the_team
from tests.full_size.simulation.device import MEMORY

SLACK = MEMORY / 5  # by which a plan may be too careful. It must allow for uneven routing, which is not simulated
OMNI = "Nemotron Omni"
CLUSTER_RECIPES = {
    "clevr.yaml": (OMNI, "image"),
    "mmpr.yaml": (OMNI, "image"),
    "video.yaml": (OMNI, "video"),
    "video-async.yaml": (OMNI, "video"),
    "audio.yaml": (OMNI, "sound"),
    "qwen3.5.yaml": ("Qwen3.5 9B", "image"),
    "qwen3.5-moe.yaml": ("Qwen3.5 35B-A3B", "image"),
    "qwen-omni.yaml": ("Qwen2.5-Omni 7B", "video with sound"),
}
# A rank with only fillers runs these layers under the same kinds of sharding in clevr.yaml and video.yaml.
WITHOUT_AN_IDLE_RANK = ("mmpr.yaml", "video-async.yaml", "audio.yaml")
LONG_RECIPES = {
    "helpsteer3.yaml": ("Llama-Nemotron 49B", None, 32768),
    "tulu3.yaml": ("Llama-Nemotron 49B", None, 32768),
    "video-long.yaml": (OMNI, "long video", 65536),
}
LIKE_CLEVR = ("geometry3k.yaml", "mixture.yaml")  # but for their data and objective


def run(options, model, media, most_running=3):
    """The plan and the ranks' reports, once it is clear that the run ended well and kept to the plan."""
    arguments = command(options, model, media)
    parsed = parse_options(arguments)
    plan = make_plan(parsed)
    trainer = parsed.trainer
    reports = rehearse(arguments, trainer.devices * trainer.num_nodes, parsed.model.sharding, most_running=most_running)
    assert not [report.error for report in reports if report.error], reports[0].error
    planned = {phase: sum(parts.values()) - parts["runtime"] for phase, parts in plan.phases.items()}
    peaks = {phase: max(report.peaks[phase] for report in reports) for phase in ("load", *planned)}
    print(
        f"{options}, GB simulated and planned:", *(f"{k} {peaks[k] / 1e9:.1f} {planned[k] / 1e9:.1f}" for k in planned)
    )
    for report in reports:
        assert beyond_the_team(report.collectives) == beyond_the_team(reports[0].collectives)
        assert report.updated == plan.trained
        assert not report.warnings
    for phase, parts in plan.phases.items():
        assert 0 <= planned[phase] - peaks[phase] <= SLACK, phase
        assert sum(parts.values()) <= MEMORY
    assert peaks["load"] <= max(planned.values())
    return parsed, reports


def test_no_gpu_recipe_is_left_out():
    recipes = {name: yaml.safe_load(path.read_text()) for name, path in shipped_recipes().items()}
    for_gpus = {name for name, recipe in recipes.items() if recipe.get("trainer", {}).get("accelerator") == "gpu"}
    assert for_gpus == {*CLUSTER_RECIPES, *LONG_RECIPES, *LIKE_CLEVR, "one-gpu.yaml", "zoom.yaml"}


@pytest.mark.parametrize("recipe", CLUSTER_RECIPES)
def test_a_cluster_recipe(weightless, recipe):
    model, media = CLUSTER_RECIPES[recipe]
    running = 2 if recipe in WITHOUT_AN_IDLE_RANK else 3
    options, (longest, starved, *idle) = run(f"--config {recipe}", weightless(model), media, running)
    context = options.model.policy.context_length
    assert [tokens > context - 48 for tokens, _ in longest.trained] == [True, False, True]
    assert [[tokens for tokens, _ in report.trained] for report in idle] == [[2, 2, 2]] * (running - 2)
    assert len(longest.refits) == (0 if options.method == "sft" else 2)
    if model == OMNI:
        assert starved.received == {0}
        assert max(longest.received) >= 6 * context  # each token goes to six experts
        assert longest.first_mamba_length == options.model.policy.micro_batch_tokens
        assert longest.refits == [401, 401]
    if model == "Qwen3.5 35B-A3B":
        assert starved.received == {0}
        assert max(longest.received) >= 8 * context
    if options.model.sharding.offload_by_phase:  # the passes copy their tokens and features, but no weights
        assert longest.work_of_last_passes["to GPU"] + longest.work_of_last_passes["to host"] < 1e9


@pytest.mark.parametrize("recipe", LONG_RECIPES)
def test_a_recipe_that_splits_its_sequences(weightless, recipe):
    model, media, context = LONG_RECIPES[recipe]
    options, reports = run(f"--config {recipe}", weightless(model), media)
    first, second, of_next_team = reports
    assert (options.model.policy.context_length, options.model.sharding.context_parallel_size) == (context, 4)
    assert max(peak for report in reports for peak in report.peaks.values()) < 76e9
    assert [tokens > context - 48 for tokens, _ in first.trained] == first.split == [True, False, True]
    assert second.trained == first.trained
    assert second.collectives == first.collectives
    assert len(first.refits) == (0 if options.method == "sft" else 2)
    if options.model.sharding.offload_by_phase:
        assert first.work_of_last_passes["to GPU"] + first.work_of_last_passes["to host"] < 1e9
    if model == OMNI:
        assert_the_long_clip_is_whole_and_shared_out(reports)
        assert second.received == {0}
        assert max(first.received) >= 6 * context / 4
    else:  # the short sample runs whole, in the same passes
        assert [tokens > 2000 for tokens, _ in of_next_team.trained] == [True, False, True]
        assert not any(of_next_team.split)

    split, whole, sent = first.long_pass
    print(f"GB of activations, kept and at their peak: split {[round(size / 1e9, 1) for size in split]}", end=", ")
    print(
        f"whole {[round(size / 1e9, 1) for size in whole]}. GB sent:", {k: round(v / 1e9, 1) for k, v in sent.items()}
    )
    assert 0.2 * whole.kept < split.kept <= 0.3 * whole.kept
    assert 0.2 * whole.peak < split.peak <= 0.3 * whole.peak


def assert_the_long_clip_is_whole_and_shared_out(reports):
    """A pair of frames has 256 tokens. The home also encodes the runs of the five ranks that are not simulated."""
    assert reports[0].trained_media[::2] == [256 // 2 * 256] * 2
    run_of_32_frames = 32 // 2 * 256
    of_first_step = [[tokens for waves, tokens in report.encoded if waves == 0] for report in reports]
    assert of_first_step == [[run_of_32_frames] * count for count in (6, 1, 1)]


def test_delta_nets_are_split_on_the_kernels_of_a_gpu(weightless):
    options = "--config qwen3.5.yaml --model.sharding.context_parallel_size 8"  # twice as many ranks as key heads
    _, (first, *_) = run(options, weightless("four layers of Qwen3.5 9B"), "image")
    assert first.split == [True, True, False, True, True]  # the image makes the short rollout long too
    assert ("all-to-all", TEAM) in {collective[:2] for collective in first.collectives}


@pytest.mark.parametrize("recipe", LIKE_CLEVR)
def test_a_recipe_with_the_plan_of_clevr_runs_four_layers(weightless, recipe):
    commands = (command(f"--config {name}", weightless(OMNI), "image") for name in (recipe, "clevr.yaml"))
    own, clevrs = (make_plan(parse_options(arguments)) for arguments in commands)
    assert own.phases == clevrs.phases
    run(f"--config {recipe}", weightless("four layers of Nemotron Omni"), "image")


def test_zoom_updates_as_mmpr_does_and_plays_episodes_on_four_layers(weightless):
    commands = (command(f"--config {name}", weightless(OMNI), "image") for name in ("zoom.yaml", "mmpr.yaml"))
    own, mmprs = (make_plan(parse_options(arguments)) for arguments in commands)
    assert own.phases["update"] == mmprs.phases["update"]
    options, (home, other, idle) = run("--config zoom.yaml", weightless("four layers of Nemotron Omni"), "image")
    assert [home.metrics[f"train/{name}"] for name in ("turns", "tool_calls", "ended/answer")] == [3, 2, 1]

    # A step has four waves. The image is encoded once, and each crop at its group's home, before the next wave.
    waves, (image, first, small, second, last, *of_next_step) = zip(*home.encoded, strict=True)
    assert waves == (0, 1, 1, 2, 3, 5, 5, 6, 7)
    assert (image, first, small, second) == (57**2, 23**2, 16**2, 20**2)  # a token for 32 pixels, and at least 16
    assert small < last < 50**2  # shrunk to the room that was left
    assert of_next_step == [first, small, second, last]
    assert other.encoded == idle.encoded == []

    # Prompt, results and answer fill the context. The short episode is trained away from home.
    assert [tokens for tokens, _ in home.trained][::2] == [options.model.policy.context_length - 1] * 2
    assert home.trained_media[::2] == [image + first + second + last] * 2
    assert other.trained_media[::2] == [image + small] * 2
    assert home.waves == other.waves  # both ranks of the engine got all features
    assert 2688 * 2 * (image + first + second + last) < max(home.waves) <= own.phases["generate"]["episodes"]


@pytest.mark.parametrize(("model", "overlay"), [("Qwen2.5-VL 3B", ""), ("Qwen2.5-VL 7B", "--config lora.yaml")])
def test_one_gpu(weightless, model, overlay):
    options, (report,) = run(f"--config clevr.yaml --config one-gpu.yaml {overlay}", weightless(model), "image")
    assert max(tokens for tokens, _ in report.trained) == options.model.policy.context_length - 1
    assert any(shared for _, shared in report.trained)
    assert len(report.refits) == 2


@pytest.mark.parametrize(
    ("ranks", "group_size", "copies"),
    [(24, "null", "3 ranks, 8 apart"), (512, "null", "4 ranks, 128 apart"), (512, 8, "64 ranks, 8 apart")],
)
def test_further_nodes_hold_copies(weightless, ranks, group_size, copies):
    options = f"--config mmpr.yaml --trainer.num_nodes {ranks // 8} --hardware.gpus {ranks}"
    options += f" --model.sharding.shard_group_size {group_size}"
    _, reports = run(options, weightless("four layers of Nemotron Omni"), "image")
    assert ("all-reduce", copies) in {collective[:2] for collective in reports[0].collectives}
    assert 10e6 < reports[0].exchanged < 40e6  # the image's features, of 18 MB, go to one or two ranks and not to all


def test_a_sharded_teacher_is_on_the_gpus_only_while_it_scores(weightless):
    model = weightless("four layers of Nemotron Omni")
    options = f"--config clevr.yaml --config distill.yaml --model.teacher.name_or_path {model}"
    parsed, reports = run(options, model, "image")
    phases = make_plan(parsed).phases
    head = 2 * 131072 * 2688
    assert [phases[phase]["teachers"] for phase in ("generate", "update")] == [0, head]
    assert phases["teach"]["teachers"] > 4 * 0.6e9  # its towers alone, which are whole
    assert all("train/teacher_kl" in report.metrics for report in reports)


def test_ranks_that_share_prompts_keep_step(weightless):
    """In the recipes' rehearsals no rank has two rollouts. Here there are two ranks, for a whole group."""
    options = "--config clevr.yaml --trainer.devices 2 --hardware.gpus 2 --model.sharding.expert_parallel_size 2"
    options += " --model.vllm.tensor_parallel_size 2"
    _, reports = run(options, weightless("four layers of Nemotron Omni"), "image")
    assert all(any(shared for _, shared in report.trained) for report in reports)
