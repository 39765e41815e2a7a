"""From what a user gives as `model.policy.chat_template` to the template's text."""

import json
from pathlib import Path
from typing import Any

from omni.modules.errors import OmniError, first_line, require

OPTION = "model.policy.chat_template"
TEMPLATE_FILE = "chat_template.jinja"
# Where earlier models keep it, under the key `chat_template`. A processor's comes before its tokenizer's.
OLDER_TEMPLATE_FILES = ("chat_template.json", "processor_config.json", "tokenizer_config.json")

_FORMS = "Give a Jinja text, a file, or the name or folder of a model that has a template."
_FILE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".json", ".txt")


def template_text(given: str | None) -> str | None:
    """The Jinja text itself, that of a file, or that of a model in a folder or on the hub."""
    if given is None or _is_jinja(given):
        return given
    require(given.strip(), f"{OPTION} is empty. {_FORMS} For the model's own, give null.")
    text = _in_file(Path(given).expanduser()) if _is_file(given) else template_of_model(given)
    require(text and _is_jinja(text), f"{OPTION}: {given} has no chat template. {_FORMS}")
    return text


def template_of_model(name_or_path: str) -> str | None:
    """The chat template of a model in a folder or on the hub, if it has one."""
    files = (_model_file(name_or_path, name) for name in (TEMPLATE_FILE, *OLDER_TEMPLATE_FILES))
    return next(filter(None, (_in_file(file) for file in files if file)), None)


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _is_file(given: str) -> bool:
    """Whether the user means a file. One that is not there must not be asked of the hub."""
    try:
        if Path(given).expanduser().exists():
            return not Path(given).expanduser().is_dir()
    except (OSError, RuntimeError, ValueError) as error:
        raise OmniError(f"{OPTION}: {given[:80]!r} is no path ({first_line(error)[:80]}). {_FORMS}") from error
    require(
        not given.endswith(_FILE_SUFFIXES),
        f"{OPTION}: {given} does not exist. Check the path. A run keeps its template's text, so one that has begun "
        "resumes without the file: omni fit --config RUN/config.yaml",
    )
    return False


def _model_file(name_or_path: str, name: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download  # only here, because it is slow to import

    if (folder := Path(name_or_path).expanduser()).is_dir():
        return folder / name if (folder / name).is_file() else None
    try:
        return Path(hf_hub_download(name_or_path, name))
    except errors.EntryNotFoundError:  # offline, also for a file that is not in the cache
        return None
    except (OSError, ValueError) as error:
        raise OmniError(
            f"{OPTION}: {name_or_path} is no file or folder, nor a model that the hub serves to this machine. {_FORMS}"
            f"\n({first_line(error)})"
        ) from error


def _in_file(file: Path) -> str | None:
    try:
        text = file.read_text(encoding="utf-8-sig")
        found: Any = json.loads(text).get("chat_template") if file.suffix == ".json" else text
        if isinstance(found, list):  # several, by name
            found = {entry["name"]: entry["template"] for entry in found}
    except (OSError, ValueError, AttributeError, LookupError, TypeError) as error:
        raise OmniError(f"{OPTION}: cannot read {file} ({first_line(error)}). {_FORMS}") from error
    found = found.get("default") if isinstance(found, dict) else found
    return found if isinstance(found, str) else None
