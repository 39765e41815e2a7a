"""Parquet and Arrow files, whose values must come out as they were meant."""

import copy
import os
import pickle
import random
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import datasets
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from omni.datamodules.tables.files import data_files
from omni.datamodules.tables.formats import typed_files
from omni.datamodules.tables.table import Table
from omni.modules import OmniError
from tests.datamodules.samples import opened, questions, turn, write, write_parquet
from tests.helpers import picture

ANIMAL = datasets.ClassLabel(names=["cat", "dog"])


def table_of(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), "rows.parquet")
    return Table([Path("rows.parquet")])


def column(table, name="answer"):
    return [table.row(index)[name] for index in range(len(table))]


@pytest.mark.parametrize(
    ("values", "kind", "texts"),
    [
        ([0.1, 2.7, 3, -0.0, 16777216], pyarrow.float32(), "0.1 2.7 3 0 16777216"),
        ([0.1, 2.7], pyarrow.float16(), "0.1 2.7"),
        ([0.00001, 1e23, 0.1 + 0.2, 100], pyarrow.float64(), f"0.00001 1{'0' * 23} 0.30000000000000004 100"),
        ([Decimal("0.0000001"), Decimal(0)], pyarrow.decimal128(9, 7), "0.0000001 0.0000000"),
        ([date(2024, 3, 4)], pyarrow.date32(), "2024-03-04"),
        ([datetime(2024, 3, 4), datetime(2024, 3, 4, 5)], pyarrow.timestamp("ns"), "2024-03-04 2024-03-04 05:00:00"),
    ],
)
def test_values_print_as_written_however_deep_they_lie_and_far_they_travel(values, kind, texts):
    flat = pyarrow.array(values, kind)
    listed = pyarrow.ListArray.from_arrays(list(range(len(flat) + 1)), flat)
    table = table_of(answer=flat, deep=pyarrow.StructArray.from_arrays([listed], ["choices"]))
    found = column(table)
    nested = [cell["choices"][0] for cell in column(table, "deep")]
    for cells in (found, nested, copy.deepcopy(found), pickle.loads(pickle.dumps(found))):
        assert " ".join(map(str, cells)) == " ".join(f"{cell}" for cell in cells) == texts
        assert cells == values


def test_missing_numbers_stay_missing():
    empty, not_a_number = column(table_of(answer=pyarrow.array([None, float("nan")], pyarrow.float32())))
    assert empty is None
    assert not_a_number != not_a_number


def test_a_class_label_prints_as_its_name_and_is_still_its_number():
    features = datasets.Features(question=datasets.Value("string"), answer=ANIMAL, all=datasets.List(ANIMAL))
    columns = {"question": ["?"] * 3, "answer": [1, 0, -1], "all": [[0, 1]] * 3}
    datasets.Dataset.from_dict(columns, features).to_parquet("rows.parquet")
    table = Table([Path("rows.parquet")])
    labels = pickle.loads(pickle.dumps(copy.deepcopy(column(table))))
    assert labels == [1, 0, -1]
    assert list(map(str, labels)) == ["dog", "cat", ""]
    assert list(map(str, table.row(0)["all"])) == ["cat", "dog"]
    with pytest.raises(OmniError, match=r"row 3: .*`answer` is empty"):
        opened("rows.parquet")


def test_values_of_mixed_types_are_not_left_as_json():
    chat = [turn("system", "Be brief."), turn("user", [{"type": "text", "text": "Why?"}])]
    rows = [{"messages": chat, "answer": answer, "extra": answer} for answer in ("no", 2)]
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet("rows.parquet")
    assert Table([Path("rows.parquet")]).row(0) == {"messages": chat, "answer": "no", "extra": '"no"'}


def test_each_shard_keeps_its_own_types():
    for number, answer in enumerate([1, "007", "1.50"]):
        write_parquet(f"set/part-{number}.parquet", [{"question": "?", "answer": answer}])
    assert [prompt.answer for prompt in opened("set")] == ["1", "007", "1.50"]


def test_the_same_column_twice_is_refused_if_it_is_read_and_else_doubted():
    with pytest.raises(OmniError, match=r"same column twice \(`answer`\)"):
        table_of(answer=[1], Answer=[2])
    table = table_of(Answer=[1], note=[1], Note=[2])
    assert "same column twice (`note`)" in table.doubts[0][1]
    assert table.names == {"answer": "Answer", "note": "note"}


def test_a_replaced_file_is_read_anew_though_its_name_size_and_time_are_the_same():
    path = Path("a::b [1].parquet")
    for answer in "12":
        os.utime(write_parquet(path, [{"answer": answer}]), (1, 1))
        assert column(Table([path])) == [answer]


def test_a_cache_that_cannot_be_written_is_named(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", write("a-file", ""))
    with pytest.raises(OmniError, match="set HF_DATASETS_CACHE"):
        table_of(answer=[1])


def test_rows_in_order_are_made_in_bounded_blocks_and_others_singly(monkeypatch):
    monkeypatch.setattr(typed_files, "MAX_BLOCK_BYTES", 10_000)
    blocks = []
    read = typed_files.TypedRows._read
    monkeypatch.setattr(typed_files.TypedRows, "_read", lambda *given: blocks.append(read(*given)) or blocks[-1])
    table = table_of(answer=range(3000), image=[b"x" * 100] * 3000)
    assert column(table) == list(range(3000))
    assert len(blocks) < 100
    assert max(map(len, blocks)) <= 100
    blocks.clear()
    jumps = random.Random(0).sample(range(0, 2000, 10), 50)
    assert [table.row(index)["answer"] for index in jumps] == jumps
    assert list(map(len, blocks)) == [1] * 50
    assert len(sent := pickle.dumps(table)) < 2000
    assert pickle.loads(sent).row(2999)["answer"] == 2999


def test_a_damaged_value_spoils_only_its_own_row():
    texts = pyarrow.array([b"a", b"b", b"\xff", b"d"]).view(pyarrow.string())
    table = table_of(answer=texts)
    assert [table.row(index)["answer"] for index in (0, 1, 3)] == ["a", "b", "d"]
    with pytest.raises(OmniError, match="damaged"):
        table.row(2)


def animals(*texts):
    features = datasets.Features(question=datasets.Value("string"), answer=ANIMAL, image=datasets.Image())
    return datasets.Dataset.from_list(
        [{"question": text, "answer": 1, "image": picture().load()} for text in texts], features
    )


def test_a_saved_data_set_is_its_listed_shards_with_their_pictures_and_labels():
    animals("old").save_to_disk("set")
    animals("a", "b", "c").save_to_disk("set", num_shards=2)
    datasets.load_from_disk("set").map(lambda row: {"question": "cached"})
    prompts = opened("set")
    assert [prompt.messages[-1].parts[-1] for prompt in prompts] == ["a", "b", "c"]
    assert {(prompt.answer, prompt.images[0].size()) for prompt in prompts} == {("dog", (96, 64))}
    assert len(opened("set/data-00001-of-00002.arrow")) == 1
    Path("set/data-00001-of-00002.arrow").unlink()
    with pytest.raises(OmniError, match=r"lacks data-00001-of-00002\.arrow"):
        opened("set")


@pytest.mark.parametrize("path", ["hub/someone/saved", "someone/saved"])
def test_the_splits_of_a_saved_dictionary_stay_apart(hub, path):
    names = ("train", "dev", "val", "hard")
    splits = {name: datasets.Dataset.from_list([{"question": name, "answer": 1}]) for name in names}
    datasets.DatasetDict(splits).save_to_disk("hub/someone/saved")
    assert questions(opened(path) + opened(path, "validation")) == ["train", "val"]
    assert [questions(opened(path, split=name))[0] for name in names] == list(names)
    with pytest.raises(OmniError, match="`test`, only for: train, dev, val, hard"):
        opened(path, split="test")


@pytest.mark.parametrize("state", ["{", '{"_data_files": 1}', '{"_data_files": [{"filename": "../outside.arrow"}]}'])
def test_a_saved_folder_with_a_wrong_list_is_refused(state):
    write("outside.arrow", "")
    write("set/state.json", state)
    with pytest.raises(OmniError, match=r"[Ss]ave it again"):
        data_files("set", None, None, "train")


def test_an_arrow_file_may_be_a_feather_file_but_not_anything_else():
    pyarrow.feather.write_feather(pyarrow.table({"question": ["?"], "answer": ["007"]}), "rows.arrow")
    assert opened(".")[0].answer == "007"
    with pytest.raises(OmniError, match=r"Cannot read .* as Arrow"):
        opened(write("rows.arrow", "question,answer\n"))
