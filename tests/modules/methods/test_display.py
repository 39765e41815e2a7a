"""What a run shows: under a stock Trainer, on a terminal, and in a log file."""

import io
import re
import subprocess
import sys
import threading

import pytest
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelSummary, TQDMProgressBar

from omni.datamodules import PromptDataModule, RewardSettings
from omni.modules import GRPO, SFT, Progress, RolloutSettings
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.methods.display import screen, texts
from omni.modules.types.rollouts import Encoded, Group, Step
from tests.app.episodes import MARKUP, rollouts
from tests.helpers import Recorder, prompt, question, random_ids, wait_until, write_jsonl

SCRIPT = """
from lightning import Trainer
from omni.datamodules import PromptDataModule
from omni.modules import GRPO, RolloutSettings

trainer = Trainer(max_steps=2)
module = GRPO("builtin:tiny-omni", rollout=RolloutSettings(max_new_tokens=8))
trainer.fit(module, PromptDataModule("builtin:colors", rewards=lambda response: len(response) % 2, max_val_prompts=64))
"""
FIGURES = r"reward \d\.\d{3}, accuracy \d\.\d{3}, length \d+, cut off \d+%"


class Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


def varying(response, answer):
    return sum(response.encode()) % 3 / 2


def fit(path, kind=GRPO, steps=2, **trainer):
    rows = write_jsonl("rows.jsonl", [{"question": f"Say \x1b[2J{n}.", "answer": str(n)} for n in range(4)])
    rewards = [RewardSettings(f"{__name__}.varying", workers=0)]
    data = PromptDataModule(rows, rows, prompts_per_step=2, rewards=rewards)
    module = SFT(path) if kind is SFT else kind(path, rollout=RolloutSettings(group_size=4, max_new_tokens=5))
    Trainer(max_steps=steps, logger=False, enable_checkpointing=False, **trainer).fit(module, data)
    return module


@pytest.mark.slow
def test_a_stock_trainer_prints_the_figures_and_nothing_else():
    output = subprocess.run([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    lines = [line for line in output.stdout.splitlines() if line.strip() and "Loading weights" not in line]
    starts = ["Validating before", "validation at step 0: ", "step 1/2, ", "step 2/2, ", "validation at step 2: "]
    assert len(lines) == len(starts), output.stdout
    assert all(map(str.startswith, lines, starts))
    assert all(re.search(FIGURES, line) for line in lines[1:])


def test_a_log_has_each_steps_own_figures_and_the_responses_that_were_asked_for(checkpoint, capsys):
    recorder = Recorder()
    fit(checkpoint("llama"), callbacks=[Progress(completions=2), recorder])
    output = capsys.readouterr().out
    assert "\r" not in output
    assert "\x1b" not in output
    steps = re.split(r"^step \d/2, ", output, flags=re.MULTILINE)[1:]
    for shown, step, metrics in zip(steps, recorder.steps, recorder.metrics, strict=True):
        assert f"reward {metrics['train/reward']:.3f}" in shown.splitlines()[0]
        assert f"length {metrics['train/response_length']:.0f}" in shown
        assert f"cut off {metrics['train/truncated_response_fraction']:.0%}" in shown
        assert shown.count("    > Say \\x1b[2J") == 2
        for group in step.groups:
            assert f"{group.prompt.id}: reward {group.rollouts[0].score.reward:.3f}" in shown


def test_an_episode_is_shown_turn_by_turn():
    step = Step(None, 1)
    step.groups = [Group(prompt(question()), Encoded.of_tokens(random_ids(3)), tuple(rollouts()))]
    answered, _, masked = texts.completions(step, 3)
    assert answered.splitlines() == [
        "  row: reward 1.000, ended: answer",
        "    > What is shown?You have three looks.",
        "    | Closer.",
        f"    > A crop {MARKUP}[media] ",
        "    > [media] ",
        "    | It is red.",
    ]
    assert masked.startswith("  row: not graded: zoom raised KeyError, ended: fault")


@pytest.mark.parametrize("output", [Terminal, io.StringIO], ids=["terminal", "log"])
def test_a_long_phase_shows_how_far_it_has_come(checkpoint, monkeypatch, output):
    """The run waits within each phase until the screen has shown it."""
    stream = output()
    monkeypatch.setattr(sys, "stdout", stream)
    monkeypatch.setattr(screen, "_REDRAW_SECONDS", 0.01)
    monkeypatch.setattr(screen, "_LOG_SECONDS", 0)
    expected = iter(["validation: generating, 4/4 prompts", "step 1: generating, 2/2 prompts", ""])

    class Slow(TorchEngine):
        def generate(self, *arguments):
            rollouts = super().generate(*arguments)
            text = next(expected)
            wait_until(lambda: text in stream.getvalue())
            return rollouts

    class Waiting(GRPO):
        def start_engine(self):
            return Slow(self.policy)

        def on_before_backward(self, loss):
            wait_until(lambda: "step 1: training, pass 1, 00:" in stream.getvalue())

    fit(checkpoint("llama"), Waiting, steps=1)
    assert re.search(rf"step 1/1.* left, {FIGURES}[^\n]*\n", stream.getvalue())
    assert "progress" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("width", [60, 80, 120])
def test_a_narrow_bar_keeps_the_figures(width):
    progress = Progress()
    progress._total = 200
    progress._figures = "reward 0.391, accuracy 0.391, length 143, cut off 6%"
    line = progress._bar(width)
    assert len(line) <= width
    assert line.endswith(progress._figures)
    assert ("|" in line, "left" in line) == (width == 120, width >= 80)


def test_a_finished_trainer_says_why_it_trains_no_more(checkpoint, caplog):
    module = fit(checkpoint("llama"), SFT, steps=1)
    assert "already" not in caplog.text
    module.trainer.fit(module, module.trainer.datamodule)
    assert "has made its 1 steps already" in caplog.text


def test_a_failure_ends_the_drawing(checkpoint):
    class Failing(Callback):
        def on_before_backward(self, *arguments):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fit(checkpoint("llama"), callbacks=[Failing()])
    assert "progress" not in [thread.name for thread in threading.enumerate()]


def test_supervised_training_shows_its_loss_and_why_it_stopped_early(checkpoint, capsys):
    stopping = EarlyStopping("val/loss", min_delta=10, patience=1)
    fit(checkpoint("llama"), SFT, steps=9, val_check_interval=1, callbacks=[stopping])
    output = capsys.readouterr().out
    assert re.search(r"step 1/9, .* loss \d", output)
    assert re.search(r"Stopped early at step 2 of 9.*val/loss did not improve", output)


def test_a_bar_or_a_table_of_the_users_own_stays_and_none_is_forced_on_them(checkpoint, capsys):
    own = [TQDMProgressBar(refresh_rate=2), ModelSummary(max_depth=2)]
    kept = fit(checkpoint("llama"), steps=1, callbacks=list(own)).trainer.callbacks
    assert all(callback in kept for callback in own)
    assert "reward=" in capsys.readouterr().out
    fit(checkpoint("llama"), steps=1, enable_progress_bar=False)
    assert not capsys.readouterr().out
