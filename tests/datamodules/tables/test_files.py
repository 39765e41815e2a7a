"""Which files a folder stands for, and in which order. A checkpoint's place in the data depends on both."""

from pathlib import Path

import pytest

from omni.datamodules.tables.files import data_files
from omni.datamodules.tables.paths import repair_backslashes
from omni.modules import OmniError
from tests.datamodules.samples import write


def resolved(names, card=None):
    for name in names.split():
        write(f"set/{name}", "")
    if card:
        write("set/README.md", card)
    return " ".join(str(path.relative_to("set")) for path in data_files("set", None, None, "train"))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("Train.csv Test.csv", "Train.csv"),
        ("train.jsonl old/train.jsonl", "train.jsonl"),
        ("train.jsonl train/a.png", "train.jsonl"),
        ("rows.jsonl annotations/a.json val2017/a.png", "rows.jsonl"),
        ("train/2.json train/10.json test/1.json", "train/10.json train/2.json"),
    ],
)
def test_without_a_card(names, expected):
    assert resolved(names) == expected


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("configs:\n- data_files: [b.csv, 'a*']", "b.csv a.csv"),
        ("configs:\n  config_name: 1\n  data_files: '*.csv'", "a.csv b.csv"),
        (
            "configs:\r\n- data_files:\r\n  - {split: train, path: [b.csv, a.csv]}\r\n  - {split: x, path: c.tsv}",
            "a.csv b.csv",
        ),
        ("configs:\n- data_files: [{split: train, path: b.csv}, {path: a.csv}]", "b.csv a.csv"),
    ],
)
def test_a_cards_entries_keep_their_order_and_each_ones_files_are_sorted(header, expected):
    """As the first release read them."""
    assert resolved("a.csv b.csv c.tsv", f"\ufeff---\n{header}\n---\nText") == expected


@pytest.mark.parametrize(
    "card",
    [
        "# Rows\nSee the configs.\n",
        "---\nA rule above the configs, and one below\n---\n",
        "---\nlicense: mit\n---\n",
        "---\nconfigs: [main]\n---\n",
    ],
)
def test_a_readme_without_configs_is_passed_over_in_silence(card, caplog):
    assert resolved("a.csv", card) == "a.csv"
    assert not caplog.text


@pytest.mark.parametrize(
    ("header", "complaint"),
    [
        ("configs: [", "is not YAML"),
        ("configs: [{data_files: [{split: train}]}]", "is not as the hub wants it"),
        ("configs: [{config_name: a}, {config_name: b}]", "has several subsets"),
        ("configs: [{data_files: ../*.csv}]", "no files for the split `train`"),
    ],
)
def test_a_card_that_is_unclear_is_refused(header, complaint):
    write("outside.csv", "")
    with pytest.raises(OmniError, match=complaint):
        resolved("a.csv", f"---\n{header}\n---\n")


def test_of_two_default_subsets_the_first_is_read_as_in_the_release():
    first = "{config_name: a, default: true, data_files: a.csv}"
    assert resolved("a.csv b.csv", f"---\nconfigs: [{first}, {{data_files: b.csv}}]\n---\n") == "a.csv"


def test_backslashes_are_repaired_unless_the_file_has_them_in_its_name():
    write("set/a\\b.csv", "")
    assert repair_backslashes("a\\b.csv") == "a/b.csv"
    assert repair_backslashes("a\\b.csv", Path("set")) == "a\\b.csv"
