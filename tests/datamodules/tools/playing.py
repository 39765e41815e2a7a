"""Plays the model's side of a session."""

from dataclasses import replace

from omni.datamodules.tools.toolbox import open_toolbox
from omni.modules.types.episodes import Episode, Turn
from omni.modules.types.prompts import Message, ToolCall
from tests.helpers import prompt

PROMPT = prompt((Message("user", ("What is it?",)),))
EPISODE = Episode((Turn("1", Message("assistant", ("1",)), 1),), "answer")


def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.

    Returns:
        Their sum.
    """
    return a + b


def sessions(tools=None, environment=None, seeds=(0,), row=None, **limits):
    toolbox = open_toolbox(tools, environment, limits)
    return [toolbox.open(replace(PROMPT, row=row or {}), seed) for seed in seeds]


def begun(*arguments, **keywords):
    [session] = sessions(*arguments, **keywords)
    assert session.reset()().fault is None
    return session


def call(name, /, **arguments):
    return ToolCall(name, arguments)


def start(session, *calls, text="", is_last=False):
    return session.step(text, Message("assistant", (text,), calls), is_last)


def step(session, *calls, **keywords):
    return start(session, *calls, **keywords)()


def texts(feedback):
    return [
        "".join(part if isinstance(part, str) else f"<{part.kind}>" for part in each.parts)
        for each in feedback.messages
    ]


def results(pending):
    return [wait() for wait in list(pending)]


def names(schemas):
    return [schema["function"]["name"] for schema in schemas]
