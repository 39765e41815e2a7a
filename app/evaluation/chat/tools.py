"""The tools of a chat: which they are, how their calls are shown, and what the conversation keeps of them."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import yaml

from omni.app.run.records import Record
from omni.app.run.stops.unplayable import require_playable, returned_media
from omni.datamodules.tools.settings import as_environment
from omni.datamodules.tools.toolbox import Toolbox, open_toolbox
from omni.modules.common.console import shortened
from omni.modules.encoding.encoder import Encoder
from omni.modules.errors import OmniError, first_line
from omni.modules.families.family import Family
from omni.modules.types.episodes import Turn
from omni.modules.types.prompts import Message

_NONE = ("none", "null", "")
_SHOWN_CHARACTERS = 1000


@dataclass(frozen=True)
class RunTools:
    """What a run's configuration says about tools. Nothing is loaded before `open`."""

    entries: Any = None  # as `data.tools` takes them
    limits: Record = field(default_factory=dict)
    environment: str | None = None  # only its name, since a chat has no row to begin it with

    @classmethod
    def of_data(cls, data: Record) -> "RunTools":
        """Those of the run's first data set, as its prompt is."""
        first = next(iter(data["train"].values())) if isinstance(data["train"], dict) else None
        own = {key: value for key, value in first.items() if value is not None} if isinstance(first, dict) else {}
        settings = data | own
        environment = as_environment(settings.get("environment"))
        return cls(settings.get("tools"), data.get("tool_limits") or {}, environment.name if environment else None)

    def with_flags(self, typed: Sequence[str] | None) -> "RunTools":
        """With the values of `--tools`, if there are any, in place of the entries."""
        return self if typed is None else replace(self, entries=[entry for text in typed for entry in _entries(text)])

    def open(self, family: Family) -> Toolbox | None:
        """Load the tools, and refuse a model that cannot use them."""
        try:
            toolbox = open_toolbox(self.entries, limits=self.limits)
            if toolbox is not None:
                require_playable(family, {"tools": toolbox.schemas()}, returned_media(self.entries))
        except OmniError as error:
            raise OmniError(f"{error}\nIn a chat, --tools names the tools, and `--tools none` does without.") from error
        return toolbox


def exchange(turn: Turn) -> Iterator[str]:
    """A turn's calls as they were understood, each with its result."""
    for index, call in enumerate(turn.reply.calls):
        arguments = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in call.arguments.items())
        yield "  call: (malformed)" if call.fault else f"  call: {call.name}({', '.join(arguments)})"
        for result in turn.results[index : index + 1]:  # the last turn has none
            parts = (part if isinstance(part, str) else f"[{part.kind}: {part.name}]" for part in result.parts)
            text = shortened(" ".join(parts), _SHOWN_CHARACTERS)
            yield f"  result: {textwrap.indent(text, '    ').lstrip()}"


def as_history(turns: Sequence[Turn], unfinished: str | None, encoder: Encoder) -> list[Message]:
    """The messages that later questions follow. They end with the model's words, as every template expects.

    Calls that a template could not write out again, or that got no result, stay as the text that the model wrote.
    """
    answered = turns if unfinished is not None else turns[:-1]
    messages = []
    for turn in answered:
        calls = turn.reply.calls
        is_writable = all(call.fault is None for call in calls)
        is_writable &= len(calls) == 1 or encoder.text.dialect.takes_several_calls
        messages += [turn.reply if is_writable else Message("assistant", (turn.text,)), *turn.results]
    return [*messages, Message("assistant", (turns[-1].text if unfinished is None else unfinished,))]


def _entries(text: str) -> list[Any]:
    """One value of `--tools`: a name, or YAML for an entry or a list of them."""
    if not text.lstrip().startswith(("[", "{")):
        return [] if text.strip().lower() in _NONE else [text]
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise OmniError(
            f"--tools {text} is no YAML ({first_line(error)}). Write it as '[zoom, calculator]'."
        ) from error
    return value if isinstance(value, list) else [value]
