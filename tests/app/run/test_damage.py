"""A checkpoint in which a bit has flipped is never taken for a good one."""

import random
import shutil
import zipfile
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch

from omni.app.commands import run
from omni.app.run.folder import RunFolder
from omni.app.run.saving.retention import Retention
from omni.modules import OmniError
from omni.modules.distributed.ranks import ALONE, Ranks
from omni.modules.sharding import damage
from omni.modules.sharding.store import Gatherable, StoredCheckpoint, verify, write_shards
from tests import processes
from tests.app.run.accidents import assert_same_state, fit, state, steps_saved
from tests.release.runs import STORED

FLIPS = 50
THREE = "--trainer.max_steps 3 --trainer.limit_val_batches 0 --checkpoint.every_n_steps 1"

pytestmark = pytest.mark.usefixtures("inputs")


def flip(file, bit):
    with file.open("r+b") as content:
        content.seek(bit // 8)
        (byte,) = content.read(1)
        content.seek(bit // 8)
        content.write(bytes([byte ^ 1 << bit % 8]))


def flip_a_weight(checkpoint):
    """The lowest bit of one value, which nothing but a checksum would notice."""
    weight = max(StoredCheckpoint(checkpoint).whole()["state_dict"].values(), key=torch.numel)
    values = weight.flatten()[-8:].numpy().tobytes()
    file = next(file for file in files_of(checkpoint) if values in file.read_bytes())
    flip(file, 8 * file.read_bytes().index(values))


def files_of(checkpoint):
    return sorted(checkpoint.iterdir()) if checkpoint.is_dir() else [checkpoint]


def structure_of(file):
    """The places of the bytes that say where and what the tensors are."""
    if file.suffix == ".safetensors":
        return range(8 + int.from_bytes(file.read_bytes()[:8], "little"))
    with zipfile.ZipFile(file) as archive:
        return [*range(archive.infolist()[1].header_offset), *range(archive.start_dir, file.stat().st_size)]


def plain(value):
    """Nested values in a form that `==` compares bit by bit."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.numpy().tobytes()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def on_two_ranks(options):
    return processes.finish(processes.start(fit, f"{options} --trainer.devices 2", ranks=2))


@pytest.mark.parametrize(
    "options",
    [
        pytest.param("", id="one file"),
        pytest.param("--model.lora.rank 2", id="adapters"),
        pytest.param("--checkpoint.weights_only true", id="weights only"),
        pytest.param("--trainer.strategy fsdp", id="fsdp", marks=pytest.mark.slow),
        pytest.param("--trainer.strategy deepspeed_stage_3", id="zero", marks=pytest.mark.slow),
    ],
)
def test_each_of_fifty_flipped_bits_is_harmless_or_noticed(options):
    assert (on_two_ranks if "strategy" in options else fit)(f"{THREE} {options}") == 0
    folder = RunFolder(Path("run"))
    latest = folder.checkpoints()[3]
    expected = plain(StoredCheckpoint(latest).whole())
    shutil.copytree("run/checkpoints", "good")
    draw = random.Random(0)
    noticed = 0
    for number in range(FLIPS):
        file = draw.choice(files_of(latest))
        places = structure_of(file) if number % 2 else range(file.stat().st_size)  # most bytes are values
        flip(file, 8 * draw.choice(places) + draw.randrange(8))
        Retention(folder, 1, None, "max").after_saving(3, ALONE)
        step = folder.latest_whole_step(check=verify)
        assert step in (2, 3)
        assert step == 2 or plain(StoredCheckpoint(latest).whole()) == expected
        noticed += step == 2
        shutil.copytree("good", "run/checkpoints", dirs_exist_ok=True)
    assert noticed >= FLIPS / 2


def test_no_command_uses_a_damaged_checkpoint_and_resuming_makes_it_anew(undisturbed, capsys):
    assert fit(THREE) == 0
    damaged = Path("run/checkpoints/step-000003.ckpt")
    flip_a_weight(damaged)
    capsys.readouterr()
    for command, status in [
        ("export run out --step 3", 1),
        ("average run out --steps 2,3", 1),
        ("eval run --step 3", 1),
        (f"validate --config run/config.yaml --ckpt_path {damaged}", 1),
        (f"fit --config run/config.yaml --trainer.default_root_dir branch --ckpt_path {damaged}", 1),
        ("export run out", 0),
    ]:
        assert run(command.split()) == status, command
        errors = capsys.readouterr().err
        assert "step-000003.ckpt is damaged" in errors, command
    assert "Wrote step 2" in errors
    assert fit(THREE) == 0
    assert "It is passed over" in capsys.readouterr().err
    assert_same_state(state("run", 3), state(undisturbed, 3))


def test_a_damaged_checkpoint_does_not_take_the_place_of_a_good_one(undisturbed, capsys):
    shutil.copytree(undisturbed, "run")
    for step in (4, 5, 6):
        flip_a_weight(Path(f"run/checkpoints/step-00000{step}.ckpt"))
    assert fit("--trainer.max_steps 5 --checkpoint.keep 2") == 0
    assert "from step 3" in capsys.readouterr().err
    assert steps_saved() == [3, 4, 5, 6]
    assert_same_state(state("run", 5), state(undisturbed, 5))


@pytest.mark.slow
def test_ranks_pass_over_a_shard_that_only_one_of_them_has_read(capfd):
    options = f"{THREE} --trainer.strategy fsdp"
    assert on_two_ranks(options) == 0
    expected = plain(state("run", 3))
    flip_a_weight(Path("run/checkpoints/step-000003.ckpt"))
    assert run(["eval", "run", "--trainer.devices", "1", "--trainer.strategy", "auto"]) == 1
    assert "rank-00001-000.safetensors is damaged" in capfd.readouterr().err
    assert on_two_ranks(options) == 0
    assert plain(state("run", 3)) == expected


def write_in_two_shares(folder, step):
    tensor = Gatherable(torch.Size([4, 2]), partial(torch.ones, 4, 2))
    for rank in range(2):
        content = {"global_step": step, "state_dict": {"weight": tensor}, "optimizer_states": [tensor]}
        write_shards(content, Path(folder), Ranks(rank, 2))


def test_each_rank_reads_its_own_files_once_and_an_export_only_the_weights(monkeypatch):
    write_in_two_shares("a.ckpt", 1)
    read = []
    checksum = damage.checksum
    monkeypatch.setattr(damage, "checksum", lambda tensor: read.append(tensor) or checksum(tensor))
    monkeypatch.setattr(Ranks, "gather", lambda _, work: [work()])
    counts = []
    for ranks, weights_only in [(Ranks(1, 2), False), (Ranks(1, 2), False), (Ranks(0, 2), False), (ALONE, True)]:
        verify(Path("a.ckpt"), ranks, weights_only)
        counts.append(len(read))
    assert counts == [2, 2, 4, 6]


def test_a_shard_of_another_step_is_noticed():
    write_in_two_shares("a.ckpt", 1)
    write_in_two_shares("b.ckpt", 2)
    shutil.copy("b.ckpt/rank-00001-000.safetensors", "a.ckpt")
    with pytest.raises(OmniError, match="is of another checkpoint"):
        verify(Path("a.ckpt"))


def test_shards_without_checksums_still_open_but_what_is_not_finite_is_never_exported(capsys):
    shutil.copytree(STORED, Path(), dirs_exist_ok=True)
    checkpoint = Path("runs/small-2ddebb/checkpoints/step-000002.ckpt")
    shard = checkpoint / "rank-00001-000.safetensors"
    tensors = {key: tensor.clone() for key, tensor in safetensors.torch.load_file(shard).items()}
    next(tensor for key, tensor in tensors.items() if key.startswith("state_dict/")).view(-1)[0] = torch.inf
    safetensors.torch.save_file(tensors, shard)
    verify(checkpoint)
    assert run(["export", "runs/small-2ddebb", "out"]) == 1
    assert "is not finite" in capsys.readouterr().err
    assert not list(Path().glob("*out*")) and not list(Path().glob(".omni*"))
