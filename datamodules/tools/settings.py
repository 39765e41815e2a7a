"""The options of tools and environments. Each field's docstring is its help text."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal

from omni.datamodules.grading.names import name_of
from omni.datamodules.tools.provider import Provider
from omni.modules.errors import OmniError, require

_LONGEST_SECONDS = 86400
_LEAST = {"calls_per_turn": 1, "result_characters": 1, "media_per_episode": 0, "calls_at_once": 1}


@dataclass(frozen=True)
class ToolSettings:
    """A tool or an environment with options. In Python, `name` may also be the function or class itself."""

    name: str
    """A built-in tool, your own function or class as `file.py:name` or `module.name`, or a server: `mcp` or `gym`."""
    # `str` first: as `Any` alone, the parser would read a text such as "[A-D]" a second time, as a list.
    options: dict[str, str | Any] = field(default_factory=dict)
    """Keyword arguments for the function, class or server. The model does not see them."""

    if TYPE_CHECKING:  # the command line reads the fields' annotations, and must take a name for a text

        def __init__(self, name: str | Callable[..., Any] | Provider, options: dict[str, Any] = ...) -> None: ...

    def __post_init__(self) -> None:
        name: Any = self.name
        if callable(name) or isinstance(name, Provider):
            object.__setattr__(self, "name", name_of(name))


@dataclass(frozen=True, kw_only=True)
class ToolLimits:
    """What tools and environments may take, and what becomes of their failures."""

    calls_per_turn: int = 8
    """Calls that are run of one turn. Each further one is answered with an error."""
    result_characters: int = 4000
    """The longest text of one result. The model reads a note in place of the rest."""
    media_per_episode: int = 16
    """Images, videos and sounds in all results of an episode. The model reads a note in place of further ones."""
    timeout: float = 60.0
    """Seconds for one call, and for an environment's reset, step, reward or close. Waiting in line does not count."""
    on_timeout: Literal["mask", "show"] = "mask"
    """A call that takes longer leaves its episode out of training, or is shown to the model as its mistake."""
    on_error: Literal["mask", "show"] = "mask"
    """The same for an exception in your tool that is no refusal. TRL shows them all."""
    calls_at_once: int = 32
    """Calls that each rank runs at the same time. Set 1 for tools that are not safe in threads."""

    def __post_init__(self) -> None:
        for key, least in _LEAST.items():
            value = getattr(self, key)
            require(
                isinstance(value, Integral) and int(value) >= least,
                f"data.tool_limits.{key} is {value!r}; it must be a whole number of at least {least}.",
            )
        require(
            isinstance(self.timeout, Real) and 0 < self.timeout <= _LONGEST_SECONDS,
            f"data.tool_limits.timeout is {self.timeout!r}; it must be above 0 and at most {_LONGEST_SECONDS} seconds.",
        )
        for key in ("on_timeout", "on_error"):
            value = getattr(self, key)
            require(value in ("mask", "show"), f"data.tool_limits.{key} is {value!r}; it must be `mask` or `show`.")


Tool = ToolSettings | str | Mapping[str, Any] | Callable[..., Any] | Provider


def as_tools(value: Any) -> list[ToolSettings] | None:
    """The settings for `tools=` as people write it in Python: None, one `Tool`, or a list of them."""
    if value is None:
        return None
    return [_as_settings(item, "data.tools") for item in (value if isinstance(value, list | tuple) else [value])]


def as_environment(value: Any) -> ToolSettings | None:
    """The settings for `environment=`. An empty name, with which a data set does without the run's, is kept."""
    if value is None:
        return None
    require(
        not (isinstance(value, Mapping) and "name" not in value and any(map(callable, value.values()))),
        "data.environment takes one environment. For several, give each a data set of its own, as in "
        "train={'chess': DatasetSettings(rows, environment=Chess), ...}.",
    )
    require(
        isinstance(value, type | Provider) or not hasattr(value, "reset"),
        f"data.environment is an instance of {type(value).__name__}, but each rollout needs its own. Give the class, "
        "or a function that makes one.",
    )
    return _as_settings(value, "data.environment")


def as_limits(value: ToolLimits | Mapping[str, Any] | None) -> ToolLimits:
    """The settings for `tool_limits=`, which may also be a dict."""
    if value is None or isinstance(value, ToolLimits):
        return value or ToolLimits()
    known = [option.name for option in fields(ToolLimits)]
    require(
        isinstance(value, Mapping) and value.keys() <= set(known),
        f"data.tool_limits is {value!r:.200}. Give a `ToolLimits`, or a dict with some of the keys {', '.join(known)}.",
    )
    return ToolLimits(**value)


def _as_settings(item: Any, option: str) -> ToolSettings:
    if isinstance(item, Mapping) and "name" in item and item.keys() <= {"name", "options"}:
        item = ToolSettings(**item)
    elif isinstance(item, str | Provider) or callable(item):
        item = ToolSettings(item)
    # What the parser cannot read as a list or a mapping on the command line, it passes on as a text.
    if not isinstance(item, ToolSettings) or not isinstance(item.name, str) or item.name.startswith(("{", "[")):
        shown = item.name if isinstance(item, ToolSettings) else item
        raise OmniError(
            f"{option}: {shown!s:.200} cannot be read. Give a name, `file.py:name`, in Python the function or class "
            "itself, or {name: ..., options: {...}} with no other keys."
        )
    require(isinstance(item.options, Mapping), f"{option}: the `options` of `{item.name}` must be a dict.")
    return item
