"""What the options of TRL, verl and NeMo RL are called in Omni. The table itself is `other_tools.yaml`."""

import difflib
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
    verdict: str = ""  # without an option of Omni's: `not needed` or `not supported`

    def suggestion(self, dashes: str) -> str:
        meant = " and ".join(f"`{dashes}{option}`" for option in self.omni)
        return f"Did you mean {meant}? {self.note}".rstrip()


class Match(NamedTuple):
    """A key that is another tool's option."""

    name: str  # the key, without what lies below that option
    tools: list[str]
    row: Row

    def advice(self, dashes: str) -> str:
        """Whose option it is, and what to write in its place."""
        owners = " and ".join(f"{TOOLS[tool]}'s" for tool in self.tools)
        if self.row.omni:
            return f"It is {owners}. {self.row.suggestion(dashes)}"
        return f"It is {owners}, and {self.row.verdict}. {self.row.note}".rstrip()


@cache
def sections() -> dict[str, list[Row]]:
    """The table's rows, under its headings."""
    text = resources.files(__package__).joinpath("other_tools.yaml").read_text(encoding="utf-8")
    return {heading: [_row(entry) for entry in entries] for heading, entries in yaml.safe_load(text).items()}


def find(key: str, options: Collection[str]) -> Match | None:
    """The other tool's option that a key stands for, with dashes or underscores, and under whatever group.

    None for a key that is more likely one of Omni's `options`, mistyped or under a wrong group.
    """
    parts = tuple(re.sub(r"[\s-]", "_", key.lower()).split("."))
    if f"model.{key}" in options:
        return None
    if match := _match(key, _by_name().get(parts, [])):
        return match
    for length in range(len(parts) - 1, 0, -1):
        if match := _match(".".join(key.split(".")[:length]), _by_name().get(parts[:length], [])):
            return match
    is_in_our_group = parts[0] in options or f"model.{parts[0]}" in options
    owners = [] if is_in_our_group or len(parts) == 1 else _owners_of_group(parts[0])
    if not owners and any(option.rpartition(".")[2] == parts[-1] for option in options):
        return None
    for start in range(len(parts)):
        if named := _ending_in(parts[start:]):
            return _match(key, named) or _unlisted(key, owners)
    return _unlisted(key, owners)


def find_similar(key: str) -> Match | None:
    """The other tool's option of which a key's last part may be a mistyped form."""
    last = key.replace("-", "_").rpartition(".")[2]
    similar = difflib.get_close_matches(last, {name[-1] for name in _by_name()}, n=1, cutoff=0.85)
    return _match(key, _ending_in((similar[0],))) if similar else None


def _ending_in(end: tuple[str, ...]) -> list[tuple[str, Row]]:
    """The option of this very name, or else all whose names end so."""
    if ".".join(end) in _VAGUE_WORDS:
        return []
    longer = [entry for name, entries in _by_name().items() if name[-len(end) :] == end for entry in entries]
    return _by_name().get(end, longer)


def _owners_of_group(group: str) -> list[str]:
    tools = (tool for name, entries in _by_name().items() if name[:-1][:1] == (group,) for tool, _ in entries)
    return list(dict.fromkeys(tools))


def _unlisted(key: str, owners: list[str]) -> Match | None:
    """For a key in another tool's group that the table lacks."""
    return Match(key, owners, Row({}, [], f"{PAGE} lists those that are.", "not supported")) if owners else None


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
    has_option = not entry["omni"].startswith("not ")
    return Row(
        names={tool: entry[tool].split() for tool in TOOLS if tool in entry},
        omni=entry["omni"].split() if has_option else [],
        note=entry.get("note", ""),
        verdict="" if has_option else entry["omni"],
    )
