"""Input that could be read in a way that the user did not mean."""

from pathlib import Path

import pytest

from omni.datamodules import DatasetSettings, PromptDataModule
from omni.modules import OmniError
from tests.helpers import picture, write_jsonl


def set_up(train, val=None):
    PromptDataModule(train, val, val_fraction=0).setup("fit")


def test_a_row_never_gets_the_picture_of_another_shards_folder():
    for name in "ab":
        Path("set", name).mkdir(parents=True)
        picture().load().save(f"set/{name}/0.png")
        write_jsonl(f"set/{name}/train.jsonl", [{"question": name, "answer": name, "images": ["0.png"]}])
    Path("set/README.md").write_text("---\nconfigs:\n- data_files: '*/train.jsonl'\n---\n")
    with pytest.raises(OmniError, match="several folders"):
        set_up("set")


def test_a_verl_row_that_is_not_maths_needs_its_reward_named():
    row = {"prompt": [{"role": "user", "content": "Where?"}], "reward_model": {"ground_truth": {"target": ["Paris"]}}}
    with pytest.raises(OmniError, match=r"Set data\.rewards"):
        set_up(write_jsonl("rows.jsonl", [row]))


def test_training_rows_do_not_pass_for_held_out_ones(caplog):
    rows = write_jsonl("rows.jsonl", [{"question": "a", "answer": "b"}])
    with pytest.raises(OmniError, match="no split `test`"):
        set_up(rows, {"held": DatasetSettings(rows, split="test")})
    set_up(rows, {"held": rows})
    assert "`held` is also training data" in caplog.text
