"""Putting an export into its folder. People keep a model card, a git clone and results there, and those stay."""

import hashlib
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

Listing = dict[str, str | None]  # the files that an export wrote, with their hashes. Older ones lack the weights'.

_SCRATCH = ".omni-export"
# Libraries go by these, so none may be left over: they would take an adapter for a whole model, or the reverse.
_DECISIVE = ("config.json", peft_folder.CONFIG, "chat_template.jinja", "chat_template.json")
_WEIGHTS = ("model.safetensors", peft_folder.WEIGHTS, WEIGHTS_INDEX)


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


def check_same_kind(out: Path, adapter: bool, source: str, fingerprint: str | None) -> None:
    """Refuse to replace an export that the same code, run again, would not have written.

    The base model counts as the same if its name is, since that code may also have trained it anew.
    """
    remedy = "Choose a new folder, or replace it with overwrite=True."
    try:
        record = export_record(out)
    except OmniError as error:
        raise OmniError(f"{out / EXPORT_RECORD} is damaged, so it is unclear what {out} holds. {remedy}") from error
    if record is None:
        return
    kinds = {True: "an adapter", False: "a whole model"}
    was_adapter = peft_folder.CONFIG in (record.get("files") or ())
    require(
        was_adapter == bool(adapter),
        f"{out} holds {kinds[was_adapter]}, and this is {kinds[not was_adapter]}. {remedy}",
    )
    require(
        record.get("source") == source or (fingerprint and record.get("base_fingerprint") == fingerprint),
        f"{out} holds a model that was trained from {record.get('source')}, and this one is from {source}. {remedy}",
    )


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
    incoming: Listing = (export_record(new) or {})["files"]
    earlier = _written_before(out)
    # All are read before any goes, since that takes long for weights.
    edited = {name for name, digest in earlier.items() if _is_edited(out / name, digest, incoming.get(name))}
    for name in earlier:
        if name not in edited:
            (out / name).unlink()
        elif name.endswith(".safetensors"):
            _set_aside(out / name)
    if (out / CARD).is_file() and base_card.is_file() and _hash(out / CARD) == _hash(base_card):
        (out / CARD).unlink()
    for name in (*_DECISIVE, *_WEIGHTS):
        if name not in incoming and (out / name).exists():
            _set_aside(out / name)
    (new / EXPORT_RECORD).replace(out / EXPORT_RECORD)
    for name, digest in incoming.items():
        users = out / name
        if users.exists() and _is_document(name):
            if name == CARD and digest != _hash(users):
                log.warning("%s is your own, and stays. Check that it still describes the model.", users)
            continue
        if users.exists() and (not users.is_file() or digest != _hash(users)):
            _set_aside(users)
        (new / name).replace(users)


def _is_edited(file: Path, written: str | None, incoming: str | None) -> bool:
    """Whether removing the file would lose something. Without a hash, its time must tell: the record came last."""
    if written is None:
        return file.stat().st_mtime > file.with_name(EXPORT_RECORD).stat().st_mtime
    return _hash(file) not in (written, incoming)


def _set_aside(file: Path) -> None:
    names = (file.with_name(f"{file.name}.{number}.kept") for number in count(1))
    kept = file.rename(next(name for name in names if not name.exists()))
    log.warning("%s was not as Omni had written it. That version is now %s.", file, kept.name)


def _written_before(out: Path) -> Listing:
    """The first release kept no list, and a list may be damaged. Then only the weights are known to be Omni's."""
    if not (out / EXPORT_RECORD).is_file():
        return {}
    try:
        listed = (export_record(out) or {}).get("files")
    except OmniError:
        listed = None
    if not isinstance(listed, dict):
        index = json.loads((out / WEIGHTS_INDEX).read_bytes()) if (out / WEIGHTS_INDEX).is_file() else {}
        listed = dict.fromkeys([*_WEIGHTS, *index.get("weight_map", {}).values()])
    return {file.name: listed[file.name] for file in out.iterdir() if file.name in listed and file.is_file()}


def _is_document(name: str) -> bool:
    """Whether a file is for people, and not for loading the model."""
    return name.lower().endswith(".md") or name.upper().startswith(("README", "LICENSE", "NOTICE"))


def _hash(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, xxhash.xxh3_64).hexdigest()
