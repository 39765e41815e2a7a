"""Whatever happens to a data file, no row that a run has trained on is ever validated on."""

import json
import logging
import random
import shlex
from pathlib import Path

import pytest
import torch

from omni.app.commands import run
from omni.datamodules import PromptDataModule
from omni.datamodules.layouts.base import Example
from omni.datamodules.media.sketches import sketch
from omni.datamodules.splits.census import content_key
from tests.datamodules.samples import ready, write
from tests.helpers import picture, read_jsonl, write_jsonl

ROWS = [{"id": number, "question": f"What is {number}?", "answer": number % 7} for number in range(200)]
NEW = [{"id": number, "question": f"What is {number}?", "answer": 1} for number in range(200, 260)]
EDITS = {
    "a row deleted": (ROWS[:2] + ROWS[3:], {}),
    "a row put first": (NEW[:1] + ROWS, {}),
    "sorted": (sorted(ROWS, key=lambda row: row["answer"]), {}),
    "rows appended": (ROWS + NEW, {}),
    "answers corrected": ([row | {"answer": 9} for row in ROWS], {}),
    "a higher limit": (ROWS, {"max_val_prompts": 64}),
    "a template": (ROWS, {"prompt_template": "Solve: {question}", "system_prompt": "Be brief."}),
}
EDITS_THAT_NEED_THE_RUN = {
    "a higher fraction": (ROWS, {"val_fraction": 0.15, "max_val_prompts": None}),
    "questions reworded": ([row | {"question": f"{row['question']}!"} if row["id"] % 2 else row for row in ROWS], {}),
}


def started(rows=ROWS, state=None, name="rows.jsonl", **options):
    data = ready(write_jsonl(name, rows), **{"max_val_prompts": 6} | options)
    if state is not None:
        data.load_state_dict(json.loads(json.dumps(state)))
    return data


def ids(data, split):
    return {prompt.row["id"] for prompt in data.prompts(split)}


@pytest.mark.parametrize("edit", EDITS)
def test_even_another_run_validates_on_no_row_that_the_first_trained_on(edit):
    first = started()
    second = started(EDITS[edit][0], **EDITS[edit][1])
    assert len(ids(second, "validation")) >= 6
    assert not ids(second, "validation") & ids(first, "train")
    assert not ids(second, "train") & ids(first, "validation")


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("edit", EDITS | EDITS_THAT_NEED_THE_RUN)
def test_a_resumed_run_validates_on_no_row_that_it_trained_on(edit, is_old, caplog):
    rows, options = (EDITS | EDITS_THAT_NEED_THE_RUN)[edit]
    caplog.set_level(logging.WARNING, "omni")
    first = started(state={"position": 0} if is_old else None)
    assert not caplog.text
    second = started(rows, first.state_dict(), **options)
    assert ids(second, "validation")
    assert not ids(second, "validation") & (ids(first, "train") | ids(second, "train"))
    assert ("has changed since the checkpoint" in caplog.text) == (rows != ROWS)
    assert ("keeps the 0.05 that it held out" in caplog.text) == ("val_fraction" in options)
    if edit != "questions reworded":
        assert ids(first, "validation") - {2} <= ids(second, "validation")


def test_a_row_that_training_has_had_in_between_does_not_come_back():
    first = started(max_val_prompts=None)
    held = min(ids(first, "validation"))
    edited = started([row | {"question": "Other?"} if row["id"] == held else row for row in ROWS], first.state_dict())
    assert held in ids(edited, "train")
    assert held not in ids(started(ROWS, edited.state_dict(), max_val_prompts=None), "validation")
    lower = started(ROWS, first.state_dict(), val_fraction=0.02)
    assert ids(lower, "train") > ids(first, "train")
    assert not ids(started(ROWS, lower.state_dict()), "validation") & ids(lower, "train")


@pytest.mark.parametrize("options", [{"val_fraction": 0}, {"val": "val.jsonl"}])
def test_a_run_that_has_trained_on_all_rows_holds_none_out_later(options, caplog):
    write_jsonl("val.jsonl", NEW)
    assert not ids(started(ROWS, started(**options).state_dict()), "validation")
    assert "may have trained on all of them" in caplog.text


def test_a_renamed_file_keeps_its_rows_and_other_data_gets_its_own():
    for state in (started().state_dict(), started(state={"position": 0}).state_dict()):
        expected = ids(started(ROWS, state), "validation")
        assert ids(started(ROWS[::-1], state, name="renamed.jsonl"), "validation") == expected
        assert ids(
            started([row | {"question": f"Is {row['id']} odd?"} for row in ROWS], state, "b.jsonl"), "validation"
        )


def test_rows_are_found_again_when_other_columns_are_read():
    rows = [row | {"subject": "Sums."} for row in ROWS]
    first = started(rows, max_val_prompts=None)
    second = started(rows, first.state_dict(), "moved.jsonl", max_val_prompts=None, columns={"context": "subject"})
    third = started(rows, second.state_dict(), max_val_prompts=None)
    assert ids(first, "validation") == ids(second, "validation") == ids(third, "validation")


def test_a_part_of_the_training_rows_under_a_new_name_is_not_held_out(caplog):
    first = started()
    trained = [row for row in ROWS if row["id"] in ids(first, "train")]
    assert not ids(started(trained[:40], first.state_dict(), "hard.jsonl"), "validation")
    assert "`hard` is new to the run" in caplog.text


def test_a_run_from_an_export_keeps_its_rows_only_for_the_same_data():
    first = started(max_val_prompts=None)
    for rows, expected in ((ROWS, first), (NEW, started(NEW, val_fraction=0.3, max_val_prompts=None))):
        data = PromptDataModule(write_jsonl("rows.jsonl", rows), val_fraction=0.3)
        data.follow({"held_out": first.state_dict()["held_out"], "is_of_another_run": True})
        assert ids(data, "validation") == ids(expected, "validation")


def test_a_run_of_the_first_release_keeps_its_rows_and_their_twins():
    rows = [row | {"question": f"What is {row['id'] % 50}?"} for row in ROWS]
    drawn = set(random.Random(0).sample(range(200), 6))
    old = started(rows, {"position": 3})
    assert (ids(old, "validation"), ids(old, "train"), old.stream.position) == (drawn, set(range(200)) - drawn, 3)
    raised = PromptDataModule("rows.jsonl", max_val_prompts=10)
    raised.follow({"position": 3, "options": {"max_val_prompts": 6}})
    assert ids(raised, "validation") == drawn


def test_rows_that_repeat_a_question_and_its_media_fall_on_one_side():
    rows = []
    for number in range(60):
        for name, question in ((f"{number}.bmp", "What is shown?"), (f"copy/{number}.bmp", "<image>what is  shown?")):
            write(name, picture(number)._data)
            rows.append({"id": number, "question": question, "image": name, "answer": len(rows)})
    data = started(rows, val_fraction=0.3, max_val_prompts=None)
    assert 10 < len(ids(data, "validation")) < 30
    assert not ids(data, "validation") & ids(data, "train")


def test_a_small_set_still_has_rows_on_both_sides():
    for start in range(0, 200, 10):
        for fraction in (0.1, 0.9):
            data = started(ROWS[start : start + 10], val_fraction=fraction)
            assert ids(data, "validation")
            assert ids(data, "train")


def test_validation_rows_that_repeat_training_rows_are_counted(caplog):
    started(val=write_jsonl("val.jsonl", ROWS[:3] + NEW))
    assert "3 of the 63 validation rows of `val` repeat a training row" in caplog.text


def test_the_keys_that_checkpoints_store_never_change():
    assert content_key(Example([("system", "S"), ("user", "What is 1?")], [], "1")) == 0x3F39FE6EC24564DA
    assert sketch(bytes(range(256)) * 100).hex() == "35e8e0f67b15c5095bac9f8dc3e3badc"


def test_fit_eval_and_an_export_follow_the_run_through_an_edit(capsys):
    def omni(line):
        assert run(shlex.split(line)) == 0
        return capsys.readouterr().err

    def questions(path):
        return sorted(row["prompt"] for row in read_jsonl(path))

    rows = [{"frage": row["question"], "answer": row["answer"], "level": 1} for row in ROWS]
    data = "--data.train rows.jsonl --data.columns '{question: frage}' --data.system_prompt 'Be brief.'"
    small = "--data.prompts_per_step 2 --model.rollout.group_size 2 --model.rollout.max_new_tokens 2"
    fit = f"fit --config tiny.yaml {data} {small} --data.rewards first_match --trainer.default_root_dir run"
    write_jsonl("rows.jsonl", rows)
    said = omni(f"{fit} --trainer.max_steps 1")
    summary = ["question from frage", "Rows with media: none", "Unused columns: level", "Reward: first_match"]
    summary += ["| Be brief.<|im_end|>", "Engine: torch", "Batch: 2 prompts x 2 rollouts", "Learning rate: 0.001"]
    assert [line for line in summary if line not in said] == []
    omni("eval run --out before")
    omni("export run model")

    write_jsonl("rows.jsonl", [{"frage": row["question"], "answer": 1} for row in NEW] + rows)
    assert "It had 200 rows, and has 260" in omni("eval run --step 0 --out after")
    omni(f"eval --config tiny.yaml --model.name_or_path model {data} {small} --data.val_fraction 0.5 --out exported")
    assert questions("after/predictions.jsonl") == questions("before/predictions.jsonl")
    assert questions("exported/predictions.jsonl") == questions("before/predictions.jsonl")

    assert "It had 200 rows, and has 260" in omni(f"{fit} --trainer.max_steps 2 --data.val_fraction 0.15")
    stored = [torch.load(path)["PromptDataModule"]["held_out"] for path in sorted(Path("run/checkpoints").iterdir())]
    assert stored[0] == stored[1]
