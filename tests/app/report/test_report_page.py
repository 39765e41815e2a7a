"""The report in headless Chromium."""

import os
from pathlib import Path

import pytest

from omni.app.commands import run
from tests.app.report.browser import chromium, find_chromium
from tests.app.stored_runs import omni, store_group, stored_run
from tests.helpers import read_jsonl, write_jsonl

PAGE = Path("page.html")
MARKUP = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'><!-- $data &amp;"


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    if not find_chromium():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed: apt-get install chromium")
    with chromium(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


def show(tab, *runs, **view):
    assert omni("report", *runs, "--out", PAGE) == 0
    tab.open(PAGE, **view)


def assert_sound(tab):
    assert tab.errors() == []
    assert tab.requests() == [PAGE.absolute().as_uri()]
    assert not any(word in tab.run("document.querySelector('main').innerHTML") for word in ("NaN", "undefined"))
    assert tab.run("document.documentElement.scrollWidth <= innerWidth")


def test_a_real_run_with_every_kind_of_media_and_lightnings_monitor(tab):
    Path("mine.yaml").write_text(
        "data: {train: {colors: 'builtin:colors', blinks: 'builtin:blinks', beeps: 'builtin:beeps'},"
        " prompts_per_step: 3, max_val_prompts: 1}\n"
        "model: {rollout: {group_size: 2, max_new_tokens: 2}, optimizer: {rollouts_per_update: null}}\n"
        "trainer: {max_steps: 2, default_root_dir: run, enable_checkpointing: false,"
        " logger: {class_path: CSVLogger, init_args: {save_dir: own}}, callbacks: [{class_path: DeviceStatsMonitor}]}\n"
        "acceptance: [{metric: train/reward, above: 2}]"
    )
    assert run(["fit", "--config", "tiny.yaml", "--config", "mine.yaml"]) == 0
    own_columns = next(Path("own").rglob("metrics.csv")).read_text().partition("\n")[0]
    assert all(name in own_columns for name in ("train/reward", "val/accuracy", "cpu_percent"))
    show(tab, "run")
    assert {"Accuracy", "Reward", "colors", "blinks", "beeps"} <= set(tab.each("#curves h3"))
    assert {"generate", "update"} <= set(tab.each(".phases span"))
    assert "Missed" in tab.each(".notice .badge")
    assert tab.run("runs[0].metrics['device/cpu_percent'].map(([step]) => step)") == [1, 2]

    loaded = "new Promise(done => node.readyState ? done() : node.onloadedmetadata = node.onerror = done)"
    for index, group in enumerate(read_jsonl("run/rollouts/train-000002.jsonl")):
        tab.run(f"document.querySelectorAll('.pick')[{index}].click()")
        assert tab.each(".question pre") == [group["prompt"], group["answer"]]
        assert set(tab.each(".rollout pre")) == {rollout["text"] for rollout in group["rollouts"]}
        if group["source"] == "beeps":
            assert tab.each("audio", f"(await {loaded}, node.duration)") == [pytest.approx(1, abs=0.2)]
        else:
            assert tab.each(".media img", "(await node.decode(), node.naturalWidth > 64)") == [True]
    tab.enter("select[aria-label=Kind]", "Validation")
    assert tab.each(".advantage") == []
    assert_sound(tab)


def test_model_and_data_text_stays_text(tab):
    config = {"model": {"name_or_path": MARKUP}, "acceptance": [{"metric": MARKUP, "above": 0}]}
    folder = stored_run("<b>run", config, **{"train__reward": [0.5], MARKUP: [1]})
    media = [{"kind": "image", "name": MARKUP, "preview": None}]
    store_group(folder, 1, [MARKUP, "x" * 5000], id=MARKUP, source=MARKUP, prompt=MARKUP, answer=MARKUP, media=media)
    show(tab, folder, width=360)
    assert tab.each("#groups pre")[:3] == [MARKUP] * 3
    assert tab.each("h1") == ["<b>run"]
    assert (len(tab.each("script")), tab.each("img"), tab.run("window.ran")) == (2, [], None)
    assert_sound(tab)


def test_browsing_groups(tab):
    folder = stored_run(train__reward=[0.5] * 3)
    for step in (1, 2, 3):
        store_group(folder, step, [f"right {step}", "wrong"])
    show(tab, folder)
    assert tab.each(".rollout pre") == ["right 3", "wrong"]
    assert tab.each(".advantage b") == ["+0.5", "\N{MINUS SIGN}0.5"]
    tab.enter("input[type=range]", "0")
    assert (tab.each("output"), tab.each(".rollout pre")[0]) == (["Step 1"], "right 1")
    tab.enter("#groups input[type=search]", "RIGHT 2")
    assert tab.each(".pick small") == ["rows · step 2"]
    tab.enter("select[aria-label=Filter]", "Grader failed")
    assert tab.each("#groups .absent") == ["No group matches."]
    assert_sound(tab)


def test_the_parts_of_a_reward_have_curves_and_rollouts_show_what_was_extracted(tab):
    parts = {"train__reward__accuracy": [0.5], "train__reward__format": [1.0], "train__reward__reward": [1.0]}
    folder = stored_run(train__no_answer_fraction=[0.5], train__reward_std=[0.7], val__rows__reward=[1.0], **parts)
    store_group(folder, 1)
    (group,) = read_jsonl(log := folder / "rollouts/train-000001.jsonl")
    group["rollouts"][0]["extracted"] = MARKUP
    group["rollouts"][1]["extracted"] = ""
    write_jsonl(log, [group])
    show(tab, folder)
    titles = ["No answer found", "Reward deviation", "Reward: accuracy", "Reward: format", "Reward: reward"]
    assert tab.each("#curves h3") == titles
    assert tab.each(".extracted b") == [MARKUP]
    assert tab.each(".rollout .badge") == ["✓ Correct", "No answer found"]
    assert_sound(tab)


def test_curves_show_the_values(tab):
    show(tab, stored_run(train__reward=[0.0, 1.0, 0.25]))
    (path,) = tab.each("path.line", "node.getAttribute('d')")
    low, high, quarter = (float(point.split(",")[1]) for point in path[1:].split("L"))
    assert high < low
    assert (quarter - low) / (high - low) == pytest.approx(0.25, abs=0.01)
    tab.each(".plot svg", "node.dispatchEvent(new PointerEvent('pointermove', {clientX: 9999}))")
    assert tab.each(".tip b") == ["Step 3", "0.25"]


@pytest.mark.parametrize(("width", "scheme"), [(360, "dark"), (1280, "light")])
def test_grpo_sft_and_a_run_that_has_just_begun_together(tab, width, scheme):
    times = {"time__step": [2.0] * 50, "time__update": [1.5] * 50}
    grpo = stored_run("grpo", train__reward=[0.0] * 50, train__flat_group_fraction=[1.0] * 50, **times)
    sft = stored_run("sft", {"method": "sft"}, train__loss=[1 / step for step in range(1, 51)], **times)
    new = stored_run("new")
    (new / "metrics.jsonl").unlink()
    show(tab, grpo, sft, new, width=width, scheme=scheme)
    assert tab.each("#curves h3") == ["Reward", "Flat groups", "Loss"]
    assert tab.each(".notice .badge") == ["Warning", "Fine", "Waiting"]
    assert tab.each("details[open] td") == ["method", "grpo", "sft", "grpo"]
    assert tab.each(".phases small") == ["75%", "25%"] * 2
    assert tab.each("#groups") == []
    red = tab.run("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
    assert (red < 128) == (scheme == "dark")
    assert_sound(tab)
    for alone in (sft, new):
        show(tab, alone, width=width)
        assert_sound(tab)
