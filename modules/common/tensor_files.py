"""Writing tensors to files, and the checksum by which a stored tensor is known."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.utils.serialization import config as serialization

from omni.modules.common.files import writing


def write_safetensors(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    with writing(path) as file:
        try:
            save_file(dict(tensors), file, metadata)
        except SafetensorError as error:  # its word for a full disk too
            raise OSError(str(error)) from error


def write_torch_file(content: Any, path: Path) -> None:
    """As `torch.save`, which makes a zip archive with a CRC-32 of each part."""
    with writing(path) as unfinished, unfinished.open("wb") as file:
        try:
            with serialization.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
                torch.save(content, file)
        except RuntimeError as error:  # torch stumbles as it closes the archive, which hides the cause
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def checksum(tensor: Tensor) -> str:
    """The XXH3 hash of a tensor in host memory, with its dtype and shape. This is a stored format."""
    digest = xxhash.xxh3_64(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    digest.update(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def file_state(path: Path) -> tuple[int, ...]:
    """Changes whenever a program writes the file: `cp -p` and `rsync` keep its time of modification, not of change."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
