"""`model.policy.chat_template` in the place of a model's own: what to tell of it, and how an export carries it."""

import json
import re
from pathlib import Path
from typing import Any

from omni.modules.common.files import write_whole
from omni.modules.settings.chat_template import OLDER_TEMPLATE_FILES, TEMPLATE_FILE

# How the special tokens of chat templates are spelt. Tags such as <think> are often meant as ordinary text.
_SPECIAL = re.compile(r"<[|\uff5c][^<>\s]+[|\uff5c]>|<(?:start|end)_of_\w+>|\[/?INST\]")


def missing_tokens(frame: str, tokenizer: Any) -> list[str]:
    """What looks like a special token in a template's own text, but is none to this tokenizer."""
    vocabulary = tokenizer.get_vocab()
    return [token for token in dict.fromkeys(_SPECIAL.findall(frame)) if token not in vocabulary]


def write_template(text: str, folder: Path) -> None:
    """Make this the only chat template of a model folder."""
    write_whole(folder / TEMPLATE_FILE, text)
    for file in (folder / name for name in OLDER_TEMPLATE_FILES):
        fields = json.loads(file.read_bytes()) if file.is_file() else {}
        if fields.pop("chat_template", None) is None:
            continue
        if fields:
            write_whole(file, json.dumps(fields, indent=2) + "\n")
        else:
            file.unlink()
