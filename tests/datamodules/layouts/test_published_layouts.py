"""The layouts of published data sets."""

import json
import zipfile

import datasets
import pytest

from omni.datamodules import RewardSettings
from omni.datamodules.media.images import ImageFile
from omni.modules import OmniError
from omni.modules.encoding.encoder import Encoder
from tests.datamodules.samples import (
    contents,
    opened,
    preference,
    ready,
    reward,
    turn,
    write_clevr,
    write_helpsteer3,
    write_mmpr,
    write_parquet,
)
from tests.helpers import load_policy, picture


def test_clevr_asks_for_tags_and_keeps_its_solution_as_written():
    prompt = opened(write_clevr("clevr", 1), default_split="validation")[0]
    image, text = prompt.messages[0].parts
    assert (image.size(), prompt.answer, prompt.response) == ((96, 64), "3", "<answer> 3 </answer>")
    assert text.endswith("</answer>.\nHow many?")
    assert reward(prompt, "<answer>3</answer>") == pytest.approx(0.95)
    assert prompt.row["image"] == {"bytes": None, "path": "a.png"}


def test_helpsteer3_keeps_both_responses_out_of_the_prompt():
    chat = [turn("user", "Use <video>?"), turn("assistant", "Yes.\n"), turn("user", "How?")]
    rows = [preference(chat, -2), preference(chat, 0), preference("Sort it.", 3)]
    prompts = opened(write_helpsteer3("set", rows), subset="preference")
    assert [prompt.answer for prompt in prompts] == ["  first one\n", "  first one\n", "second reply"]
    assert [prompt.response for prompt in prompts] == [prompt.answer for prompt in prompts]
    assert contents(prompts[0]) == [("user", "Use <video>?"), ("assistant", "Yes.\n"), ("user", "How?")]
    assert contents(prompts[2]) == [("user", "Sort it.")]
    assert [reward(prompts[2], text) for text in ("second reply", "first one", "")] == [1, 0, 0]


def test_tulu3_teaches_the_last_turn_as_written():
    chat = [turn("system", ""), turn("user", "An SVG <image>?"), turn("assistant", " No."), turn("user", "Why?")]
    rows = [{"id": "a", "messages": [*chat, turn("assistant", "    pass\n")], "source": "oasst"}]
    (prompt,) = opened(write_parquet("tulu/data/train-00000-of-00001.parquet", rows).parents[1])
    assert contents(prompt) == [("system",), ("user", "An SVG <image>?"), ("assistant", " No."), ("user", "Why?")]
    assert (prompt.response, prompt.answer, prompt.row["source"]) == ("    pass\n", "    pass\n", "oasst")


def test_verl_uses_its_prompt_as_it_is_with_or_without_images():
    def row(text, images):
        extra = {"question": "Without the instruction.", "difficulty": 0.5}
        prompt = [turn("system", "Think."), turn("user", text)]
        return {"prompt": prompt, "images": images, "reward_model": {"ground_truth": "18"}, "extra_info": extra}

    rows = [row('9 + 9? Answer after "####".', None), row("<image>Find x.", [{"bytes": picture()._data}])]
    text, image = opened(write_parquet("verl/train.parquet", rows))
    assert contents(text) == [("system", "Think."), ("user", '9 + 9? Answer after "####".')]
    assert contents(image) == [("system", "Think."), ("user", ImageFile, "Find x.")]
    assert [reward(text, reply) for reply in ("9 + 9 is\n#### 18", "#### 19")] == [1, 0]
    assert image.row["extra_info"]["difficulty"] == 0.5


def test_verl_passes_a_structured_ground_truth_on():
    rows = [{"prompt": [turn("user", "Make 6.")], "reward_model": {"ground_truth": {"target": 6, "numbers": [2, 3]}}}]
    (prompt,) = opened(write_parquet("verl/train.parquet", rows), rewards=[RewardSettings("code_jaccard")])
    assert json.loads(prompt.answer) == prompt.row["reward_model"]["ground_truth"] == {"target": 6, "numbers": [2, 3]}


def test_mmpr_reads_its_archive_in_place_and_writes_nothing(tmp_path):
    """So an interruption or a second rank finds nothing half done, and no member can escape."""
    folder = write_mmpr(tmp_path / "mmpr", ["images/0.png"], ["images/0.png", "../escaped.png"])
    before = set(tmp_path.rglob("*"))
    (prompt,) = opened(folder)
    assert prompt.images[0].load().size == (96, 64)
    assert prompt.messages[0].parts[1] == "\nFind x.\nGive the final answer in \\boxed{}."
    assert set(tmp_path.rglob("*")) == before


def test_mmpr_unpacked_by_hand_stays_within_its_folder(tmp_path, caplog):
    folder = write_mmpr(tmp_path / "mmpr", ["images/0.png"] * 20 + ["../private.png"], ["images/0.png"])
    (tmp_path / "private.png").write_bytes(picture()._data)
    zipfile.ZipFile(folder / "images.zip").extractall(folder)
    (folder / "images.zip").unlink()
    assert len(list(ready(str(folder), val_fraction=0).prompts())) == 20
    assert "row 21: ../private.png lies outside" in caplog.text


def test_a_cut_off_or_wrong_archive_is_an_error(tmp_path):
    folder = write_mmpr(tmp_path / "mmpr", ["images/0.png"], ["images/other.png"])
    with pytest.raises(OmniError, match=r"images/0\.png is not in"):
        opened(folder)
    (folder / "images.zip").write_bytes((folder / "images.zip").read_bytes()[:1000])
    with pytest.raises(OmniError, match="damaged or incomplete"):
        opened(folder)


@pytest.mark.parametrize(("name", "count"), [("train", 240), ("valA", 24), ("valB", 24)])
def test_real_clevr(sample_data, name, count):
    prompts = opened(sample_data / "clevr" / name)
    assert len(prompts) == count
    assert {prompt.images[0].size() for prompt in prompts} == {(480, 320)}
    assert all(p.environment.score(p, [f"<think></think><answer>{p.answer}</answer>"])[0].reward == 1 for p in prompts)


def test_real_geometry3k(sample_data):
    prompts = opened(sample_data / "geometry3k", default_split="validation")
    assert len(prompts) == 150
    assert {contents(prompt)[0][1] for prompt in prompts} == {ImageFile}
    assert prompts[1].answer == "5 \\sqrt { 13 }"
    assert all(reward(prompt, f"<think></think><answer>{prompt.answer}</answer>") == 1 for prompt in prompts)
    assert reward(prompts[0], "<think></think><answer>5175</answer>") == pytest.approx(0.1)  # it is 51.75


@pytest.mark.slow
def test_real_mmpr_keeps_every_image_of_every_row(sample_data, checkpoint):
    stored = datasets.Dataset.from_parquet(str(sample_data / "mmpr-layout/mmpr_tiny.parquet"))
    expected = [[image["path"] for image in images] for images in stored["images"]]
    prompts = opened(sample_data / "mmpr-layout")
    assert [[image.name for image in prompt.images] for prompt in prompts] == expected
    assert max(map(len, expected)) == 11
    encoder = Encoder(load_policy(checkpoint("omni")), context_length=2048, max_new_tokens=16)
    for prompt in prompts:
        encoded = encoder.encode(prompt.messages)
        assert len(encoded.media) == len(prompt.images)
        assert "<image_" not in encoded.text
        assert encoded.text.count("\\boxed") == 1
        assert prompt.environment.score(prompt, [f"</think>\\boxed{{{prompt.answer}}}"])[0].reward == 1
