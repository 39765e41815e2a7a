"""Lets a repository's own model code, written for transformers 4, run under 5.19."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from accelerate import init_empty_weights
from transformers import utils
from transformers.generation import utils as generation

from omni.modules.errors import OmniError, first_line


@contextmanager
def explained_imports(path: str) -> Iterator[None]:
    """Around the import of a repository's code: supply what it misses, and explain a failure."""
    # Older code imports these removed names, and uses them only to generate.
    for module, name, value in (
        (generation, "NEED_SETUP_CACHE_CLASSES_MAPPING", {}),
        (utils, "is_quanto_available", lambda: False),
    ):
        if not hasattr(module, name):
            setattr(module, name, value)
    try:
        yield
    except ImportError as error:
        raise OmniError(
            f"The code of {path} cannot be imported: {first_line(error)}. Install what it needs, or adapt a local "
            "copy of it to the transformers of constraints.txt."
        ) from error


def recompute_buffers(model: Any, build: Callable[[], Any]) -> None:
    """Fill the buffers that no checkpoint stores, such as rotary frequencies, from a newly built model.

    5.19 leaves them to `_init_weights`. Older code computes them in its constructor alone, so they would silently hold
    whatever was in memory.
    """
    with init_empty_weights(include_buffers=False):
        built = build()
    stored = built.state_dict()
    for name, buffer in built.named_buffers():
        if name not in stored:
            model.get_buffer(name).copy_(buffer)
