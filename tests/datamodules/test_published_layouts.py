"""CLEVR-CoGenT and MMPR-Tiny."""

import zipfile

import datasets
import huggingface_hub
import pytest

from omni.datamodules import DatasetSettings
from omni.datamodules.sources import open_source
from omni.modules import OmniError
from omni.modules.policy.encoding import Encoder
from tests.helpers import load_policy, picture


def opened(path, split="train"):
    source = open_source("test", DatasetSettings(str(path)), split, ())
    return [source.prompt(index) for index in range(len(source))]


def write_mmpr(folder, paths, members):
    folder.mkdir()
    rows = [
        {
            "prompt": [{"role": "system", "content": "Think."}, {"role": "user", "content": "<image>\nFind x."}],
            "images": [{"bytes": None, "path": f"MMPR-Tiny/{path}"}],
            "reward_model": {"ground_truth": "4", "style": "rule"},
        }
        for path in paths
    ]
    datasets.Dataset.from_list(rows).to_parquet(folder / "mmpr_tiny.parquet")
    with zipfile.ZipFile(folder / "images.zip", "w") as archive:
        for member in members:
            archive.writestr(member, picture()._data)
    return folder


def test_clevr_comes_from_the_hub_cache_with_its_only_split(tmp_path, monkeypatch):
    """The real hub client, offline, on a cache laid out as a download leaves it."""
    repository, commit = tmp_path / "datasets--someone--Clevr_ValA", "0" * 40
    for part in ("refs", "blobs", f"snapshots/{commit}/data"):
        (repository / part).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    row = {
        "image": {"bytes": picture()._data, "path": "a.png"},
        "problem": "How many?",
        "solution": "<answer> 3 </answer>",
    }
    datasets.Dataset.from_list([row]).to_parquet(repository / "blobs/abc")
    (repository / f"snapshots/{commit}/data/train-00000-of-00001.parquet").symlink_to("../../../blobs/abc")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    (prompt,) = opened("someone/Clevr_ValA", "validation")
    image, text = prompt.messages[0].parts
    assert (image.size(), prompt.answer) == ((96, 64), "3")
    assert text.endswith("</answer>.\nHow many?")
    assert prompt.environment.score(prompt, ["<answer>3</answer>"])[0].reward == pytest.approx(0.95)
    with pytest.raises(OmniError, match="hf download --repo-type dataset someone/other"):
        opened("someone/other")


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
    assert len(opened(folder)) == 20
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
