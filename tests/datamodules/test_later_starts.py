"""A large data set is read once. Later starts take it from the cache, and must find all that a new reading would."""

import errno
import json
import logging
import os
import shutil
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import pytest

from omni.datamodules import DatasetSettings, RewardSettings
from omni.datamodules.media import finding
from omni.datamodules.media.containers import MissingDecoder
from omni.datamodules.splits import census, workers
from omni.datamodules.tables import cache
from omni.datamodules.tables import table as tables
from omni.modules import OmniError
from tests.datamodules.samples import ready, validation, write, write_mmpr, write_parquet
from tests.helpers import picture, write_jsonl

COUNT = 60
OPTIONS = {"val_fraction": 0.2, "max_bad_fraction": 0.5}


@pytest.fixture(autouse=True)
def reads(monkeypatch):
    """Takes every data set for a large one. Its value counts the passes of this process over files and rows."""
    counts = Counter()
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").absolute())
    monkeypatch.setattr(tables, "CACHED_FROM_BYTES", 0)

    def count(owner, name, label):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: counts.update([label]) or original(*given))

    count(tables, "read_json", "files")
    count(tables, "read_csv", "files")
    count(tables.Table, "stored", "rows")
    count(census, "_read_part", "parts")
    count(finding, "sketch", "media")
    return counts


@pytest.fixture
def start(caplog):
    """Sets up a data module, and gives all that a run and its user get from it."""

    def outcome(train, **options):
        caplog.clear()
        try:
            with caplog.at_level(logging.INFO, "omni"):
                data = ready(train, **OPTIONS | options)
        except OmniError as error:
            return str(error)
        prompts = [*data.stream.take(len(data.stream)), *validation(data)]
        return {
            "prompts": [(p.id, p.fault, p.answer, repr(p.row), texts(p)) for p in prompts],
            "state": data.state_dict(),
            "log": [record.getMessage() for record in caplog.records if record.name != cache.log.name],
        }

    return outcome


@pytest.fixture
def uncached(start, monkeypatch):
    def outcome(train, **options):
        with monkeypatch.context() as patch:
            patch.setattr(tables, "CACHED_FROM_BYTES", 1 << 40)
            return start(train, **options)

    return outcome


def texts(prompt):
    return [part if isinstance(part, str) else part.name for message in prompt.messages for part in message.parts]


def pictured():
    """Rows with a picture each, among them a missing one, a doubtful answer, a list of answers and a repeat."""
    data = picture()._data
    for number in range(1, COUNT):
        write(f"set/pictures/{number}.png", data + bytes(number))
    rows = [{"id": f"r{n}", "question": "What?", "images": [f"pictures/{n}.png"], "answer": "x"} for n in range(COUNT)]
    rows[3]["answer"] = "#N/A"
    rows[4]["answer"] = '["a", "b"]'
    rows[5]["question"] = "<image> or <image>?"
    return [*rows, rows[6]]


def jsonl():
    return str(write_jsonl("set/rows.jsonl", pictured()))


def parquet():
    return str(write_parquet("set/rows.parquet", pictured()))


def shards():
    rows = pictured()
    for number, part in enumerate((rows[:30], rows[:30], rows[30:])):
        write(f"set/train-{number}.json", json.dumps(part))
    return "set"


def numbers():
    lines = [f'{{"Question": "é {n} \\ud83d\\ude00",\n "answer": {n}.50, "note": [NaN, 1e999]}}' for n in range(COUNT)]
    lines[7] = '{"question": "half \\ud83d", "answer": 100000000000000000000000}'
    write("lines.jsonl", "\n".join(lines))
    write("array.json", f"[{','.join(lines)}]")
    return {"lines": "lines.jsonl", "array": "array.json"}


def spreadsheet():
    lines = [f"Q {n};{n}.10;04-Mar;" for n in range(COUNT)]
    return str(write("rows.csv", "\n".join(["Title", "question;answer;day;empty", *lines, "answer;question", "1;Q"])))


def numbered_columns():
    write("rows.json", json.dumps({"columns": [0, 1.5], "data": [[f"Q {n}", n] for n in range(COUNT)]}))
    return {"rows": DatasetSettings("rows.json", columns={"question": "0", "answer": "1.5"})}


def choices():
    rows = [{"question": f"Q {n}", "choices": ["a", "b"] if n % 3 else None, "answer": n % 2} for n in range(COUNT)]
    return str(write_jsonl("rows.jsonl", rows))


def left_out():
    rows = [{"prompt": f"Q {n}", "completion": "x", "label": n % 4 > 0} for n in range(COUNT)]
    return str(write_jsonl("rows.jsonl", rows))


def gym():
    rows = [{"responses_create_params": {"input": f"Q {n}"}, "expected_answer": "A"} for n in range(COUNT)]
    rows[-1]["options"] = [{"A": "milk"}, {"B": "water"}]
    return str(write_jsonl("rows.jsonl", rows))


def media_folder():
    names = [f"{'train' if n % 2 else 'test'}/{n}.png" for n in range(COUNT)]
    for name in names:
        write(f"set/{name}", picture()._data)
    write_jsonl("set/metadata.jsonl", [{"file_name": name, "question": name, "answer": 1} for name in names])
    return "set"


def archive():
    names = [f"images/{n}.png" for n in range(COUNT)]
    return str(write_mmpr("set", names, names[1:]))


KINDS = [jsonl, parquet, shards, numbers, spreadsheet, numbered_columns, choices, left_out, gym, media_folder, archive]


@pytest.mark.parametrize("kind", KINDS)
def test_every_start_finds_the_same_and_only_the_first_reads_all_rows(kind, start, uncached, reads):
    train = kind()
    expected = uncached(train)
    assert expected["prompts"]
    assert not list(Path("cache").rglob("*.entry"))
    assert start(train) == expected
    assert start(train) == expected
    reads.clear()
    sets = ready(train, **OPTIONS).stream.sources
    assert reads.keys() == {"rows"}
    assert reads["rows"] < 0.6 * COUNT * len(sets)  # those by which the columns are judged


def edit_in_place(path, old, new):
    before = Path(path).stat()
    Path(path).write_bytes(Path(path).read_bytes().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def move_pictures_out():
    Path("set/pictures").rename("elsewhere")
    Path("set/pictures").symlink_to("../elsewhere")


def link_elsewhere():
    Path("set/pictures/9.png").unlink()
    Path("set/pictures/9.png").symlink_to("8.png")


@pytest.mark.parametrize(
    "change",
    [
        lambda: edit_in_place("set/rows.jsonl", b'"x"', b'"y"'),
        lambda: edit_in_place("set/pictures/9.png", b"\xff", b"\xfe"),
        lambda: write("set/pictures/0.png", picture()._data),
        lambda: Path("set/pictures/9.png").unlink(),
        move_pictures_out,
        link_elsewhere,
    ],
    ids=["rows", "picture", "new picture", "lost picture", "linked folder", "linked picture"],
)
def test_a_change_to_any_file_is_noticed(change, start, uncached):
    before = start(train := jsonl())
    change()
    assert before != start(train) == uncached(train)


def test_a_changed_archive_is_noticed(start, uncached):
    before = start(train := archive())
    shutil.copy(write_mmpr("other", [], [f"images/{n}.png" for n in range(COUNT)]) / "images.zip", "set")
    assert before != start(train) == uncached(train)


@pytest.mark.parametrize(
    "options",
    [
        {"prompt_template": "<image> <image> {question}"},
        {"system_prompt": "<image> <image>"},
        {"rewards": [RewardSettings("format")]},
        {"columns": {"question": "id"}},
        {"columns": {"unused": "images"}},
        {"media_roots": ["."]},
        {"allow_media_urls": True},
        {"val_fraction": 0.4},
        {"max_bad_fraction": 0.01},
    ],
    ids=str,
)
def test_other_options_get_their_own_result(options, start, uncached):
    rows = pictured()
    rows[10]["answer"] = None
    rows[11]["images"] = [f"../{write('outside.png', picture()._data)}"]
    rows[12]["images"] = ["http://127.0.0.1/never-fetched.png"]
    before = start(train := str(write_jsonl("set/rows.jsonl", rows)))
    assert before != start(train, **options) == uncached(train, **options)


def test_the_same_file_under_another_name_is_named_so(start, uncached):
    start(jsonl())
    other = str(Path("set/rows.jsonl").absolute())
    assert start(other) == uncached(other)


def test_a_change_to_what_a_processor_reads_is_noticed(start, uncached, reads, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write("mine.py", "from pathlib import Path\nprocess = lambda row: row | {'answer': Path('key').read_text()}")
    train = {"set": DatasetSettings(jsonl(), processor="mine.py:process")}
    write("key", "1")
    before = start(train)
    reads.clear()
    assert start(train) == before
    assert not reads["parts"]
    write("key", "2")
    assert before != start(train) == uncached(train)


def test_other_code_reads_the_rows_again(start, reads, monkeypatch):
    start(train := jsonl())
    monkeypatch.setattr(cache, "_code_version", lambda: "another")
    start(train)
    assert (reads["files"], reads["parts"]) == (2, 2)


def test_a_picture_that_could_not_be_read_once_is_tried_again(start, uncached, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    train = jsonl()
    with monkeypatch.context() as patch:
        patch.setattr(finding, "sketch", fail)
        assert "Input/output error" in start(train)
    assert start(train) == uncached(train)


def test_a_decoder_that_has_gone_is_missed_at_the_start(monkeypatch):
    rows = [{"question": f"Q {n}", "answer": 1} for n in range(COUNT)]
    train = str(write_jsonl("rows.jsonl", [*rows, {**rows[0], "videos": [str(write("a.mp4", "clip"))]}]))
    ready(train)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(MissingDecoder):
        ready(train)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data.replace(b"r1", b"r2")]
)
def test_a_damaged_entry_is_made_again(damage, start, reads):
    expected = start(train := jsonl())
    for path in Path("cache").rglob("*.entry"):
        write("damaged", damage(path.read_bytes())).replace(path)
    assert start(train) == expected
    assert start(train) == expected
    assert reads["files"] == 2


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_parquet_files_copy_that_is_cut_short_is_made_again(kept, start):
    expected = start(train := parquet())
    (copy,) = Path("cache").rglob("*.arrow")
    write("damaged", copy.read_bytes()[: int(kept * copy.stat().st_size)]).replace(copy)
    assert start(train) == expected


def test_a_cache_that_cannot_be_made_costs_only_time(start, uncached, caplog):
    write("cache", "a file")
    expected = uncached(train := jsonl())
    assert start(train) == expected
    assert caplog.text.count("set HF_DATASETS_CACHE") == 1


def test_a_full_disk_leaves_nothing_behind(start, uncached, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache, "_checksum", fail)
    assert start(train := jsonl()) == uncached(train)
    assert {path.suffix for path in Path("cache").rglob("*.*")} <= {".lock"}


def test_entries_are_private_and_go_when_nobody_uses_them(start):
    start(train := jsonl())
    used = set(Path("cache").rglob("*.entry"))
    start(spreadsheet())
    idle = set(Path("cache").rglob("*.entry")) - used
    assert {path.stat().st_mode & 0o777 for path in used} == {0o600}
    for path in used | idle:
        os.utime(path, (0, time.time() - (cache.MAX_IDLE_DAYS + 1) * 86400))
    start(train)
    start(choices())
    assert all(path.exists() for path in used)
    assert not any(path.exists() for path in idle)


def test_of_several_that_start_at_once_one_reads(reads, monkeypatch):
    train = jsonl()
    together = threading.Barrier(3)
    turn = cache._turn
    monkeypatch.setattr(cache, "_turn", lambda path: (together.wait(30), turn(path))[1])
    with ThreadPoolExecutor(3) as pool:
        states = list(pool.map(lambda _: ready(train, **OPTIONS).state_dict(), range(3)))
    assert states[0] == states[1] == states[2]
    assert (reads["files"], reads["parts"]) == (1, 1)


def test_a_file_that_is_refused_is_refused_every_time(start, uncached):
    for text in ('{"question": "?"}\n{"question"', '{"question": "?"}\n3', ""):
        train = str(write("rows.jsonl", text))
        assert isinstance(uncached(train), str)
        assert start(train) == start(train) == uncached(train)


@pytest.mark.parametrize("workers_die", [False, True])
def test_workers_find_what_one_process_does(workers_die, start, uncached, reads, monkeypatch):
    expected = uncached(train := jsonl())
    monkeypatch.setattr(census, "ROWS_PER_PART", 4)
    monkeypatch.setattr(workers, "_usable_cores", lambda: 2)
    if workers_die:
        monkeypatch.setattr(workers, "_start_worker", lambda _: os._exit(1))
    reads.clear()
    assert start(train) == expected
    assert bool(reads["parts"]) == workers_die
