"""What the options of TRL, verl and NeMo RL are called in Omni. The table itself is `other_tools.yaml`."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import NamedTuple

import yaml

PAGE = "docs/migration-options.md"
TOOLS = {"trl": "TRL", "verl": "verl", "nemo": "NeMo RL"}

# Too common to tell an option by, without the group before it.
_VAGUE_WORDS = ("name", "path", "enable", "enabled", "mode", "type", "logger", "algorithm", "data", "model", "trainer")


@dataclass(frozen=True)
class Row:
    """Options of other tools that mean the same, and what stands for them in Omni."""

    names: dict[str, list[str]]  # by tool. A name also stands for all keys below it
    omni: list[str]
    note: str
    is_supported: bool  # without an option of Omni's, it may be what Omni does anyway


class Match(NamedTuple):
    """A key that is another tool's option."""

    name: str  # the key, without what lies below that option
    tools: list[str]
    row: Row

    def advice(self, dashes: str) -> str:
        owners = " and ".join(f"{TOOLS[tool]}'s" for tool in self.tools)
        if self.row.omni:
            meant = " and ".join(f"`{dashes}{option}`" for option in self.row.omni)
            verdict = f"It is {owners}. Did you mean {meant}?"
        else:
            verdict = f"It is {owners}, and {'not needed' if self.row.is_supported else 'not supported'}."
        return f"{verdict} {self.row.note}".rstrip()


@cache
def sections() -> dict[str, list[Row]]:
    """The table's rows, under its headings."""
    text = resources.files(__package__).joinpath("other_tools.yaml").read_text(encoding="utf-8")
    return {heading: [_row(entry) for entry in entries] for heading, entries in yaml.safe_load(text).items()}


def find(key: str, options: Collection[str]) -> Match | None:
    """The other tool's option that a key stands for, with dashes or underscores, and under whatever group.

    A key whose last part is that of one of Omni's `options` is taken for another tool's only if all of it fits.
    """
    typed = key.split(".")
    parts = tuple(re.sub(r"[\s-]", "_", key.lower()).split("."))
    if match := _match(key, _by_name().get(parts, [])):
        return match
    is_ours = any(option.rpartition(".")[2] == parts[-1] for option in options)
    if is_ours and parts[0] in options:
        return None
    for length in range(len(parts) - 1, 0, -1):
        if match := _match(".".join(typed[:length]), _by_name().get(parts[:length], [])):
            return match
    for start in range(len(parts) - is_ours):
        end = parts[start:]
        named = _by_name().get(end) or [
            entry for name, entries in _by_name().items() if name[-len(end) :] == end for entry in entries
        ]
        if named and ".".join(end) not in _VAGUE_WORDS:
            return _match(key, named)
    return None


def _match(name: str, entries: list[tuple[str, Row]]) -> Match | None:
    """None unless all tools that have such an option mean the same by it."""
    if not entries or any(row != entries[0][1] for _, row in entries):
        return None
    return Match(name, list(dict.fromkeys(tool for tool, _ in entries)), entries[0][1])


@cache
def _by_name() -> dict[tuple[str, ...], list[tuple[str, Row]]]:
    found: dict[tuple[str, ...], list[tuple[str, Row]]] = {}
    for row in (row for rows in sections().values() for row in rows):
        for tool, names in row.names.items():
            for name in names:
                found.setdefault(tuple(name.split(".")), []).append((tool, row))
    return found


def _row(entry: dict[str, str]) -> Row:
    omni = entry["omni"]
    return Row(
        names={tool: entry[tool].split() for tool in TOOLS if tool in entry},
        omni=[] if omni in ("not supported", "not needed") else omni.split(),
        note=entry.get("note", ""),
        is_supported=omni != "not supported",
    )
