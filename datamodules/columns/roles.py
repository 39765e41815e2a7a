"""Gives every column of a table a role, or lists it as unused."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from omni.datamodules.columns.chat import ends_with_a_reply, is_conversation
from omni.datamodules.columns.media import NAMED, media_columns
from omni.datamodules.columns.names import CONTEXTS, LABELS, MEDIA_ROLES, NAMES, choice_columns
from omni.datamodules.media.reader import USE_SOUND, MediaReader
from omni.datamodules.rewards.choices import read_options
from omni.datamodules.tables.processing import ProcessedTable
from omni.datamodules.tables.values import Row, column_name, is_blank, nested
from omni.modules.errors import OmniError

TEMPLATE_KWARGS = "chat_template_kwargs"

_SAMPLED_CELLS = 20
_ALWAYS_READ = ("id", USE_SOUND, TEMPLATE_KWARGS)

Values = Mapping[str, Sequence[Any]]  # the first filled cells of each column


@dataclass(frozen=True)
class Columns:
    """What the columns of one table are for. `assign_roles` makes it, and a layout reads its rows by it."""

    roles: Mapping[str, tuple[str, ...]]
    media: Mapping[str, str]  # the kind that each column holds, in the order in which the model sees them
    unused: Sequence[str]  # filled columns that the model is not shown, and that no built-in reward reads
    withheld: Mapping[str, str]  # those of them that are left to the user's reward, with the role that they would have
    values: Values

    def with_role(self, role: str, name: str) -> "Columns":
        unused = [other for other in self.unused if other != name]
        return replace(self, roles={**self.roles, role: (name,)}, unused=unused)

    def names(self, role: str) -> list[str]:
        """The columns that have a role, which may be one of media."""
        return [*self.roles.get(role, ()), *(name for name, kind in self.media.items() if f"{kind}s" == role)]

    def cells(self, row: Row, role: str) -> dict[str, Any]:
        """The filled cells that have this role in a row, by column."""
        return {name: cell for name in self.roles.get(role, ()) if not is_blank(cell := nested(row, name))}

    def first(self, row: Row, role: str) -> tuple[str, Any]:
        """The first of those, with its column. If there is none, it is None, with the column that lacks it."""
        return next(iter(self.cells(row, role).items()), (self.roles.get(role, (role,))[0], None))


def assign_roles(
    table: ProcessedTable, reader: MediaReader, wanted: Collection[str], taken: Collection[str], is_shy: bool
) -> Columns:
    """Finds the columns of a layout's roles, and those that hold media.

    Args:
        table: With the user's `columns` already applied.
        reader: Looks for media files.
        wanted: The roles to look for. Those that the user has mapped are always taken.
        taken: The columns that the layout reads by itself.
        is_shy: The user's reward reads the row, so a column that is not plainly meant for the model may be secret.
    """
    values = _first_cells(table)
    declared = {*table.declared_unused, *_ALWAYS_READ, *(name for name in taken if name not in NAMED)}
    free = {name: cells for name, cells in values.items() if name not in declared}
    allowed = {*wanted, *table.mapping} - {role for role, theirs in table.mapping.items() if theirs is None}
    texts = _TextRoles(free, allowed)
    texts.take_prompt(table.mapping, is_shy)
    texts.take_answer(table.mapping)
    roles = texts.roles
    used = {name for names in roles.values() for name in names}

    candidates = {name: cells for name, cells in values.items() if name in free and name not in used}
    mapped = [name for role in MEDIA_ROLES for name in table.sources_of(role)]
    media = media_columns(candidates, reader, mapped, is_shy)
    for role in (role for role in MEDIA_ROLES if not isinstance(table.mapping.get(role, ""), str)):
        # A list names all the columns of its kind, and null none.
        kept = role if table.mapping[role] else None
        media = {name: kind for name, kind in media.items() if kind != NAMED[role] or name == kept}
    used |= {name if name in values else name.partition(".")[0] for name in media}
    unused = [name for name, cells in free.items() if cells and name not in used]
    withheld = {name: "context" for name in unused if name in CONTEXTS and "context" in allowed}
    if is_shy:
        withheld |= {name: f"{kind}s" for name, kind in media_columns(candidates, reader, mapped, False).items()}
    return Columns(roles, media, unused, withheld, values)


def has_choices(table: ProcessedTable) -> bool:
    """Whether its columns' names say that it offers choices beside the question."""
    columns = set(table.columns) - set(table.declared_unused)
    if table.mapping.get("options", "") is None:
        return False
    return bool(columns & set(NAMES["options"]) or choice_columns(columns))


def _first_cells(table: ProcessedTable) -> dict[str, list[Any]]:
    """It reads on until it has enough of every column, since a second picture may first come in the last row."""
    values: dict[str, list[Any]] = {name: [] for name in table.columns}
    wanted = list(values)
    for index in range(len(table)):
        with suppress(OmniError):  # a bad row is named later
            row = table.row(index)
            for name in wanted:
                if not is_blank(cell := row.get(name)) and not (isinstance(cell, list | dict) and not cell):
                    values[name].append(cell)
        wanted = [name for name in wanted if len(values[name]) < _SAMPLED_CELLS]
        if not wanted:
            break
    return values


class _TextRoles:
    """Hands out the columns that hold no media. None gets two roles, so the order of the steps matters."""

    def __init__(self, values: Values, allowed: Collection[str]) -> None:
        self.roles: dict[str, tuple[str, ...]] = {}
        self._values = values
        self._free = dict(values)
        self._allowed = allowed

    def take_prompt(self, mapped: Collection[str], is_shy: bool) -> None:
        if "question" in mapped:
            self._take("messages", self._conversations(["question"]))
        elif "question" in self._free:
            self._take("messages", ["messages", *self._conversations(NAMES["question"])])
        else:
            self._take("messages", [*NAMES["messages"], *self._conversations(NAMES["question"])])
        self._take("question", ["question"] if "messages" in self.roles else NAMES["question"])
        if "question" in self.roles and (not is_shy or self.roles["question"] == ("instruction",)):
            self._take("question", ["input"])  # Alpaca's, which goes on where the instruction ends
        contexts = ["context"] if "context" in mapped else () if is_shy else CONTEXTS
        self._take("history", [*NAMES["history"], *self._conversations(contexts)])
        self._take("context", contexts, every=True)
        self._take("system", NAMES["system"])
        self._take("tools", NAMES["tools"])

    def take_answer(self, mapped: Collection[str]) -> None:
        for role in {"answer_index", "answer_number"} & set(mapped):
            self._take(role, [role])
        self._take("answer", ["answer", "expected_answer"], every=True)
        self._take("response", ["response"] if "answer" in self.roles else NAMES["response"])
        if not self._has("answer", "answer_index", "answer_number"):
            self._take("answer", NAMES["answer"])
        if self._has("response", "messages"):
            flags = [name for name in NAMES["desirable"] if self._all(name, _is_flag)]
            self._take("desirable", ["desirable", *flags])
        self._take_choices()
        if self._has("options") and not self._has("answer", "answer_index", "answer_number"):
            self._take("answer_index", NAMES["answer_index"])
        if not self._has("answer", "answer_index", "answer_number", "response") and not self._ends_with_a_reply():
            self._take("answer", LABELS)

    def _take_choices(self) -> None:
        self._take("options", [name for name in NAMES["options"] if any(map(_are_choices, self._free.get(name, ())))])
        names = choice_columns(self._free)
        if self._has("options") or not names:
            return
        # Columns named `a` and `b` may as well be the two terms of a sum. They are choices if the answers name them.
        answers = self.roles.get("answer", LABELS)
        if len(names[0]) > 1 or any(self._all(name, lambda cell: column_name(cell) in names) for name in answers):
            self._take("options", names, every=True)

    def _take(self, role: str, names: Sequence[str], every: bool = False) -> None:
        """Gives the role to the first of these columns that is free, or to every one."""
        found = [name for name in dict.fromkeys(names) if name in self._free and role in self._allowed]
        for name in found if every else found[:1]:
            self.roles[role] = (*self.roles.get(role, ()), name)
            del self._free[name]

    def _has(self, *roles: str) -> bool:
        return any(role in self.roles for role in roles)

    def _all(self, name: str, holds: Callable[[Any], bool]) -> bool:
        return bool(cells := self._values.get(name)) and all(map(holds, cells or ()))

    def _conversations(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if any(map(is_conversation, self._free.get(name, ())))]

    def _ends_with_a_reply(self) -> bool:
        return any(ends_with_a_reply(cell) for name in self.roles.get("messages", ()) for cell in self._values[name])


def _are_choices(cell: Any) -> bool:
    """False for a column of that name that holds a reward's settings."""
    try:
        options = read_options(cell)
    except ValueError:
        return isinstance(cell, str)  # choices in a form of their own, which the row will be refused for
    return all(len(label) == 1 for label in options)


def _is_flag(cell: Any) -> bool:
    return str(cell).strip().lower() in ("true", "false")
