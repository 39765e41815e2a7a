"""The `--data.columns` flags that messages suggest. Each can be pasted into the command as it is."""

import json
import shlex
from typing import Any

import yaml

from omni.datamodules.columns.chat import is_conversation
from omni.datamodules.columns.roles import Columns
from omni.datamodules.tables.processing import UNUSED, ProcessedTable


def columns_flag(table: ProcessedTable, **changes: Any) -> str:
    """The flag that makes these changes to a table's mapping."""
    mapping = {**table.mapping, **changes}
    text = yaml.safe_dump(mapping, default_flow_style=True, allow_unicode=True, sort_keys=False, width=1 << 20)
    text = json.dumps(mapping, ensure_ascii=False) if "'" in text else text  # which a shell would need escaped
    return f"--{table.option} {shlex.quote(text.strip())}"


def unused_flag(table: ProcessedTable, *names: str) -> str:
    """The flag that keeps these columns from the model."""
    return columns_flag(table, **{UNUSED: [*table.sources_of(UNUSED), *names]})


def guessed_flag(table: ProcessedTable, columns: Columns) -> str:
    """A flag for what a table lacks: its longest text as the question, and its shortest as the answer."""
    lengths = {}
    for name in columns.unused:
        cells = columns.values[name]
        if all(is_conversation(cell) or not isinstance(cell, list | dict | bytes) for cell in cells):
            lengths[name] = sum(len(str(cell)) for cell in cells) / len(cells)
    guesses = {}
    if not columns.roles.keys() & {"question", "messages"}:
        guesses["question"] = max(lengths, key=lengths.__getitem__, default="COLUMN")
        lengths.pop(guesses["question"], None)
    if not columns.roles.keys() & {"answer", "response"} and (lengths or not guesses):
        guesses["answer"] = min(lengths, key=lengths.__getitem__, default="COLUMN")
    return columns_flag(table, **guesses)
