"""Setting up torch, Lightning and the Hugging Face libraries for a command that uses them."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import datasets
import transformers
from lightning.fabric.utilities.exceptions import MisconfigurationException

from omni.app.run.stops.causes import out_of_memory
from omni.app.run.stops.failures import ending_together
from omni.app.run.terminal import PrintableFormatter
from omni.modules.errors import OmniError
from omni.modules.methods.display.chatter import silence_chatter


@contextmanager
def using_libraries(on_several_ranks: bool) -> Iterator[None]:
    """Show Omni's log instead of the libraries' chatter, and treat Lightning's complaints as a user's mistakes."""
    _set_up_logging()
    try:
        with ending_together() if on_several_ranks else nullcontext():
            yield
    except MisconfigurationException as error:
        raise OmniError(str(error)) from error
    except (RuntimeError, MemoryError) as error:
        if on_several_ranks and (explained := out_of_memory(error)):  # the others run no model
            raise explained from error
        raise


def _set_up_logging() -> None:
    ours = logging.getLogger("omni")
    if not ours.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(PrintableFormatter())
        ours.addHandler(handler)
        ours.setLevel(logging.INFO)
        ours.propagate = False
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    silence_chatter()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
        datasets.disable_progress_bars()
