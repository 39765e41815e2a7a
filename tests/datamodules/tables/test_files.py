"""Which files a folder stands for, and in which order. A checkpoint's place in the data depends on both."""

import re
from pathlib import Path

import pytest

from omni.datamodules.media.audio import AudioFile
from omni.datamodules.media.video import VideoFile
from omni.datamodules.tables.files import data_files
from omni.datamodules.tables.paths import repair_backslashes
from omni.modules import OmniError
from tests.datamodules.samples import contents, opened, write, write_parquet
from tests.helpers import picture
from tests.recordings import movie, recording, tone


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
        ("rows_v2_0.csv rows_v2_1.csv", "rows_v2_0.csv rows_v2_1.csv"),
        ("nov1.csv nov2.csv", "nov1.csv nov2.csv"),
        ("cache.arrow train/rows.csv", "train/rows.csv"),
        ("train/data-0.arrow test/data-0.arrow", "train/data-0.arrow"),
        ("metadata.jsonl train/a.png", "metadata.jsonl"),
        ("train/metadata.parquet train/a.wav test/metadata.parquet", "train/metadata.parquet"),
        ("Train/metadata.csv test/metadata.csv", "Train/metadata.csv"),
        ("clips/metadata.csv clips/a.mp4", "clips/metadata.csv"),
    ],
)
def test_without_a_card(names, expected):
    assert resolved(names) == expected


@pytest.mark.parametrize(
    "names",
    [
        ("rows_v1.jsonl", "rows_v2.jsonl"),
        ("rows-V1.0.csv", "rows-V1.1.csv"),
        ("rows version 1.csv", "rows version 2.csv"),
        ("rows (1).csv", "rows (2).csv"),
        ("train-0-of-1.parquet", "train-0-of-2.parquet"),
    ],
)
def test_versions_and_copies_are_not_shards(names):
    for name in names:
        write(f"set/{name}", "")
    with pytest.raises(OmniError, match="several data files"):
        data_files("set", None, None, "train")


def test_a_media_folders_training_rows_do_not_stand_in_for_a_split_of_another_name():
    resolved("train/metadata.csv eval/metadata.csv")
    with pytest.raises(OmniError, match=r"only for: train, eval\. .* set `split`"):
        data_files("set", None, None, "validation")
    assert data_files("set", None, "eval", "validation") == [Path("set/eval/metadata.csv")]


def test_media_without_rows_are_refused_with_what_to_write():
    write("set/train/cats/a.png", picture()._data)
    with pytest.raises(OmniError, match=r"Write metadata\.csv there") as caught:
        opened("set")
    write("set/metadata.csv", "\n".join(re.findall("`(.*?)`", str(caught.value))))
    (prompt,) = opened("set")
    assert (prompt.images[0].size(), prompt.answer) == ((96, 64), "a cat")


@pytest.mark.parametrize("path", ["hub/someone/media", "someone/media"])
def test_a_media_folder_has_a_metadata_file_in_each_split(hub, path):
    write("hub/someone/media/train/a.wav", recording([tone(0.1)]))
    write("hub/someone/media/train/metadata.jsonl", '{"file_name": "a.wav", "question": "?", "answer": 1}')
    write("hub/someone/media/val/a.mp4", movie(2))
    write_parquet("hub/someone/media/val/metadata.parquet", [{"file_name": "a.mp4", "question": "?", "answer": 1}])
    assert contents(opened(path)[0]) == [("user", AudioFile, "?")]
    assert contents(opened(path, "validation")[0]) == [("user", VideoFile, "?")]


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
