"""The images, videos and sounds that a user adds to a question. They are decoded as a row's are."""

import shlex
from contextlib import suppress
from pathlib import Path

from omni.datamodules.media.reader import MediaReader
from omni.modules.errors import OmniError, require
from omni.modules.types.prompts import MediaPart


def open_attachment(kind: str, typed: str) -> MediaPart:
    """`kind` is image, video, audio, or video+audio for a video whose sound the model is to hear."""
    require(typed, f"/{kind} needs a file, as in /{kind} PATH.")
    spellings = [typed]
    with suppress(ValueError):  # a file that is dragged into a terminal comes quoted
        spellings.append(" ".join(shlex.split(typed)))
    try:
        paths = [Path(spelling).expanduser().resolve() for spelling in spellings]
        path = next((path for path in paths if path.is_file()), None)
    except (OSError, RuntimeError, ValueError):
        path = None
    if path is None:
        raise OmniError(f"{typed} is no file on this machine. Check the path.")
    return MediaReader(path.parent).open(kind.partition("+")[0], str(path), use_sound="+" in kind)
