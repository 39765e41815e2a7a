"""Keeps on the disk what it took a pass over a large data set to learn, for later starts and for the other ranks.

An entry is an Arrow stream and a checksum, so loading one runs no code. Its name is a hash of all that it depends on.
"""

import hashlib
import importlib.metadata
import json
import logging
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import datasets
import filelock
import pyarrow

from omni import datamodules
from omni.modules.common.files import writing

log = logging.getLogger(__name__)

Facts = TypeVar("Facts")

MAX_IDLE_DAYS = 30

_LIBRARIES = ("datasets", "numpy", "pillow", "pyarrow")  # which have a say in what a row holds
_CHECKSUM_BYTES = 4
_SILENT_SECONDS = 30


@dataclass(frozen=True)
class Entry:
    """What is kept under one key."""

    facts: Any  # what JSON can hold
    columns: pyarrow.Table = field(default_factory=lambda: pyarrow.table({}))  # mapped, so ranks share its memory


class FileIdentity(NamedTuple):
    """Tells one version of a file from all others."""

    path: str
    inode: int
    size: int
    modified: int
    changed: int


def cache_folder() -> Path:
    return Path(datasets.config.HF_DATASETS_CACHE, "omni")


def cached(key: object, make: Callable[[], Entry], is_current: Callable[[Entry], bool] = lambda _: True) -> Entry:
    """The entry for a key. If there is none, one process makes it, while the others that need it wait.

    The key's `repr` must hold all that the entry depends on, but for Omni's own code and what `is_current` checks.
    """
    name = repr((key, _code_version())).encode()
    path = cache_folder() / f"read-{os.getuid()}" / f"{hashlib.blake2b(name, digest_size=16).hexdigest()}.entry"
    found = _load(path)
    if found and is_current(found):
        return found
    with _turn(path):
        newer = _load(path)
        if newer and newer != found and is_current(newer):
            return newer
        made = make()
        is_stored = _store(path, made)
    return (is_stored and _load(path)) or made


def remembered(key: object, compute: Callable[[], Facts]) -> Facts:
    """Like `cached`, for a result that JSON can hold."""
    return cached(key, lambda: Entry(compute())).facts


def file_identity(file: Path) -> FileIdentity:
    """Changes whenever the file does. Take it before the file is read.

    `cp -p` and `rsync` keep a file's time of modification, but no program can keep its time of change. That clock moves
    in ticks, so this waits until the tick of the last change is over.
    """
    status = file.stat()
    tick = 0.02 if status.st_ctime_ns % 10**9 else 2
    if abs(time.time() - status.st_ctime) < tick:
        time.sleep(tick)
    return FileIdentity(str(file.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@cache
def _code_version() -> str:
    """A hash of the code that reads rows. Omni's version number would miss a change in a checkout."""
    package = Path(datamodules.__file__).parent
    digest = hashlib.blake2b(repr([sys.version, *map(importlib.metadata.version, _LIBRARIES)]).encode())
    for file in sorted([*package.rglob("[!.]*.py"), package.parent / "modules/types/prompts.py"]):
        digest.update(file.read_bytes())
    return digest.hexdigest()


_code_version()  # now, since the files may change under a process that has imported them


@contextmanager
def _turn(path: Path) -> Iterator[None]:
    """Holds the entry's lock, or waits until its holder is done.

    Those who have waited do not take it. If the holder could store nothing, they then work side by side, not in turn.
    """
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # a folder that cannot be written, or one without locks
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            lock = filelock.FileLock(path.with_suffix(".lock"))
            try:
                held.enter_context(lock.acquire(timeout=0))
            except filelock.Timeout:
                _wait_for(lock)
        yield


def _wait_for(lock: filelock.BaseFileLock) -> None:
    try:
        lock.acquire(timeout=_SILENT_SECONDS)
    except filelock.Timeout:
        log.info("Waiting for another process, which reads the same rows and holds %s.", lock.lock_file)
        lock.acquire()
    lock.release()


def _load(path: Path) -> Entry | None:
    """None if it is missing or damaged."""
    try:
        content = pyarrow.memory_map(str(path)).read_buffer()
        if not _is_intact(content):
            return None
        columns = pyarrow.ipc.open_stream(content).read_all()
        entry = Entry(json.loads(columns.schema.metadata[b"facts"]), columns)
    except (OSError, pyarrow.ArrowException):
        return None
    with suppress(OSError):
        os.utime(path)  # it is in use
    return entry


def _store(path: Path, entry: Entry) -> bool:
    """The entry appears whole or not at all, and only its owner can read it."""
    columns = entry.columns.replace_schema_metadata({"facts": json.dumps(entry.facts)})
    _remove_idle(path.parent)
    try:
        with writing(path, 0o600) as unfinished:
            with unfinished.open("wb") as sink, pyarrow.ipc.new_stream(sink, columns.schema) as writer:
                writer.write_table(columns)
            with pyarrow.memory_map(str(unfinished)) as written, unfinished.open("ab") as sink:
                sink.write(_checksum(written.read_buffer()))
    except OSError as error:
        _warn_once(path.parent, error.strerror)
        return False
    return True


def _is_intact(content: pyarrow.Buffer) -> bool:
    end = content.size - _CHECKSUM_BYTES
    return end > 0 and content[end:].to_pybytes() == _checksum(content[:end])


def _checksum(content: pyarrow.Buffer) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)


def _remove_idle(folder: Path) -> None:
    """Only age removes an entry. On a network file system, a run that has it mapped would not survive that."""
    oldest = time.time() - MAX_IDLE_DAYS * 86400
    with suppress(OSError):
        for path in list(folder.iterdir()):
            with suppress(OSError):  # another process was quicker
                if path.stat().st_mtime < oldest:
                    path.unlink()


@cache
def _warn_once(folder: Path, cause: str | None) -> None:
    log.warning(
        "Cannot write to %s (%s), so each rank reads all rows at each start. Make room, or set HF_DATASETS_CACHE.",
        folder,
        cause,
    )
