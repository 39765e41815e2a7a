"""Cheap stand-ins for the hash of a file, where every file of a data set must be told from the others at each start."""

import hashlib
import io
from pathlib import Path

_PIECE_BYTES = 8192


def sketch(content: Path | bytes) -> bytes:
    """A hash of the size, the middle and the end. Equal files have equal sketches, and compressed ones hardly else.

    Held-out rows are chosen by it, so it must never change.
    """
    with content.open("rb", buffering=0) if isinstance(content, Path) else io.BytesIO(content) as file:
        size = file.seek(0, io.SEEK_END)
        result = hashlib.blake2b(str(size).encode(), digest_size=16)
        for start in (size // 2 - _PIECE_BYTES, size - _PIECE_BYTES):
            file.seek(max(start, 0))
            result.update(file.read(_PIECE_BYTES))
    return result.digest()
