"""What surrounds every call of a family's processor."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from omni.modules.errors import OmniError, first_line


@contextmanager
def refusal_as_bad_row() -> Iterator[None]:
    """Only around the processor, which may raise anything for odd media. From a tower that would be our fault."""
    try:
        yield
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        is_ours = frame.f_globals.get("__name__", "").startswith("omni.")
        if is_ours and not isinstance(error, ValueError | ZeroDivisionError):  # those two come of a thin strip
            raise
        message = f"the model's processor fails on it ({first_line(error)}). If an image is very thin, pad it."
        raise OmniError(message) from error


@contextmanager
def processing() -> Iterator[None]:
    """For a processor that computes. On a CPU, the trainer's autocast would reach it, and round a sound's spectra."""
    with refusal_as_bad_row(), torch.autocast("cpu", enabled=False):
        yield
