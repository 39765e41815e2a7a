"""The report as a whole, in a real browser: what it shows, and that it is safe to open."""

import re
from pathlib import Path

import pytest

from omni.app.commands import run
from tests.app.report.tab import ENTER
from tests.app.stored_runs import omni, store_group, stored_run
from tests.helpers import read_jsonl, write_jsonl

PAGE = Path("page.html")
MARKUP = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'><!-- $data &amp;"


def show(tab, *runs, **view):
    assert omni("report", *runs, "--out", PAGE) == 0
    tab.open(PAGE, **view)


@pytest.mark.parametrize("browser", ["chromium"], indirect=True)  # one is enough for a test that trains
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
    tab.choose("select[aria-label=Kind]", "Held-out")
    assert tab.each(".advantage") == []


def test_model_and_data_text_stays_text(tab):
    config = {"model": {"name_or_path": MARKUP}, "acceptance": [{"metric": MARKUP, "above": 0}]}
    folder = stored_run("<b>run", config, **{"train__reward": [0.5], MARKUP: [1]})
    media = [{"kind": "image", "name": MARKUP, "preview": None}]
    store_group(folder, 1, [MARKUP, "x" * 5000], id=MARKUP, source=MARKUP, prompt=MARKUP, answer=MARKUP, media=media)
    show(tab, folder, width=360)
    assert tab.each("#groups pre")[:3] == [MARKUP] * 3
    assert tab.each("h1") == ["<b>run"]
    tab.type("#groups input[type=search]", "<img src=x")
    assert set(tab.each("mark")) == {"<img src=x"}
    tab.reload()
    assert tab.each("#groups pre")[:3] == [MARKUP] * 3
    assert (len(tab.each("script")), tab.each("img"), tab.run("window.ran")) == (2, [], None)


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


@pytest.mark.parametrize("width", [360, 1280])
def test_grpo_sft_and_a_run_that_has_just_begun_together(tab, width):
    times = {"time__step": [2.0] * 50, "time__update": [1.5] * 50}
    grpo = stored_run("grpo", train__reward=[0.0] * 50, train__flat_group_fraction=[1.0] * 50, **times)
    sft = stored_run("sft", {"method": "sft"}, train__loss=[1 / step for step in range(1, 51)], **times)
    new = stored_run("new")
    (new / "metrics.jsonl").unlink()
    show(tab, grpo, sft, new, width=width)
    assert tab.each("#curves h3") == ["Reward", "Flat groups", "Loss"]
    assert tab.each(".notice .badge") == ["Warning", "Fine", "Waiting"]
    assert tab.each("details[open] td") == ["method", "grpo", "sft", "grpo"]
    assert tab.each(".phases small") == ["75%", "25%"] * 2
    assert tab.each("#groups") == []
    for alone in (sft, new):
        tab.assert_sound()
        show(tab, alone, width=width)


def test_the_page_follows_the_colour_scheme(tab, page):
    """Chromium is set to dark, and Firefox to light."""
    tab.open(page("45"))
    red = tab.run("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
    assert (red < 128) == (tab.browser != "firefox")


def test_held_out_data_has_one_name(tab, page):
    tab.open(page("45", "15"), fragment="#metrics=open")
    names = set(re.findall(r"(?i)held.out|validat\w+", tab.one("main")))
    assert names == {"held-out", "Held-out"}


def test_a_held_out_accuracy_that_never_moved_is_a_warning(tab, page):
    tab.open(page("stuck"))
    assert tab.each(".notice .badge") == ["Warning"]
    assert tab.one(".notice h3") == "Held-out accuracy has never moved"
    assert "No change from 25%" in tiles(tab)["Held-out accuracy"][2]


def test_a_run_is_not_called_fine_before_it_can_have_a_trend(tab):
    show(tab, stored_run(train__reward=[0.5] * 3))
    assert tab.each(".notice .badge") == ["Early"]


def lines_in(tab, selector):
    """The lines of text in each element that the selector finds."""
    texts = tab.each(selector, "node.innerText")
    return [[line for line in text.replace("\N{NO-BREAK SPACE}", " ").splitlines() if line] for text in texts]


def tiles(tab):
    return {label: rest for label, *rest in lines_in(tab, ".tile")}


def column(tab, label):
    return lines_in(tab, f".comparison td[data-label='{label}']")


def test_a_tile_names_its_step_and_the_starting_value(tab, page):
    tab.open(page("29"))
    assert tiles(tab)["Held-out accuracy"] == ["30%", "at step 20, 9 steps ago", "+20 points from 10% at step 0"]
    assert tiles(tab)["Training reward"] == ["0.58", "at step 29", "+0.56 from 0.02 at step 1"]


def test_a_tile_whose_latest_values_are_not_finite_is_dated_too(tab):
    show(tab, stored_run(train__reward=[0.25, 0.5, None], time__step=[1, None, None]))
    assert tiles(tab)["Training reward"][:2] == ["0.5", "at step 2, 1 step ago"]
    assert tiles(tab)["Time per step"][-1] == "1 s at step 1, 2 steps ago"


def test_runs_are_compared_at_the_same_step(tab, page):
    tab.open(page("45", "15"))
    shared = ["20%", "at step 10", "+10 points from 10% at step 0"]
    latest = ["Latest: 55% at step 45", "Latest: 25% at step 15"]
    assert column(tab, "Held-out accuracy") == [[*shared, text] for text in latest]
    assert [cell[:2] for cell in column(tab, "Training reward")] == [["0.3", "at step 15"]] * 2


def test_runs_without_steps_in_common_get_no_gain_until_the_shortest_is_passed_over(tab, page):
    tab.open(page("45", "15", "7"))
    assert [cell[1:] for cell in column(tab, "Held-out accuracy")] == [
        [f"at step {step}", "No two steps in common"] for step in (45, 15, 7)
    ]
    tab.type(".comparison input", "12" + ENTER)
    assert [cell[1] for cell in column(tab, "Held-out accuracy")] == ["at step 10", "at step 10", "at step 7"]
    assert column(tab, "Held-out accuracy")[2][2] == "Too early to compare"


@pytest.mark.parametrize("runs", [["45"], ["45", "15"]])
def test_settings_are_readable_on_a_phone(tab, page, runs):
    tab.open(page(*runs), width=390)
    tab.click("#settings details:last-child summary", kind="touch")
    tab.wait_until("location.hash.includes('open')")
    cells = tab.each("#settings td", "({...node.getBoundingClientRect().toJSON(), needs: node.scrollWidth})")
    assert min(cell["width"] for cell in cells) > 300
    assert max(cell["left"] + cell["needs"] for cell in cells) <= 390


def test_searching_the_settings(tab, page):
    tab.open(page("45"), fragment="#all-settings=open")
    tab.type("#settings input", "error threshold")
    assert tab.each("#settings td") == ["model.loss.sequence_error_threshold", "1.25"]
    assert tab.one("#settings .count") == "1 of 6 settings matches."
    tab.press(*" z")
    assert tab.one("#settings .count") == "No setting matches."
