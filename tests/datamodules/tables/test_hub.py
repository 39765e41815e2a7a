"""Data sets by name, and their local copies."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch

from omni.datamodules import PromptDataModule
from omni.modules import OmniError
from tests import processes
from tests.datamodules.samples import (
    opened,
    preference,
    questions,
    ready,
    write,
    write_clevr,
    write_geometry3k,
    write_helpsteer3,
    write_mmpr,
    write_parquet,
)
from tests.helpers import picture

SUMS_CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: testmini, path: [main/small-*]}
- config_name: hard
  data_dir: hard
---
"""


def write_sums(folder):
    write(f"{folder}/README.md", SUMS_CARD)
    for name in ("main/train-0", "main/train-1", "main/small-0", "hard/train-0", "hard/test-0"):
        write_parquet(f"{folder}/{name}.parquet", [{"Problem": name, "label": {"text": "7"}, "messages": "unused"}])


def sums(path, **settings):
    return questions(opened(path, columns={"question": "Problem", "answer": "label.text"}, **settings))


@pytest.mark.parametrize(
    ("subset", "split", "names"),
    [
        ("main", None, ["main/train-0", "main/train-1"]),
        ("main", "testmini", ["main/small-0"]),
        ("hard", "test", ["hard/test-0"]),
    ],
)
def test_only_the_subset_and_split_are_downloaded_and_a_local_copy_reads_alike(hub, subset, split, names):
    write_sums("hub/someone/sums")
    assert sums("someone/sums", subset=subset, split=split) == names
    assert sorted(hub) == ["README.md", *(f"{name}.parquet" for name in names)]
    assert sums("hub/someone/sums", subset=subset, split=split) == names


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({}, "has several subsets. Set `subset` to one of: main, hard"),
        ({"subset": "easy"}, "has no subset `easy`"),
        ({"subset": "main", "default_split": "validation"}, "`validation`, only for: train, testmini"),
    ],
)
def test_nothing_is_guessed(hub, settings, complaint):
    write_sums("hub/someone/sums")
    with pytest.raises(OmniError, match=complaint):
        sums("someone/sums", **settings)
    assert hub == ["README.md"]


def test_the_card_names_the_default_subset_and_without_a_card_a_subset_is_a_folder(hub):
    folder = write_helpsteer3("hub/nvidia/HelpSteer3", [preference("Why?", 1)])
    assert questions(opened("nvidia/HelpSteer3", "validation")) == ["Why?"]
    assert hub == ["README.md", "preference/validation.jsonl.gz"]
    (folder / "README.md").unlink()
    assert opened(folder, subset="preference")[0].id.endswith("preference/train.jsonl.gz line 1")


def test_media_beside_the_rows_comes_along(hub):
    write_mmpr("hub/someone/mmpr", ["images/0.png"], ["images/0.png"])
    write("hub/someone/own/train.jsonl", json.dumps({"question": "?", "answer": 1, "image": "pictures/a.png"}))
    for name in ("own/pictures/a.png", "own/weights.bin", "mmpr/code.zip"):
        write(f"hub/someone/{name}", picture()._data)
    for name in ("someone/mmpr", "someone/own"):
        assert opened(name)[0].images[0].load().size == (96, 64)
    assert sorted(hub) == ["images.zip", "mmpr_tiny.parquet", "pictures/a.png", "train.jsonl"]


def test_media_may_lie_in_the_store_that_the_whole_cache_shares(hub):
    """The client keeps large files there."""
    write("hub/someone/own/train.jsonl", json.dumps({"question": "?", "answer": 1, "image": "a.png"}))
    write("hub/someone/own/a.png", picture()._data)
    opened("someone/own")
    blob = next(Path("cache").glob("*/snapshots/*/a.png")).resolve()
    blob.symlink_to(blob.replace(write("cache/blobs/ab/abc", b"").absolute()))
    assert opened("someone/own")[0].images[0].size() == (96, 64)


def test_offline_the_cache_serves_what_it_has_and_no_split_stands_in_for_another(hub, monkeypatch):
    write_geometry3k("hub/someone/geometry", train=2, validation=1)
    assert len(opened("someone/geometry")) == 2
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert len(opened("someone/geometry")) == 2
    for name in ("someone/geometry", "someone/other"):
        with pytest.raises(OmniError, match=f"hf download --repo-type dataset {name}"):
            opened(name, "validation")


def test_a_cache_without_a_listing_serves_offline(hub, monkeypatch):
    write_clevr("hub/someone/Clevr_ValA", 3)
    opened("someone/Clevr_ValA", "validation")
    shutil.rmtree(next(Path("cache").glob("*/trees")))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert len(opened("someone/Clevr_ValA", "validation")) == 3


def publish(hub, commit, *texts):
    hub.commit = commit * 40
    write("hub/someone/own/train.jsonl", "".join(json.dumps({"question": text, "answer": 1}) + "\n" for text in texts))


def own_rows():
    return ready("someone/own", val_fraction=0, shuffle=False, prompt_template="{question}")


def test_the_latest_commit_is_looked_up_once_for_all_splits(hub):
    write_geometry3k("hub/someone/geometry", train=2, validation=1)
    ready("someone/geometry", "someone/geometry")
    assert sum("/revision/" in path for path in hub.requests) == 1


@pytest.mark.parametrize(("is_cached", "expected", "told"), [(True, "b", "keeps the rows"), (False, "y", "new rows")])
def test_a_resumed_run_keeps_its_commit_while_that_can_be_had(hub, monkeypatch, caplog, is_cached, expected, told):
    publish(hub, "1", "a", "b", "c")
    first = own_rows()
    first.stream.take(1)
    publish(hub, "2", "x", "y", "z")
    resumed = own_rows()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    if not is_cached:
        shutil.rmtree(next(Path("cache").glob("*/snapshots/1*")))
    resumed.load_state_dict(first.state_dict())
    assert questions(resumed.stream.take(1)) == [expected]
    assert resumed.state_dict()["hub_commits"] == {"someone/own": ("1" if is_cached else "2") * 40}
    assert told in caplog.text


def set_up_on_a_rank(constants, ranks_per_node):
    """Each node has a cache of its own. A rank that is not its node's first cannot reach the hub."""
    rank = int(os.environ["LOCAL_RANK"])
    node, local_rank = divmod(rank, ranks_per_node)
    vars(huggingface_hub.constants).update(constants, HF_HUB_CACHE=f"cache-{node}", HF_HUB_OFFLINE=local_rank > 0)
    torch.distributed.init_process_group("gloo", rank=rank, world_size=4)
    trainer = SimpleNamespace(world_size=4, is_global_zero=rank == 0, local_rank=local_rank, lightning_module=None)
    data = PromptDataModule("someone/own", val_fraction=0)
    data.trainer = trainer
    data.setup("fit")
    assert len(data.stream) == 3
    data = PromptDataModule("someone/missing")
    data.trainer = trainer
    with pytest.raises(OmniError, match="someone/missing is neither"):
        data.setup("fit")


@pytest.mark.slow
def test_one_rank_of_each_node_downloads_and_only_the_first_looks_up_the_commit(hub):
    publish(hub, "1", "a", "b", "c")
    names = ("ENDPOINT", "HUGGINGFACE_CO_URL_TEMPLATE", "HF_HUB_DISABLE_IMPLICIT_TOKEN")
    constants = {name: getattr(huggingface_hub.constants, name) for name in names}
    assert processes.finish(processes.start(set_up_on_a_rank, constants, 2, ranks=4)) == 0
    assert hub == ["train.jsonl"] * 2
    assert [path.split("/")[4] for path in hub.requests if "/revision/" in path] == ["own", "missing"]


def test_missing_shards_are_reported(caplog):
    write_parquet("set/train/part-00000-of-00027.parquet", [{"question": "?", "answer": "1"}])
    assert len(opened("set")) == 1
    assert "only 1 of 27 shards" in caplog.text
