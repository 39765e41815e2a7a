"""Choices that stand beside the question: how the model is shown them, and which one the answer names."""

import re
import string
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from omni.datamodules.columns.advice import columns_flag
from omni.datamodules.columns.roles import Columns
from omni.datamodules.rewards.choices import read_options
from omni.datamodules.rewards.references import accepted_answers
from omni.datamodules.tables.processing import ProcessedTable
from omni.datamodules.tables.values import Row, is_blank, text_of
from omni.modules.errors import OmniError, require

Options = Mapping[str, str]  # from letter to text

_JUDGED_ROWS = 1000


class Choices:
    """Reads the choices of one table's rows."""

    def __init__(self, table: ProcessedTable, columns: Columns) -> None:
        self._table = table
        self._columns = columns
        self._first_index: int | None = None
        if "options" in columns.roles:
            self._first_index = table.remembered(("first choice", columns.roles), self._find_first_index)

    def options(self, row: Row) -> Options:
        """The row's choices. A row with an open question has none."""
        if not (names := self._columns.roles.get("options")):
            return {}
        cells = self._columns.cells(row, "options")
        if len(names) > 1:
            letters = dict(zip(names, string.ascii_uppercase, strict=False))
            return {letters[name]: text_of(cell, name) for name, cell in cells.items()}
        try:
            return read_options(*cells.values()) if cells else {}
        except ValueError as error:
            raise OmniError(
                f'its `{names[0]}` cannot be read as choices. Write them as ["milk", "water"], or keep them from the '
                f"model with {columns_flag(self._table, options=None)}."
            ) from error

    def letter(self, row: Row, options: Options) -> str | None:
        """The letter of the right choice, if the row gives its number."""
        if self._first_index is None or not options:
            return None
        column, cell = self._numbered_answer(row)
        if _number(cell) is None:
            return None
        letters: dict[int | None, str] = dict(enumerate(options, self._first_index))
        last = self._first_index + len(options) - 1
        require(
            _number(cell) in letters,
            f"its `{column}` is {cell}, but its choices count from {self._first_index} to {last}. Correct it.",
        )
        return letters[_number(cell)]

    def are_numbered_in(self, prompt: str, options: Options) -> bool:
        """Whether the prompt shows the choices under the numbers that the answers use."""
        if self._first_index is None or not options:
            return False
        squeezed = " ".join(prompt.split())
        return all(_stands_in(squeezed, str(n), text) for n, text in enumerate(options.values(), self._first_index))

    def _numbered_answer(self, row: Row) -> tuple[str, Any]:
        role = next((role for role in ("answer_index", "answer_number") if role in self._columns.roles), "answer")
        return self._columns.first(row, role)

    def _find_first_index(self) -> int | None:
        """0 or 1 if the answers count the choices from there, and None if they are letters or texts."""
        if "answer_index" in self._columns.roles or "answer_number" in self._columns.roles:
            return int("answer_index" not in self._columns.roles)
        pairs = list(islice(self._answers_and_options(), _JUDGED_ROWS))
        numbers = [(number, len(options)) for cell, options in pairs if (number := _number(cell)) is not None]
        are_values = sum(str(_number(cell)) in {*options, *options.values()} for cell, options in pairs)
        # A few odd answers, such as -1 for an unknown one, make bad rows and decide nothing.
        numbers = [(number, count) for number, count in numbers if 0 <= number <= count]
        if 2 * len(numbers) <= len(pairs) or are_values > 0.9 * len(pairs):
            return None
        has_zero = any(number == 0 for number, _ in numbers)
        has_count = any(number == count for number, count in numbers)
        column = self._table.source_of(self._columns.roles["answer"][0])
        require(
            has_zero != has_count,
            f"In {self._table.origin}, `{column}` numbers the right one of `{self._columns.roles['options'][0]}`, "
            f"but its values do not show whether the first is 0 or 1. For 0, add "
            f"{columns_flag(self._table, answer_index=column)}. For 1, add "
            f"{columns_flag(self._table, answer_number=column)}.",
        )
        return int(has_count)

    def _answers_and_options(self) -> Iterator[tuple[Any, Options]]:
        for index in range(len(self._table)):
            with suppress(OmniError):  # a bad row is named later
                row = self._table.row(index)
                if (options := self.options(row)) and not is_blank(cell := self._columns.first(row, "answer")[1]):
                    yield cell, options


def listing(options: Options, prompt: str, answer: str) -> str:
    """The lines that show the choices below the question. Empty if the prompt has them already.

    They get letters unless the answer is a choice's text, so that the model answers in the form that is graded.
    """
    if not any(options.values()):
        return ""
    accepted = accepted_answers(answer)
    is_text = any(text in options.values() and text.upper() not in options for text in accepted)
    squeezed = " ".join(prompt.split())
    if all(_stands_in(squeezed, "" if is_text else letter, text) for letter, text in options.items()):
        return ""
    if is_text:
        return "\n".join(["Choices:", *(f"- {text}" for text in options.values())])
    return "\n".join(f"{letter}. {text}" for letter, text in options.items())


def _stands_in(prompt: str, letter: str, text: str) -> bool:
    """Whether the prompt has this text, as a whole, and after this letter if there is one."""
    text = " ".join(text.split())
    start = -1
    while text and (start := prompt.find(text, start + 1)) >= 0:
        end = start + len(text)
        before = prompt[max(start - 8, 0) : start]
        is_whole = not before[-1:].isalnum() and not prompt[end : end + 1].isalnum()
        if is_whole and (not letter or re.search(rf"(?<![A-Z]){letter}\W+\Z", before, re.IGNORECASE)):
            return True
    return not text


def _number(cell: Any) -> int | None:
    """The whole number that a cell holds, if it does."""
    cell = cell[0] if isinstance(cell, list) and len(cell) == 1 else cell
    with suppress(OmniError):
        if re.fullmatch(r"-?[0-9]{1,9}(\.0)?", text := text_of(cell, "")):
            return int(float(text))
    return None
