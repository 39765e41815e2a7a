"""What every origin of tools provides: a function, an environment class, an MCP server, a NeMo Gym server.

A toolbox joins several providers. It validates the calls, and sees to limits, order and failures for all of them.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from omni.modules.types.episodes import Episode
from omni.modules.types.prompts import MediaPart, Prompt, Score

Schema = dict[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}, as templates take it


class ToolError(Exception):
    """Raise it in a tool to refuse a call. The model reads the message, and the episode goes on."""


@dataclass(frozen=True)
class Result:
    """What a call, a move or a reset gave."""

    parts: tuple[str | MediaPart, ...] = ()
    reward: float | None = None
    is_done: bool = False  # the episode is over


class Connection:
    """One episode's link to a provider. Its methods run on the background event loop, and must not block it.

    A `ToolError` is the model's mistake. Any other exception is a fault, which masks the episode.
    """

    is_ordered: ClassVar[bool] = True  # it has state, so the calls of one turn run one after another
    calls_per_turn: int | None = None  # a limit of its own, beside that of `data.tool_limits`
    environment: Any = None  # the instance of the user's class, if it has one. Rewards may read it.

    async def reset(self) -> Result:
        """Begin the episode. The result's parts are appended to the prompt."""
        return Result()

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Result:
        """Run one of the provider's listed tools, with arguments that fit its schema."""
        raise NotImplementedError

    async def move(self, text: str) -> Result | None:
        """Answer a turn that holds no call. None, unless the provider is a game."""
        return None

    async def verdict(self, episode: Episode) -> Score | None:
        """Its grade of the finished episode, if it has one."""
        return None

    async def close(self) -> None:
        """Release what it holds. This also follows a `reset` that failed."""


class Provider:
    """Offers tools, and a connection for each episode. It is made once for a data set, before any weights load."""

    name: str = "server"  # in messages
    gives_rewards: bool = False  # by turn, or as a verdict
    is_game: bool = False  # its connections answer a `move`

    def schemas(self, offered: Sequence[Schema]) -> list[Schema]:
        """The tools that it runs for a row. `offered` are those that the row itself lists."""
        return []

    def reads(self, columns: Collection[str]) -> bool:
        """Whether it gets one of these columns of a row, which are then not reported as unused."""
        return self.gives_rewards

    def check_columns(self, columns: Collection[str], dataset: str) -> None:
        """Raise an `OmniError` if it needs a column that the data set lacks."""

    def connect(self, prompt: Prompt, seed: int) -> Connection:
        """A new connection, which does nothing until its `reset`."""
        raise NotImplementedError
