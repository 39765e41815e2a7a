"""A bad row is skipped, logged and counted, up to a share, and no rank waits for it."""

import PIL.Image
import pytest

from omni.app.commands import run
from omni.datamodules.splits.bad_rows import BadRows
from omni.modules import OmniError
from omni.modules.distributed.ranks import Ranks
from omni.modules.encoding.prompts import take_usable
from omni.modules.types.rollouts import Step
from tests import processes
from tests.datamodules.samples import ready, rows, write
from tests.helpers import encoded_image, picture, read_jsonl, write_jsonl

FIT = (
    "fit --config tiny.yaml --data.train rows.jsonl --data.val_fraction 0 --data.shuffle false "
    "--data.prompts_per_step 6 --model.rollout.group_size 2 --model.rollout.max_new_tokens 2 --trainer.max_steps 3 "
    "--trainer.default_root_dir run --trainer.enable_checkpointing false --data.max_bad_fraction 0.15"
)


@pytest.fixture(autouse=True)
def _twenty_rows():
    whole = encoded_image(picture().load(), "JPEG")
    write("good.jpg", whole)
    write("half.jpg", whole[: len(whole) // 2])
    write("dot.png", encoded_image(PIL.Image.new("RGB", (1, 1))))
    write("strip.png", encoded_image(PIL.Image.new("RGB", (4000, 10))))
    odd = {2: "half.jpg", 9: "gone.png", 10: "dot.png", 16: "strip.png"}
    write_jsonl("rows.jsonl", [{"question": "?", "answer": n, "image": odd.get(n, "good.jpg")} for n in range(1, 21)])


def skipped(key="train/skipped_prompts"):
    return [record[key] for record in read_jsonl("run/metrics.jsonl") if key in record]


@pytest.mark.parametrize("method", ["grpo", "sft"])
def test_bad_rows_are_skipped_logged_and_counted(capsys, method):
    assert run([*FIT.split(), "--method", method, "--data.val", "rows.jsonl"]) == 0
    assert skipped("val/skipped_prompts") == [3, 3]
    assert skipped() == [1, 1, 1]
    log = capsys.readouterr().err
    assert "Skipped rows.jsonl line 2: cannot read the image half.jpg" in log
    assert "Skipped rows.jsonl line 9: gone.png does not exist" in log
    assert "Skipped rows.jsonl line 16: the model's processor fails on it" in log


@pytest.mark.slow
def test_ranks_skip_and_stop_together():
    """The second rank meets the half JPEG, and the first the missing file."""
    assert processes.omni(FIT, "--trainer.devices", 2, ranks=2) == 0
    assert skipped() == [1, 1, 1]
    ranks = processes.start(run, [*FIT.split(), "--trainer.devices=2", "--data.max_bad_fraction=0.05"], ranks=2)
    assert [processes.finish([rank], seconds=300) for rank in ranks] == [1, 1]


def test_a_fault_of_the_set_up_stops_the_first_step(capsys, checkpoint):
    options = ["--model.name_or_path", checkpoint("llama"), "--data.train", "builtin:colors"]
    assert run([*FIT.split(), *options, "--data.max_bad_fraction", "0.05"]) == 1
    message = capsys.readouterr().err.partition("error: ")[2]
    assert message.startswith("21 of the rows of `colors`, 24 of which have been drawn, cannot be used")
    assert "text-only model" in message


def test_rows_that_are_bad_at_the_start_are_named_then_and_capped(caplog):
    assert len(list(ready("rows.jsonl", val_fraction=0).prompts())) == 19
    assert "line 9: gone.png does not exist" in caplog.text
    with pytest.raises(OmniError, match="1 of the 20 rows"):
        ready("rows.jsonl", max_bad_fraction=0)


def refusing(names):
    def encode(prompt):
        if prompt.messages[0].parts[0] in names:
            raise OmniError("it is bad.")
        return prompt.answer

    return encode


def test_each_data_set_has_its_own_share_and_a_row_counts_once():
    stream = ready({"a": rows("a", 20), "b": rows("b", 400)}, val_fraction=0).stream
    step = Step(stream, 3 * 419)
    assert len(take_usable(step, refusing({"a 3"}), 1, Ranks())) == 3 * 419
    assert step.metrics["skipped_prompts"] == 3
    with pytest.raises(OmniError, match=r"(?s)2 of the 20 rows of `a`.*line 5: it is bad.*data\.max_bad_fraction"):
        take_usable(Step(stream, 420), refusing({"a 4"}), 1, Ranks())


def test_validation_counts_its_bad_rows_and_is_capped_too():
    data = ready(rows("a", 1), rows("b", 40))
    (step,) = data.val_dataloader()
    assert len(take_usable(step, refusing({"b 0", "b 1"}), 1, Ranks())) == 38
    assert step.metrics["skipped_prompts"] == 2
    (step,) = data.val_dataloader()
    with pytest.raises(OmniError, match="3 of the 40 rows of `b`"):
        take_usable(step, refusing({"b 2"}), 1, Ranks())


def test_a_validation_does_not_take_all_faults_so_far_for_its_own():
    rows = BadRows("rows", total=10_000, max_fraction=0.05)
    for seen in range(100, 3001, 100):
        rows.add({f"row {seen}": "bad"}, seen)
    rows.add({"a held-out row": "bad"}, 256)
    assert rows.summary(3000).startswith("31 of")
