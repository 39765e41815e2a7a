"""CSV and JSON files that parse, but not to the rows that were meant unless care is taken."""

import gzip
import json

import pandas
import pytest

from omni.datamodules.tables import table as tables
from omni.datamodules.tables.formats import text_files
from omni.datamodules.tables.table import Table
from omni.modules import OmniError
from tests.datamodules.samples import opened, turn, write

ROWS = [{"question": "a?", "answer": 1}, {"question": "b?", "answer": 2}]


def table_of(text, name="rows.csv"):
    return Table([write(name, text)])


def rows_of(table):
    """A bad row gives its cause."""
    rows = []
    for index in range(len(table)):
        try:
            rows.append(table.row(index))
        except OmniError as error:
            rows.append(f"{table.where(index)}: {error}")
    return rows


@pytest.mark.parametrize(
    "second",
    ["question,answer\nb?,2", "Answer, Question\n2,b?", '\ufeff"question","answer"\n"b?",2', "answer,,question\n2,,b?"],
)
def test_a_second_header_is_a_bad_row_and_the_rows_below_follow_it(second):
    table = table_of(f"question,answer\na?,1\n{second}\n")
    first, header, last = rows_of(table)
    assert [first, last] == ROWS
    assert header.startswith("rows.csv line 3: it is a second header")


def test_a_processor_may_drop_a_second_header_but_not_make_a_prompt_of_it():
    path = write("rows.csv", "question,answer\na?,1\nquestion,answer\nb?,2\n")
    write("mine.py", "def keep(row): return row\ndef drop(row): return None if row['answer'] == 'answer' else row")
    assert len(opened(path, processor="mine.py:drop")) == 2
    with pytest.raises(OmniError, match="second header"):
        opened(path, processor="mine.py:keep")


def test_names_within_a_quoted_text_are_no_header():
    assert len(table_of('question,note\n"Say one: a, question, answer, or",x\n')) == 1


def test_cells_that_equal_some_of_the_names_are_no_header():
    (row,) = rows_of(table_of("question,A,B,answer\nWhich vitamin?,A,B,answer\n"))
    assert row == {"question": "Which vitamin?", "a": "A", "b": "B", "answer": "answer"}


def test_a_title_with_one_column_name_is_not_the_header():
    assert rows_of(table_of("Answer,\nquestion,answer\na?,1\nb?,2\n")) == ROWS


@pytest.mark.parametrize(
    ("line", "question"),
    [
        ('1, "Red, or blue?", red', "Red, or blue?"),
        ('1, "Say ""red""", "red"', 'Say "red"'),
        ('1, "Red" is what?,red', ' "Red" is what?'),
        ('1," ""Red"", or?",red', ' "Red", or?'),
    ],
)
def test_a_space_may_stand_before_a_quote(line, question):
    rows = rows_of(table_of(f'"id", "question", "answer", "note"\n{line}\n'))
    assert rows == [{"id": 1, "question": question, "answer": "red"}]


@pytest.mark.parametrize("lines", ['1, "Red,\nor blue?", red', '1, "Red, or blue?" , red'])
def test_spaces_that_leave_the_cells_unclear_are_refused_with_advice_that_works(lines):
    with pytest.raises(OmniError, match=r"line 2 has a space before a quote.*Remove the spaces"):
        table_of(f"id,question,answer,note\n{lines}\n")
    mended = lines.replace(', "', ',"').replace('" ,', '",')
    assert len(table_of(f"id,question,answer,note\n{mended}\n")) == 1


def test_stray_quotes_that_fuse_rows_are_named_with_advice_that_works():
    text = 'question\tanswer\n"Open\t1\nb?\t2\nIs it 5"\t3\nd?\t4\n'
    fused, last = rows_of(table_of(text, "rows.tsv"))
    assert "joins lines 2 to 4" in fused
    assert last["answer"] == 4
    ((place, doubt),) = table_of(text.replace("\t", ",")).doubts
    assert place == "rows.csv line 4"
    assert "joins lines 2 to 4" in doubt
    mended = table_of(text.replace('"Open', '"""Open"').replace('Is it 5"', '"Is it 5"""'), "rows.tsv")
    assert [row["question"] for row in rows_of(mended)] == ['"Open', "b?", 'Is it 5"', "d?"]


@pytest.mark.parametrize(("name", "question"), [("a.tsv", "def f():\n\treturn 1"), ("a.csv", "Well, then\nwhat?")])
def test_a_text_of_several_lines_is_one_row(name, question):
    delimiter = "\t" if name == "a.tsv" else ","
    table = table_of(f'question{delimiter}answer\n"{question}"{delimiter}1\n', name)
    assert (rows_of(table), table.doubts) == ([{"question": question, "answer": 1}], [])


def test_spaces_around_a_number_do_not_make_it_a_text():
    rows = rows_of(table_of("question,margin,code\na, 0.50, 007\nb,2 ,1\nc, ,2\n"))
    assert [(row["margin"], row["code"]) for row in rows] == [(0.5, " 007"), (2, "1"), (" ", "2")]
    assert str(rows[0]["margin"]) == "0.50"


@pytest.mark.parametrize(
    ("delimiter", "cell", "doubt"),
    [
        (",", "1.23457E+11", "rounded"),
        (";", "1,23457E+11", "rounded"),
        (",", "04-Mar", "made a date"),
        (",", "Jan-20", "made a date"),
        (",", "3,14", "decimal comma"),
        (",", "0,125", "decimal comma"),
        (";", "1,234", "decimal comma"),
        (";", "1.234,5", "decimal comma"),
        (";", "1 234,5", "decimal comma"),
        *((",", cell, None) for cell in ("1,234", "1,234,567", "1e5", "6.02e23", "March", "1, 2", "3-4")),
    ],
)
def test_damage_by_a_spreadsheet_is_doubted_once_for_a_column(delimiter, cell, doubt):
    table = table_of(f"question{delimiter}answer\n?{delimiter}1\n" + f'?{delimiter}"{cell}"\n' * 3)
    assert str(table.row(1)["answer"]) == cell
    found = [(place, doubt in text, "2 more" in text) for place, text in table.doubts]
    assert found == [("rows.csv line 3", True, True)] * bool(doubt)


def test_doubts_are_few():
    assert len(table_of("question,answer\n" + '"a,1\nb",2\n' * 100).doubts) == tables.MAX_DOUBTS


def test_shards_that_repeat_each_other_are_doubted():
    contents = {"a-1.json": ROWS, "a-2.json": [{"question": "c?"}], "a-3.json": [*ROWS, {"question": "d?"}]}
    table = Table([write(name, json.dumps(rows)) for name, rows in contents.items()])
    ((place, doubt),) = table.doubts
    assert (place, table.where(3)) == ("a-3.json", "a-3.json row 1")
    assert "repeats rows of a-1.json" in doubt


def test_a_media_folders_splits_in_one_file_are_doubted():
    assert "folders train and test" in table_of("file_name\ntrain/a.png\ntest/b.png\n").doubts[0][1]
    assert not table_of("file_name\ntrain/a.png\ncats/b.png\n").doubts


@pytest.mark.parametrize("header_names", [tables.HEADER_NAMES, ()], ids=["known names", "for a processor"])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
def test_json_as_pandas_writes_it(orient, header_names):
    table = Table([write("rows.json", pandas.DataFrame(ROWS).to_json(orient=orient))], header_names)
    assert [{name: row[name] for name in ROWS[0]} for row in rows_of(table)] == ROWS


@pytest.mark.parametrize(
    "whole",
    [
        {"data": ROWS},
        {"version": 1, "licenses": [{"name": "MIT"}], "examples": ROWS},
        {"question": ["a?", "b?"], "answer": [1, 2]},
        {"question": {"x": "a?", "y": "b?"}, "answer": {"y": 2, "x": 1}},
    ],
)
def test_one_object_may_hold_all_rows(whole):
    assert rows_of(table_of(json.dumps(whole), "rows.json")) == ROWS


def test_the_keys_of_rows_are_their_ids_unless_they_have_their_own():
    rows = rows_of(table_of(json.dumps({"q7": ROWS[0], "q8": {"ID": 3, **ROWS[1]}}), "rows.json"))
    assert rows == [{"id": "q7", **ROWS[0]}, {"id": 3, **ROWS[1]}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [turn("user", "?"), turn("assistant", "!")], "images": ["a.png", "b.png"]},
        {"conversations": [{"from": "human", "value": "?"}]},
        {"question": "?", "data": [{"x": 1}], "history": [{"question": "?"}]},
        {"responses_create_params": {"input": "?"}, "agent_ref": {"name": "math"}},
    ],
)
def test_one_object_may_be_one_row(row):
    assert rows_of(table_of(json.dumps(row), "rows.json")) == [row]


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), r"several lists of rows \(train, test\)"),
        ("a.json", json.dumps({"question": ["a", "b"], "answer": [1]}), "columns of different lengths"),
        ("a.json", json.dumps({"columns": ["question"], "data": [[1, 2]]}), "one value for each"),
        ("a.csv", gzip.compress(b"question\n?\n"), r"end its name in \.gz"),
        ("a.csv", "question\n?\n".encode("utf-16-le"), "Save the file as UTF-8"),
        ("a.jsonl", json.dumps(ROWS[0]).encode("utf-16-be"), "Save the file as UTF-8"),
    ],
    ids=["splits", "ragged", "cells", "gzip", "UTF-16", "big-endian"],
)
def test_an_unclear_file_is_refused_with_the_cause(name, content, complaint):
    with pytest.raises(OmniError, match=complaint):
        table_of(content, name)


def test_a_gzip_bomb_is_refused_before_its_end_is_read(monkeypatch):
    monkeypatch.setattr(text_files, "RATIO_COUNTS_FROM_BYTES", 1 << 20)
    cut_off = gzip.compress(b" " * (16 << 20)) * 20 + b"damaged"
    with pytest.raises(OmniError, match="over 500 times its size"):
        table_of(cut_off, "rows.jsonl.gz")
