"""`omni check` and `omni prepare`."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import PIL.Image
import pytest
import torch

from omni.app.check import caches, rows
from omni.app.check.answers import AnswerCheck
from omni.app.check.findings import Findings
from omni.app.commands import run
from omni.datamodules import RewardSettings, rewards
from omni.datamodules.grading.grader import Task
from omni.datamodules.media.images import ImageFile
from omni.datamodules.tables import progress
from omni.modules import OmniError, PolicySettings
from omni.modules.encoding.encoder import Encoder
from omni.modules.encoding.measuring import MeasuringEncoder
from omni.modules.families.loading import load_family
from omni.modules.types.prompts import Message
from tests import recordings
from tests.datamodules.conftest import hub  # noqa: F401
from tests.datamodules.samples import serving, turn, write, write_clevr
from tests.helpers import encoded_image, load_policy, picture, question, write_jsonl


def checked(capsys, options, *more):
    """What it prints, and its error if it fails."""
    status = run(["check", "--config", "tiny.yaml", "--workers", "2", *options.split(), *more])
    out, log = capsys.readouterr()
    error = log.partition("error: ")[2].strip() or None
    assert status == (error is not None)
    return out, error


PLANTED = {
    "half": ({"images": "half.jpg"}, "cannot read the image half.jpg"),
    "text": ({"images": "text.png"}, "not an image"),
    "gone": ({"images": "gone.png"}, "does not exist"),
    "strip": ({"images": "strip.png"}, "very thin"),
    "clip": ({"videos": "cut.mp4"}, "cannot read the video cut.mp4"),
    "mute": ({"videos": "good.mp4", "use_audio_in_video": True}, "has no sound track"),
    "noise": ({"audios": "text.png"}, "cannot read the sound"),
    "markers": ({"question": "<image> or <image>?", "images": "good.jpg"}, "2 image markers but the row has 1"),
    "emoji": ({"question": "What is \ud83d?"}, "half of a character"),
    "blank": ({"answer": ""}, "`answer` is empty"),
    "long": ({"question": "many words " * 300}, "would be dropped"),
    "leak": ({"question": "what is  SHOWN?", "images": "copy.jpg"}, "has the prompt of val.jsonl line 1"),
    "words": ({"answer": "three"}, "reward `first_match` gives 0"),
}


@pytest.mark.parametrize("method", ["grpo", "sft"])
def test_every_planted_fault_is_found_and_nothing_else(capsys, monkeypatch, method):
    """A bad file is found before it can end a job."""
    monkeypatch.setattr(rows, "_ROWS_PER_PROCESS", 17)
    whole = encoded_image(picture().load(), "JPEG")
    files = {"good.jpg": whole, "copy.jpg": whole, "half.jpg": whole[: len(whole) // 2], "text.png": "no picture"}
    files |= {"other.bmp": picture(1)._data, "strip.png": encoded_image(PIL.Image.new("RGB", (4000, 10)))}
    files |= {"good.mp4": recordings.movie(4), "cut.mp4": recordings.movie(4)[:200]}
    for name, content in (files | {"good.wav": recordings.recording([recordings.tone(0.5)])}).items():
        write(name, content)
    sound = [{"images": "good.jpg"}, {"videos": "good.mp4"}, {"audios": "good.wav"}, {}] * 6
    sound.append({"question": "What is shown?", "images": "other.bmp"})
    changes = [*({"id": name} | change for name, (change, _) in PLANTED.items()), *sound]
    write_jsonl("train.jsonl", [{"question": f"Row {n}?", "answer": n} | row for n, row in enumerate(changes)])
    write_jsonl("val.jsonl", [{"question": "What is shown?", "images": "good.jpg", "answer": 1}])
    options = f"--method {method} --data.train train.jsonl --data.rewards [{{name:\tfirst_match}}]".split(" ")
    out, error = checked(
        capsys, "", *options, "--data.val", "{val: {path: val.jsonl, prompt_template: 'Q: {question}'}}"
    )

    expected = {name: text for name, (_, text) in PLANTED.items() if (name, method) != ("words", "sft")}
    found = dict(re.findall(r"^  train\.jsonl line \d+ \(id (\w+)\): (.*)", out, re.M))
    assert error == f"The check found {len(expected)} errors and 0 warnings."
    assert found.keys() == expected.keys()
    assert [name for name in expected if expected[name] not in found[name]] == []
    assert "train (train): 38 rows" in out
    assert re.search(r"^ +2048\+ +1 #", out, re.M)


def test_the_real_samples_have_no_fault(capsys, sample_data):
    train = {"clevr": f"{sample_data}/clevr/train", "mmpr": f"{sample_data}/mmpr-layout"}
    val = {name: f"{sample_data}/{name}" for name in ("clevr/valA", "clevr/valB", "geometry3k")}
    out, error = checked(capsys, "", "--data.train", json.dumps(train), "--data.val", json.dumps(val))
    assert error is None, out
    assert re.findall(r": (\d+) rows\. Tokens", out) == ["24", "24", "150", "240", "120"]
    assert out.endswith("No errors, 0 warnings.\n")


@pytest.mark.parametrize("kind", ["omni", "idefics", "qwen2.5-vl"])
def test_lengths_are_those_of_training(checkpoint, kind):
    policy = load_policy(checkpoint(kind))
    prompts = [question(), question(1), question(1, seed=1), question(3)]
    if kind == "omni":
        large = (replace(question()[0], parts=(picture(0, (512, 512)), picture(1, (256, 128)), "Which?")),)
        prompts += [recordings.everything(), large]
    lengths = set()
    for context in (4096, 90):
        real, measuring = Encoder(policy, context, 16), MeasuringEncoder(policy.family, context, 16)
        for messages in prompts:
            expected, measured = real.encode(messages), measuring.encode(messages)
            assert len(measured) >= context if expected is None else torch.equal(measured.ids, expected.ids)
        lengths.add(len(measured))
    assert all(weight.is_meta for weight in measuring.policy.parameters())
    assert len(lengths) == 1 + (kind == "omni")  # its images shrink to fit


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_damage_shows_in_an_image_of_a_size_that_is_already_measured(checkpoint, kind):
    encoder = MeasuringEncoder(load_family(checkpoint("omni"), PolicySettings()), 2048, 16)

    def measure(data):
        return len(encoder.encode([Message("user", (ImageFile("a", lambda: data), "?"))]))

    whole = encoded_image(picture().load(), kind)
    assert measure(whole) == measure(whole) == measure(whole + b"more")
    for damaged in [whole[:-200], *([whole[:200] + bytes(400) + whole[600:]] if kind == "PNG" else [])]:
        with pytest.raises(OmniError, match="cannot read the image"):
            measure(damaged)


def answer_findings(part, *answers, row=None):
    findings = Findings(20)
    check = AnswerCheck(findings)
    for number, answer in enumerate(answers, 1):
        check.check(rows.CheckedRow(f"row {number}", task=Task(answer, row or {}, [turn("user", "?")]), rewards=[part]))
    return [line.strip() for line in findings.lines()]


ANSWERS = {"bbox_giou": "['1', '2', '3', '4']", "multiple_choice": "b", "first_match": "-2.5"}


@pytest.mark.parametrize("name", rewards.__all__)
def test_no_built_in_reward_raises_a_false_alarm(name):
    options = {"exact_alnum": {"answer_tag": "final"}, "math_expr": {"tag": "final"}}.get(name, {})
    part = RewardSettings(name, 0.5, options, workers=0)
    assert answer_findings(part, ANSWERS.get(name, "\\frac{1}{2}"), row={"options": ["milk", "water"]}) == []


@pytest.mark.parametrize(
    ("name", "answer"), [("bbox_giou", "[3, 2, 1, 4]"), ("multiple_choice", "C"), ("geo3k", "\\frac{1}{2")]
)
def test_an_answer_that_cannot_be_met_is_an_error(name, answer):
    heading, finding = answer_findings(RewardSettings(name, workers=0), answer, row={"options": "AB"})
    assert heading.startswith("ERROR")
    assert f"reward `{name}`" in finding


def test_an_own_reward_is_sampled_a_failure_is_an_error_and_a_miss_a_warning():
    code = "def boxed(response, answer):\n    open('calls', 'a').write(answer + ' ')\n"
    write("mine.py", code + "    return '{' + str(int(answer)) + '}' in response\n")
    part = RewardSettings("mine.py:boxed", workers=0)
    heading, finding = answer_findings(part, "1", "two", *map(str, range(3, 200)))
    assert heading.startswith("ERROR")
    assert re.match("row 2: .*ValueError", finding)
    assert len(set(Path("calls").read_text().split())) == 50
    assert len(answer_findings(part, "one", "two")) == 2  # a form that is never met is reported once
    write("zero.py", "def never(response, answer):\n    return {'reward': 0.0}\n")
    assert answer_findings(RewardSettings("zero.py:never", workers=0), "1")[0].startswith("WARNING")


def test_a_gym_server_is_asked_about_a_sample_only():
    asked = []

    def respond(request):
        asked.append(request.rfile.read(int(request.headers["Content-Length"])))
        request.reply(b'{"reward": 1}', headers={"Content-Type": "application/json"})

    with serving(respond) as address:
        assert answer_findings(RewardSettings("gym", options={"url": address}), *map(str, range(200))) == []
    assert len(asked) == 50


def test_a_common_fault_does_not_hide_a_rare_one(capsys):
    changes = [{"answer": ""}] * 5 + [{"images": "gone.png"}] + [{}] * 4
    write_jsonl("rows.jsonl", [{"question": "Same?", "answer": 1} | change for change in changes])
    out, error = checked(capsys, "--data.train rows.jsonl --data.val_fraction 0.3 --show 2")
    assert error.startswith("The check found 6 errors")
    assert (out.count("`answer` is empty"), out.count("and 3 more"), out.count("gone.png does not")) == (2, 1, 1)
    assert "No row of `rows` is held out, since all its rows ask the same" in out


def test_prepare_fills_what_an_offline_check_misses(capsys, monkeypatch, checkpoint, hub):  # noqa: F811
    shutil.copytree(checkpoint("omni"), "hub/someone/model")
    write_clevr("hub/someone/clevr", 2)
    options = "--model.name_or_path someone/model --data.train someone/clevr --data.val_fraction 0"

    def offline():
        with monkeypatch.context() as patch:
            patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
            return checked(capsys, options)

    out, error = offline()
    assert error.startswith("The check found 2 errors")
    assert re.search("clevr.*omni prepare", out)
    out, error = checked(capsys, options)
    assert "The first run will download the weights of someone/model." in out
    assert (error, "offline" in out, "No errors, 0 warnings." in out) == (None, False, True)
    assert "model.safetensors" not in hub
    assert re.search("ERROR.*\n  someone/model: the cache lacks its weights.*omni prepare", offline()[0])
    assert run(["prepare", "--config", "tiny.yaml", *options.split()]) == 0
    assert offline()[1] is None


def test_a_long_check_shows_progress_and_few_held_out_rows_get_a_remark(capsys, monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    write_jsonl("rows.jsonl", [{"question": f"{n} + 1?", "answer": n + 1} for n in range(20)])
    assert run(["check", "--config", "tiny.yaml", "--data.train", "rows.jsonl"]) == 0
    shown = capsys.readouterr()
    assert shown.err.count("Checking: 1 of 20 rows\n") == shown.err.count("Checking:") == 1
    assert re.search("only . held-out rows?, too few.*data.val", shown.out)


def test_a_missing_shard_is_named():
    write("model/config.json", "{}")
    write(
        "model/model.safetensors.index.json", json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})
    )
    write("model/1.safetensors", "")
    assert caches.missing_weights("model") == "1 of its 2 weight files, such as 2.safetensors"
