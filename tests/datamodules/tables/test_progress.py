"""A long pass over rows shows how far it has come, on a clock that the tests move."""

import io
import itertools
import json
import sys

import pytest
from lightning.pytorch.utilities import rank_zero_only

from omni.datamodules import DatasetSettings
from omni.datamodules.tables import progress
from tests.datamodules.samples import ready, rows, write, write_parquet

ROWS = [{"question": f"{n} + 1?", "answer": n + 1} for n in range(1100)]


@pytest.fixture(autouse=True)
def _no_earlier_lines(monkeypatch):
    monkeypatch.setattr(progress, "_pause_of_files", progress._Pause())


@pytest.fixture
def clock(monkeypatch):
    """Each look at it takes this many seconds."""
    return lambda seconds: monkeypatch.setattr(progress, "monotonic", itertools.count(0, seconds).__next__)


def test_a_log_gets_a_first_line_soon_and_then_rare_ones(clock, capsys):
    clock(1)
    assert list(progress.with_progress(range(70), "Reading")) == list(range(70))
    assert capsys.readouterr().err == "".join(f"Reading: {done} of 70 rows\n" for done in (2, 32, 62))


def test_a_short_pass_shows_nothing(clock, capsys):
    clock(1e-4)
    ready(ROWS)
    assert capsys.readouterr().err == ""


def test_many_shards_share_their_lines(clock, capsys):
    clock(1)
    for _ in range(20):
        list(progress.with_progress(range(4), "Parsing", of_a_file=True))
    assert len(capsys.readouterr().err.splitlines()) == 4


@pytest.mark.parametrize(
    ("train", "titles"),
    [
        (lambda: ROWS, {"Copying data.train", "Reading train"}),
        (lambda: DatasetSettings(ROWS, processor=dict), {"Processing data.train"}),
        (lambda: [*ROWS, ROWS[0] | {"note": "rare"}], {"Finding the columns"}),
        (lambda: rows("sums", 1100), {"Parsing sums.jsonl", "Checking sums.jsonl", "Reading sums"}),
        (lambda: write("sums.json", json.dumps(ROWS)), {"Checking sums.json"}),
        (lambda: write("sums.csv", "question,answer\n" + "a,1\n" * 50), {"Parsing sums.csv"}),
        (lambda: write_parquet("sums.parquet", ROWS), {"Unpacking sums.parquet"}),
    ],
)
def test_each_long_pass_of_a_start_is_shown(train, titles, clock, capsys):
    clock(31)
    ready(train())
    assert titles <= {line.partition(":")[0] for line in capsys.readouterr().err.splitlines()}


def test_other_ranks_are_silent(clock, capsys, monkeypatch):
    clock(1)
    monkeypatch.setattr(rank_zero_only, "rank", 1)
    ready(ROWS)
    ready(rows("sums", 1100))
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("delay", "is_shown"), [(0, True), (3600, False)])
def test_a_terminal_gets_a_bar_after_the_delay(delay, is_shown, monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    ready(ROWS)
    assert ("\rReading train:   0%|" in terminal.getvalue()) == is_shown
    assert "\n" not in terminal.getvalue()
