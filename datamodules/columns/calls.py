"""Turns that call tools, and the turns that hold the results.

Such a turn is a (role, text) pair like any other. It carries the rest along, wherever a layout moves it.
"""

from collections.abc import Sequence
from dataclasses import replace

from omni.modules.errors import OmniError, require
from omni.modules.types.prompts import Message, ToolCall

Turn = tuple[str, str]  # role and text


class _Calling(Turn):
    """An assistant's turn that ends with calls."""

    calls: tuple[ToolCall, ...]
    ids: tuple[str | None, ...]


class _Result(Turn):
    """A tool's turn that says which call it answers."""

    call_id: str | None
    tool: str | None


def calling(text: str, calls: Sequence[ToolCall], ids: Sequence[str | None] = ()) -> Turn:
    """An assistant's turn that ends with these calls. A `("tool", text)` turn must follow for each."""
    turn = _Calling(("assistant", text))
    turn.calls = tuple(calls)
    turn.ids = tuple(ids) or (None,) * len(calls)
    return turn


def result(text: str, call_id: str | None, tool: str | None) -> Turn:
    """A tool's turn that need not stand in the order of the calls, since it names its call or its tool."""
    turn = _Result(("tool", text))
    turn.call_id = call_id
    turn.tool = tool
    return turn


def calls_of(turn: Turn) -> tuple[ToolCall, ...]:
    return turn.calls if isinstance(turn, _Calling) else ()


def uses_tools(turns: Sequence[Turn]) -> bool:
    return any(turn[0] == "tool" or calls_of(turn) for turn in turns)


def with_text(turn: Turn, text: str) -> Turn:
    """The same turn with another text."""
    if not isinstance(turn, _Calling | _Result):
        return turn[0], text
    changed = type(turn)((turn[0], text))
    vars(changed).update(vars(turn))
    return changed


def question_index(turns: Sequence[Turn]) -> int:
    """The place of the turn that asks: the last one, or the last user turn if a tool's results end the prompt."""
    last = len(turns) - 1
    if turns[last][0] != "tool":
        return last
    return next((index for index in range(last, -1, -1) if turns[index][0] == "user"), last)


def with_calls(messages: Sequence[Message], turns: Sequence[Turn]) -> tuple[Message, ...]:
    """The messages that were made of these turns, with their calls, and with the results in call order.

    The order changes only now, since markers take a row's media in the order in which they are written.
    """
    if not uses_tools(turns):
        return tuple(messages)
    return tuple(replace(messages[index], calls=calls_of(turns[index])) for index in call_order(turns))


def call_order(turns: Sequence[Turn]) -> list[int]:
    """The turns' places, with results in the order of their calls. Raises unless each call has exactly one."""
    order: list[int] = []
    while (index := len(order)) < len(turns):
        turn = turns[index]
        require(turn[0] != "tool", _WITHOUT_CALL)
        end = next((later for later in range(index + 1, len(turns)) if turns[later][0] != "tool"), len(turns))
        order += [index, *(_paired(turn, turns, range(index + 1, end)) if isinstance(turn, _Calling) else ())]
    return order


_WITHOUT_CALL = (
    "it has a tool's result that follows no call. Give the assistant's turn before it `tool_calls`, "
    "with one call for each result."
)


def _paired(turn: _Calling, turns: Sequence[Turn], places: range) -> list[int]:
    """For each call, the place of its result: by its id, or else by the tool's name, or else in order."""
    require(len(places) <= len(turn.calls), _WITHOUT_CALL)
    found: dict[int, int] = {}
    ids = {place: getattr(turns[place], "call_id", None) if any(turn.ids) else None for place in places}
    for place in sorted(places, key=lambda place: ids[place] is None):
        waiting = [number for number in range(len(turn.calls)) if number not in found]
        if ids[place] is None:
            tool = getattr(turns[place], "tool", None)
            fitting = [number for number in waiting if turn.calls[number].name == tool] or waiting
        elif not (fitting := [number for number in waiting if turn.ids[number] == ids[place]]):
            raise OmniError(f"it has a result for the call {ids[place]}, but no call with that id awaits one. Mend it.")
        found[fitting[0]] = place
    for number, call in enumerate(turn.calls):
        require(
            number in found,
            f"its call of `{call.name}` has no result. Add a `tool` turn for each call, or end the row with the call.",
        )
    return [found[number] for number in range(len(turn.calls))]
