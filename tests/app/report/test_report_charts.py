"""The report's charts in a real browser: reading them with a mouse, a finger and keys, zooming, and finding them."""

import re
from typing import NamedTuple

import pytest

from tests.app.report.pages import DIP, SMALL_SPIKE, SPIKE
from tests.app.report.tab import END, ENTER, ESCAPE, HOME, LEFT, RIGHT, SHIFT, TAB
from tests.app.stored_runs import omni, stored_run


class Chart(NamedTuple):
    """The chart with a title, as a reader sees it."""

    tab: object
    title: str

    @property
    def plot(self):
        return f".plot[aria-label='{self.title} by step']"

    @property
    def card(self):
        return f"figure:has({self.plot})"

    def places(self, steps, first, last):
        """Where these steps lie, at half height, if the axis runs from `first` to `last`."""
        box = self.tab.box(self.plot)
        axis = self.tab.each(f"{self.plot} .grid", "[node.x1.baseVal.value, node.x2.baseVal.value]")[0]
        step_width = (axis[1] - axis[0]) / (last - first)
        return [(box["left"] + axis[0] + (step - first) * step_width, box["top"] + 70) for step in steps]

    def tip(self):
        """The step and the values that are visible."""
        return self.tab.each(f"{self.plot} .tip b", "node.checkVisibility() && node.textContent")

    def record_tips(self):
        """Note from now on what the tip shows after each move of a pointer. `tab.run("tips")` gives the notes."""
        note = "() => tips.push([...node.querySelectorAll('.tip b')].map((b) => b.textContent))"
        self.tab.one(self.plot, f"(window.tips = [], node.addEventListener('pointermove', {note}))")


def shown_steps(tab):
    return tab.each(".range input", "Number(node.value)")


def test_curves_show_the_values(tab, tmp_path):
    assert omni("report", stored_run(train__reward=[0.0, 1.0, 0.25])) == 0
    tab.open(tmp_path / "run/report.html")
    path = tab.one("path.line", "node.getAttribute('d')")
    low, high, quarter = (float(point.split(",")[1]) for point in path[1:].split("L"))
    assert high < low
    assert (quarter - low) / (high - low) == pytest.approx(0.25, abs=0.01)
    chart = Chart(tab, "Reward")
    tab.hover(*chart.places([3], 0, 3))
    assert chart.tip() == ["Step 3", "0.25"]
    tab.hover((1, 1))
    assert chart.tip() == []


@pytest.mark.parametrize("steps", [2000, 10_000])
def test_a_spike_of_one_step_is_drawn_named_and_found_by_hovering(tab, page, steps):
    tab.open(page(str(steps)))
    chart = Chart(tab, "Gradient norm")
    assert tab.each(f"{chart.card} .extremes > span") == ["Max 9.5 at step 1,237", "Min 0.05 at step 1,501"]
    axis_height = 138  # for the values from 0 to 10
    assert tab.one(f"{chart.plot} .raw", "node.getBBox().height") == pytest.approx(0.945 * axis_height, abs=0.5)
    for step, value in ((SPIKE, "9.5"), (SMALL_SPIKE, "3"), (DIP, "0.05")):
        ((x, middle),) = chart.places([step], 0, steps)
        height = middle + 76 - float(value) / 10 * axis_height
        tab.hover((x + 2, height))
        assert chart.tip() == [f"Step {step:,}", value]


@pytest.mark.parametrize("steps", [2000, 10_000])
def test_every_held_out_point_is_found_by_hovering(tab, page, steps):
    tab.open(page(str(steps)))
    chart = Chart(tab, "Accuracy")
    validated = range(0, steps + 1, steps // 20)
    chart.record_tips()
    tab.hover(*((x + 2, y) for x, y in chart.places(validated, 0, steps)))
    tips = {tip[0]: tip[-1] for tip in tab.run("tips")}
    assert tips == {f"Step {step:,}": f"{25 + 50 * step / steps:g}%" for step in validated}


def test_dragging_the_mouse_zooms_all_charts_and_the_buttons_undo_it(tab, page):
    tab.open(page("2000"))
    chart = Chart(tab, "Gradient norm")
    tab.drag(*chart.places([500, 600, 800], 0, 2000))
    assert shown_steps(tab) == [pytest.approx(500, abs=10), pytest.approx(800, abs=10)]
    assert tab.each(f"{chart.card} .extremes > span")[0] == f"Max 3 at step {SMALL_SPIKE}"
    assert "600" in tab.each(f"{Chart(tab, 'Accuracy').plot} text.step")
    tab.click("[aria-label='All steps']")
    assert shown_steps(tab) == [0, 2000]


def test_any_step_of_a_long_run_can_be_read_after_zooming(tab, page):
    tab.open(page("10000"))
    tab.type("[aria-label='First step']", "9990" + ENTER)
    chart = Chart(tab, "Gradient norm")
    tab.hover(*chart.places([9993], 9990, 10_000))
    assert chart.tip()[0] == "Step 9,993"
    assert tab.each(".raw") == []  # so few steps need no running mean


def test_a_chart_takes_the_focus_and_is_read_with_keys(tab, page):
    tab.open(page("2000"))
    tab.focus("select[aria-label=Lines]")
    tab.press(TAB)
    accuracy = Chart(tab, "Accuracy")
    assert tab.has_focus(accuracy.plot)
    tab.press(LEFT, LEFT, holding=SHIFT)
    assert (accuracy.tip()[0], accuracy.tip()[-1]) == ("Step 1,800", "70%")
    spoken = tab.one(accuracy.plot, "node.getAttribute('aria-valuetext')")
    assert re.fullmatch(r"Step 1,800: training [\d.]+%; held-out 70%", spoken)

    tab.press(TAB)
    norm = Chart(tab, "Gradient norm")
    assert accuracy.tip() == []
    for keys, step in (("h", SPIKE), (RIGHT, SPIKE + 1), ("l", DIP), (HOME + LEFT, 1), (END + LEFT, 1999)):
        tab.press(*keys)
        assert norm.tip()[0] == f"Step {step:,}"
    tab.press(*"h++")
    assert shown_steps(tab) == [1175, 1300]
    assert tab.has_focus(norm.plot)
    assert norm.tip() == ["Step 1,237", "9.5"]
    tab.press("0", ESCAPE)
    assert (shown_steps(tab), norm.tip()) == ([0, 2000], [])


def test_dragging_a_finger_shows_values_and_leaves_the_last(tab, page):
    tab.open(page("45"), width=390)
    chart = Chart(tab, "Reward")
    chart.record_tips()
    tab.drag(*chart.places([5, 15, 25, 35], 0, 45), kind="touch")
    assert tab.run("tips")[-3:] == [["Step 15", "0.3"], ["Step 25", "0.5"], ["Step 35", "0.7"]]
    assert chart.tip() == ["Step 35", "0.7"]
    assert shown_steps(tab) == [0, 45]


def test_a_finger_finds_a_spike_and_zooms_in_on_it(tab, page):
    tab.open(page("2000"), width=390)
    chart = Chart(tab, "Gradient norm")
    tab.drag(*chart.places([SPIKE + 40], 0, 2000), kind="touch")
    assert chart.tip() == ["Step 1,237", "9.5"]
    tab.click("[aria-label='Zoom in']", kind="touch")
    tab.wait_until("location.hash.includes('from')")
    assert shown_steps(tab) == [SPIKE - 250, SPIKE + 250]


def test_the_lines_of_a_long_and_a_short_run_are_drawn_alike_and_labelled(tab, page):
    tab.open(page("45", "15"))
    chart = Chart(tab, "Reward")
    assert tab.each(f"{chart.plot} path", "node.getAttribute('class')") == ["raw", "line"] * 2
    assert "running mean of 3 steps" in tab.one(f"{chart.card} .legend")
    tab.choose("select[aria-label=Lines]", "Raw")
    assert tab.each(f"{chart.plot} path", "node.getAttribute('class')") == ["line"] * 2
    assert tab.each(f"{chart.card} .legend > span") == ["45", "15"]


@pytest.mark.parametrize("width", [390, 1280])
@pytest.mark.parametrize("fragment", ["", "#from=9900"])
def test_axis_labels_are_neither_clipped_nor_on_each_other(tab, page, width, fragment):
    tab.open(page("10000"), width=width, fragment=fragment)
    plot = Chart(tab, "Gradient norm").plot
    assert tab.each(f"{plot} text.step")[-1] == "10,000"
    frame = tab.box(f"{plot} svg")
    labels = tab.each(f"{plot} text.step", "node.getBoundingClientRect()")
    edges = [frame["left"], *(label[side] for label in labels for side in ("left", "right")), frame["right"]]
    assert edges == sorted(edges)
    assert min(tab.each(".plot text", "node.getBBox().x")) >= 0


def test_metrics_are_found_by_plain_words(tab, page):
    tab.open(page("45"))
    tab.click("#curves summary")
    tab.wait_until("document.querySelector('#curves details .plot svg')")
    searches = {
        "gradient norm": "train/grad_norm",
        " Norm  grad ": "train/grad_norm",
        "train/grad_n": "train/grad_norm",
        "held out": "val/accuracy",
        "validation": "val/accuracy",
        "time per step": "time/step",
        "lr": "train/learning_rate",
        "cut off": "train/truncated_response_fraction",
    }
    for words, metric in searches.items():
        tab.type("#curves input[type=search]", words)
        assert tab.each("#curves details figure:has(svg) h3") == [metric]
        assert tab.one("#curves .count") == "1 of 7 metrics matches."
    tab.type("#curves input[type=search]", "zebra")
    assert tab.one("#curves .count") == "No metric matches."


def test_every_one_of_many_metrics_can_be_reached(tab, tmp_path):
    assert omni("report", stored_run(**{f"mine__{index}": [index] for index in range(70)})) == 0
    tab.open(tmp_path / "run/report.html", fragment="#metrics=open")
    assert "The first 60" in tab.one("#curves .count")
    tab.click("#curves details > button")
    assert tab.each("#curves details h3")[-1] == "mine/69"
    assert tab.has_focus(Chart(tab, "mine/59").plot)
