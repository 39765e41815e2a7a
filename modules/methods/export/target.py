"""Putting an export into its folder. People keep a model card, a git clone and results there, and those stay."""

import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import filelock
import xxhash

from omni.modules.common.export_record import EXPORT_RECORD, export_record
from omni.modules.common.files import writes_to
from omni.modules.errors import CannotWrite, OmniError, require
from omni.modules.families.loading import peft_folder
from omni.modules.methods.export.card import CARD
from omni.modules.methods.export.side_files import WEIGHTS_INDEX

log = logging.getLogger(__name__)

Listing = dict[str, str | None]  # the files that an export wrote, with the hash of each but the weights

_SCRATCH = ".omni-export"
# Libraries go by these, so none may be left over: they would take an adapter for a whole model, or the reverse.
_DECISIVE = ("config.json", peft_folder.CONFIG, "chat_template.jinja", "chat_template.json")


def check_target(out: Path, overwrite: bool) -> None:
    """Refuse to write over anything but an earlier export, and over that only if asked to.

    A folder that holds only hidden files and documents, as a new clone does, counts as empty.
    """
    if not out.exists():
        return
    if out.is_dir() and all(path.name.startswith(".") or _is_document(path.name) for path in out.iterdir()):
        return
    require((out / EXPORT_RECORD).is_file(), f"{out} exists and is not an earlier export. Choose a new folder.")
    require(overwrite, f"{out} exists. Choose a new folder, or add --overwrite.")


def check_not_the_source(out: Path, source_folders: Sequence[Path]) -> None:
    require(
        out.resolve() not in {folder.resolve() for folder in source_folders},
        f"{out} is the model from which the run began, and its checkpoints need it as it is. Choose another folder.",
    )


def list_files(folder: Path) -> Listing:
    return {file.name: _hash(file) for file in sorted(folder.iterdir()) if file.name != EXPORT_RECORD}


@contextmanager
def exporting(out: Path, base_card: Path) -> Iterator[Path]:
    """Give the block an empty folder to fill. Only if it succeeds does anything change in `out`.

    `base_card` is the base model's own card, of which an export of the first release has a copy.
    """
    is_there = out.is_dir()  # it may be a link or a mount, so it is filled and not replaced
    try:
        with writes_to(out), _alone_in(out / _SCRATCH if is_there else out.with_name(f".{out.name}{_SCRATCH}")) as new:
            yield new
            if is_there:
                _replace_files(out, new, base_card)
            else:
                new.rename(out)
    except CannotWrite as error:  # which names a file of the scratch folder
        raise CannotWrite(error.errno, error.strerror, str(out)) from error


@contextmanager
def _alone_in(scratch: Path) -> Iterator[Path]:
    """An empty folder in `scratch`, which is removed afterwards. What a killed export has left there goes first."""
    scratch.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(scratch / "lock", timeout=0)
    try:
        lock.acquire()
        shutil.rmtree(scratch / "new", ignore_errors=True)
        (scratch / "new").mkdir()
        yield scratch / "new"
    except filelock.Timeout as error:
        raise OmniError(f"Another export is writing there. Wait for it. If none is, remove {scratch}.") from error
    finally:
        if lock.is_locked:
            shutil.rmtree(scratch / "new", ignore_errors=True)
            lock.release()
            shutil.rmtree(scratch, ignore_errors=True)
        with suppress(OSError):  # it is empty if not even the lock could be written
            scratch.rmdir()


def _replace_files(out: Path, new: Path, base_card: Path) -> None:
    """The old files go first, so that a folder that is left halfway lacks weights, and never mixes two steps."""
    incoming = list_files(new)
    for name, digest in _written_before(out).items():
        if (out / name).is_file() and digest in (None, _hash(out / name)):
            (out / name).unlink()
    if (out / CARD).is_file() and base_card.is_file() and _hash(out / CARD) == _hash(base_card):
        (out / CARD).unlink()
    for name in _DECISIVE:
        if name not in incoming and (out / name).exists():
            _set_aside(out / name)
    (new / EXPORT_RECORD).replace(out / EXPORT_RECORD)
    for name, digest in incoming.items():
        users = out / name
        if users.exists() and _is_document(name):
            if name == CARD and digest != _hash(users):
                log.warning("%s is your own, and stays. Check that it still describes the model.", users)
            continue
        if users.exists() and (digest is None or digest != _hash(users)):
            _set_aside(users)
        (new / name).replace(users)


def _set_aside(file: Path) -> None:
    names = (file.with_name(f"{file.name}.{number}.kept") for number in count(1))
    kept = file.rename(next(name for name in names if not name.exists()))
    log.warning("%s was not as Omni had written it. That version is now %s.", file, kept.name)


def _written_before(out: Path) -> Listing:
    """The first release kept no list, and a list may be damaged. Then only the weights are known to be Omni's."""
    try:
        listed = (export_record(out) or {}).get("files")
    except OmniError:
        listed = None
    if not isinstance(listed, dict):
        index = json.loads((out / WEIGHTS_INDEX).read_bytes()) if (out / WEIGHTS_INDEX).is_file() else {}
        listed = dict.fromkeys(
            ["model.safetensors", peft_folder.WEIGHTS, WEIGHTS_INDEX, *index.get("weight_map", {}).values()]
        )
    return {file.name: listed[file.name] for file in out.iterdir() if file.name in listed}


def _is_document(name: str) -> bool:
    """Whether a file is for people, and not for loading the model."""
    return name.lower().endswith(".md") or name.upper().startswith(("README", "LICENSE", "NOTICE"))


def _hash(file: Path) -> str | None:
    return None if file.suffix == ".safetensors" else xxhash.xxh3_64_hexdigest(file.read_bytes())
