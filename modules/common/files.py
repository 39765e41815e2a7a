"""The one way in which Omni writes a file: it appears whole, or stays as it was. Nothing here imports torch."""

import glob
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from omni.modules.errors import CannotWrite

_UNFINISHED = "unfinished"


@contextmanager
def writing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Give the block a new file to fill, which then takes the place of `path`. Its folder is created if need be.

    The file gets `mode` less the umask, even if the block replaces it, as safetensors does.
    """
    unfinished = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.{_UNFINISHED}")
    try:
        with writes_to(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            unfinished.touch(mode, exist_ok=False)
            permissions = unfinished.stat().st_mode
            yield unfinished
            if unfinished.stat().st_mode != permissions:
                unfinished.chmod(permissions)
            with unfinished.open("rb") as file:
                os.fsync(file.fileno())  # a network file system may report a full disk only now
            unfinished.replace(path)
    finally:
        with suppress(OSError):
            unfinished.unlink()


def write_whole(path: Path, content: str | bytes) -> None:
    """Write a file so that a reader never finds it missing or half written."""
    with writing(path) as file:
        file.write_bytes(content.encode() if isinstance(content, str) else content)


def append(path: Path, content: bytes) -> None:
    """Add to the end of a file. If that fails, no part of `content` stays."""
    size = path.stat().st_size if path.exists() else 0
    if not size:
        write_whole(path, content)
        return
    with writes_to(path):
        try:
            with path.open("ab") as file:
                file.write(content)
        except OSError:
            os.truncate(path, size)
            raise


def remove_unfinished(path: Path) -> None:
    """Remove what killed writers of `path` have left. No other process may be writing it."""
    for file in path.parent.glob(f".{glob.escape(path.name)}.*.{_UNFINISHED}"):
        file.unlink()


@contextmanager
def writes_to(path: Path) -> Iterator[None]:
    """Turn an `OSError` of the block into a short message about `path`."""
    try:
        yield
    except CannotWrite:
        raise
    except OSError as error:
        raise CannotWrite(error.errno, error.strerror or str(error), str(path)) from error
