"""The task of the demo with a tool. Its learning is measured in docs/results.md."""

from collections import Counter
from pathlib import Path

import pytest

from omni.app.commands import run
from omni.datamodules import PromptDataModule, ToolError
from omni.datamodules.generated.cards import Elsewhere, zoom
from omni.datamodules.generated.scenes import COLORS
from tests.helpers import read_jsonl


def prompts(name, count):
    data = PromptDataModule(name, tools=[zoom], val_fraction=0, shuffle=False)
    return [prompt for prompt, _ in zip(data.prompts(), range(count), strict=False)]


def asked_color(prompt):
    return next(color for color in COLORS if color in prompt.messages[0].parts[-1])


def inside(crop):
    """The white patch with its digit, without the card's colour around it."""
    return crop.crop((48, 48, 208, 208)).tobytes()


def test_the_card_that_is_asked_about_shows_the_answer():
    seen = {(prompt.answer, inside(zoom(asked_color(prompt), prompt))) for prompt in prompts("builtin:cards", 40)}
    assert len(seen) == len({answer for answer, _ in seen}) == len({pixels for _, pixels in seen}) == 10


def test_a_card_of_another_color_is_refused():
    with pytest.raises(ToolError, match="red, green, blue, yellow"):
        zoom("purple", prompts("builtin:cards", 1)[0])


def test_the_supervised_rows_zoom_on_any_card_and_tell_what_the_tool_shows():
    is_asked = Counter()
    for prompt in prompts("builtin:card-zooms", 24):
        _, turn, result = prompt.messages
        color = turn.calls[0].arguments["color"]
        assert result.parts[0].load().tobytes() == zoom(color, prompt).tobytes()
        assert prompt.answer == str(prompt.images[0].digits[color])
        is_asked[color == asked_color(prompt)] += 1
    assert 0 < is_asked[True] < is_asked[False]


def test_the_control_shows_the_cards_of_other_scenes():
    control = Elsewhere()
    same = 0
    for seed, prompt in enumerate(prompts("builtin:cards", 12)):
        control.reset(seed)
        same += control.zoom("red").tobytes() == zoom("red", prompt).tobytes()
    assert same <= 4


@pytest.mark.slow
def test_both_stages_of_the_demo_run_on_the_tiny_model():
    small = "--config tiny.yaml --trainer.max_steps 1 --data.prompts_per_step 2 --data.max_val_prompts 2"
    assert run(f"fit --config tools-demo-start.yaml {small} --trainer.default_root_dir start".split()) == 0
    assert run(["export", "start", "model"]) == 0
    rest = "--model.name_or_path model --trainer.default_root_dir run"
    assert run(f"fit --config tools-demo.yaml {small} {rest}".split()) == 0
    assert any("train/turns" in record for record in read_jsonl(Path("run/metrics.jsonl")))
