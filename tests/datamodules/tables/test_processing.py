"""A wholly new data set, from a file outside the package."""

import re
from pathlib import Path

import pytest

from omni.modules import OmniError
from tests.datamodules.samples import opened, questions, reward, write
from tests.helpers import ROOT, write_jsonl

PROCESSORS = """
import PIL.Image

def drawn(row):
    shape = {"images": [PIL.Image.new("RGB", (row["Size"], 4))]} if row["Size"] > 1 else {}
    return {"text": "How wide?", "answer": row["Size"], **shape}

def picky(row):
    return {"question": "?", "answer": 1 / (row["Size"] - 2), "id": "x"}

def typo(row):
    return row["sise"]

def forgetful(row):
    row["question"] = "?"

def grows(row):
    row["tags"].append("seen")
    return {"question": "?", "answer": len(row["tags"])}

def listing(row):
    return [row]
"""


@pytest.fixture
def sizes():
    write("mine.py", PROCESSORS)
    return write_jsonl("sizes.jsonl", [{"Size": size} for size in (1, 2, 3)])


def test_the_manuals_processor_works():
    (code,) = re.findall(r"```python\n(# gsm8k\.py.*?)```", (ROOT / "docs/data.md").read_text(), re.DOTALL)
    write("gsm8k.py", code)
    rows = [{"question": "Unsolved", "answer": "?"}, {"question": "600 * 2?", "answer": "Double it.\n#### 1,200"}]
    (prompt,) = opened(write_jsonl("train.jsonl", rows), processor="gsm8k.py:process")
    assert (prompt.id, questions([prompt]), prompt.answer) == ("train.jsonl line 2", ["600 * 2?"], "1200")
    assert reward(prompt, "\\boxed{1200}") == 1


@pytest.mark.parametrize("name", ["mine.py:drawn", "mine.drawn", "mine:drawn"])
def test_the_mapping_applies_to_what_the_processor_returns(sizes, monkeypatch, name):
    if ".py" not in name:
        monkeypatch.syspath_prepend(Path.cwd())
    prompts = opened(sizes, processor=name, columns={"question": "text"})
    assert [[image.size() for image in prompt.images] for prompt in prompts] == [[], [(2, 4)], [(3, 4)]]
    assert prompts[2].row == {"question": "How wide?", "answer": 3, "images": [None]}


def test_a_processor_may_change_the_row_that_it_gets(sizes):
    assert opened(write_jsonl("tags.jsonl", [{"tags": []}]), processor="mine.py:grows")[0].answer == "1"


def test_a_mapped_header_is_found_below_a_title():
    path = write("rows.csv", "Quiz, week 3\nFrage;Lösung\nWie viele?;1,5\n")
    (prompt,) = opened(path, columns={"question": "Frage", "answer": "Lösung"})
    assert (prompt.id, questions([prompt]), prompt.answer) == ("rows.csv line 3", ["Wie viele?"], "1,5")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"processor": "mine.py:picky"}, r"1 of the 3 rows.*\n.*line 2: the processor raised ZeroDivisionError"),
        ({"processor": "mine.py:typo"}, r"line 1: the processor raised KeyError: 'sise'.*mine\.py"),
        ({"processor": "mine.py:forgetful"}, "returns None for every row"),
        ({"processor": "mine.py:listing"}, "returned a list"),
        ({"processor": "mine.py:gone"}, "mine.py:gone"),
        ({"processor": "gone.py:drawn"}, "gone.py:drawn"),
        ({"columns": {"questoin": "Size"}}, "did you mean `question`"),
        ({"columns": {"question": "text"}}, "from `text`, but sizes.jsonl has only: size"),
        ({}, "fit no known layout"),
    ],
)
def test_mistakes_are_explained(sizes, settings, complaint):
    with pytest.raises(OmniError, match=complaint):
        opened(sizes, **settings)
