"""Checks the files of a checkpoint against the checksums that they hold.

A file of `torch.save` is a zip archive, with a CRC-32 of each part. A shard has the checksum of each of its tensors in
its safetensors metadata; those of the first release have none. A file that has passed is not read again by the same
process, unless it has been written since.
"""

import zipfile
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from omni.modules.common.tensor_files import checksum, file_state
from omni.modules.errors import OmniError, require

STEP = "step"  # the entry of a shard's metadata that says which step it is of

_CHUNK_BYTES = 16 << 20
_FILES_REMEMBERED = 1 << 16


def shard_metadata(pieces: Mapping[str, Tensor], step: object) -> dict[str, str]:
    return {STEP: str(step)} | {key: checksum(piece) for key, piece in pieces.items()}


def check_index(file: Path) -> None:
    """Check all of a `torch.save` file but its tensors' values, which is quick."""
    require(zipfile.is_zipfile(file), f"{file.name} is missing or cut off")
    _check_archive(file, with_tensors=False)


def check_values(file: Path, prefix: str = "") -> None:
    """Check the tensors of a file. In a shard, only those whose key begins with `prefix`."""
    _check_values(file.absolute(), prefix, file_state(file))


@lru_cache(maxsize=_FILES_REMEMBERED)
def _check_values(file: Path, prefix: str, state: tuple[int, ...]) -> None:
    if file.suffix != ".safetensors":
        _check_archive(file, with_tensors=True)
        return
    with safe_open(file, "pt") as tensors:
        stored = tensors.metadata() or {}
        for key in tensors.keys() if stored else ():
            if key.startswith(prefix):
                is_intact = checksum(tensors.get_tensor(key)) == stored.get(key)
                require(is_intact, f"{key} in {file.name} is damaged: it does not match its checksum")


def _check_archive(file: Path, with_tensors: bool) -> None:
    with zipfile.ZipFile(file) as archive:
        parts = [part for part in archive.infolist() if with_tensors or "/data/" not in part.filename]
        for part in parts:
            try:
                with archive.open(part) as content:
                    while content.read(_CHUNK_BYTES):  # which compares the CRC at the end
                        pass
            except zipfile.BadZipFile as error:
                raise OmniError(f"{file.name} is damaged: {error}") from error
