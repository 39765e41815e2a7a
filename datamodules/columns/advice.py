"""The `--data.columns` flags that messages suggest. Each can be pasted into the command as it is."""

import json
import re
import shlex
from collections.abc import Sequence
from typing import Any

import yaml

from omni.datamodules.columns.chat import is_conversation
from omni.datamodules.columns.names import NAMES
from omni.datamodules.columns.roles import Columns
from omni.datamodules.columns.text_roles import is_short_label
from omni.datamodules.tables.processing import UNUSED, ProcessedTable

_SECRETS = re.compile("answer|solution|label|target|gold|truth|rationale|explanation|reject|response|output|cot")


def columns_flag(table: ProcessedTable, **changes: Any) -> str:
    """The flag that makes these changes to a table's mapping. For rows from Python, it is the argument."""
    mapping = {**table.mapping, **changes}
    if not table.files:
        return f"columns={mapping!r}"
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
        cells = columns.values.get(name, ())
        if cells and all(is_conversation(cell) or _is_text(cell) for cell in cells):
            lengths[name] = sum(len(str(cell)) for cell in cells) / len(cells)
    guesses = {}
    if not columns.roles.keys() & {"question", "messages"}:
        guesses["question"] = max(lengths, key=lengths.__getitem__, default="COLUMN")
        lengths.pop(guesses["question"], None)
    if not columns.roles.keys() & {"answer", "response"} and (lengths or not guesses):
        guesses["answer"] = min(lengths, key=lengths.__getitem__, default="COLUMN")
    return columns_flag(table, **guesses)


def object_flag(table: ProcessedTable, column: str, question: dict[str, Any]) -> str:
    """A flag for a question that is an object, as in ARC: its longest text is the question, beside any choices."""
    source = table.source_of(column)
    longest = max(question, key=lambda key: len(question[key]) if isinstance(question[key], str) else 0, default="KEY")
    choices = next((key for key in question if key in NAMES["options"]), None)
    options = {"options": f"{source}.{choices}"} if choices else {}
    return columns_flag(table, question=f"{source}.{longest}", **options)


def showing_flag(table: ProcessedTable, columns: Columns, unused: Sequence[str]) -> str | None:
    """A flag that shows the model the likeliest of these columns. It never offers one that may hold the answer."""
    answers = [cell for name in columns.roles.get("answer", ()) for cell in columns.values[name]]
    wants_choices = "options" not in columns.roles and answers and all(map(is_short_label, answers))
    for name in unused:
        cells = columns.values.get(name, ())
        is_list = name.rpartition(".")[2] in NAMES["options"] or any(isinstance(cell, list) for cell in cells)
        if wants_choices and is_list:
            return columns_flag(table, options=name)
    for name in sorted(unused, key=lambda name: name not in columns.withheld):
        if not _SECRETS.search(name) and list(columns.values.get(name, [None])) != answers:
            role = columns.withheld.get(name, "context")
            shown = [source for other in columns.names(role) for source in table.sources_of(other) or [other]]
            return columns_flag(table, **{role: [*shown, name] if shown else name})
    return None


def _is_text(cell: Any) -> bool:
    """Also true of a list of texts, which may be the accepted answers."""
    items = cell if isinstance(cell, list) else [cell]
    return not any(isinstance(item, list | dict | bytes) for item in items)
