"""Paths as users write them. This file loads no library, so any command may import it."""

import os


def repair_backslashes(written: str, base: str | os.PathLike[str] = "") -> str:
    """A path that was written on Windows, with `/` for `\\`. One that exists below `base` as it is written stays."""
    # Unlike `Path.exists`, this takes a name that is too long for one that does not exist.
    exists = "\\" in written and os.path.exists(os.path.join(base, written))  # noqa: PTH110, PTH118
    return written if exists else written.replace("\\", "/")
