"""The settings in the JSON files of a tokenizer or a processor."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omni.modules.common.files import write_whole
from omni.modules.errors import OmniError, first_line

_TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json")
_LABELS = ("_type", "_class", "auto_map", "_version", "chat_template")  # the ends of names that are no settings


def saved_fields(file: Path) -> dict[str, Any]:
    """Those of a JSON file. One that is not there has none."""
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise OmniError(f"Cannot read {file} ({first_line(error)}). Save or download it again.") from error


def saved_eos_token(folder: Path) -> str | None:
    """The end-of-sequence token of the tokenizer in that folder, if it has one."""
    tokens = (saved_fields(folder / name).get("eos_token") for name in _TOKENIZER_FILES)
    token = next(filter(None, tokens), None)
    return token.get("content") if isinstance(token, dict) else token


def write_eos_token(token: str, folder: Path) -> None:
    """Make this the end-of-sequence token of the tokenizer in that folder."""
    for file in (folder / name for name in _TOKENIZER_FILES):
        if fields := saved_fields(file):
            write_whole(file, json.dumps(fields | {"eos_token": token}, indent=2) + "\n")


def saved_image_settings(folder: Path) -> dict[str, Any]:
    """Those of the image processor in that folder, from the newer file or else the older."""
    newer = saved_fields(folder / "processor_config.json").get("image_processor")
    return newer or saved_fields(folder / "preprocessor_config.json")


def saved_video_settings(folder: Path) -> dict[str, Any]:
    """Those of the video processor in that folder, from the newer file or else the older."""
    newer = saved_fields(folder / "processor_config.json").get("video_processor")
    return newer or saved_fields(folder / "video_preprocessor_config.json")


def differences(saved: Mapping[str, Any], used: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of `saved` for which `used` has another value. Both are compared as JSON would hold them."""
    saved, used = (json.loads(json.dumps(fields, default=str)) for fields in (saved, used))
    settings = {name: value for name, value in saved.items() if value is not None and not name.endswith(_LABELS)}
    return {name: value for name, value in settings.items() if used.get(name, value) != value}
