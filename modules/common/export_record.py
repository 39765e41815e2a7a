"""The file by which an export is known. It names the source, the steps, the held-out rows and the files written."""

import json
from pathlib import Path
from typing import Any

from omni.modules.errors import OmniError

EXPORT_RECORD = "omni_export.json"
EXPORT_FORMAT = 1


def export_record(folder: Path) -> dict[str, Any] | None:
    """The content of an export's `omni_export.json`. None if there is none."""
    path = folder / EXPORT_RECORD
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else None
    except (OSError, ValueError, TypeError) as error:
        raise OmniError(f"Cannot read {path} ({error}). Export the model again with --overwrite.") from error
