"""All that a model can act on in the episodes of one data set: its tools, and its environment."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from omni.datamodules.tools.environments import EnvironmentClass
from omni.datamodules.tools.loading import load_environment, load_tools
from omni.datamodules.tools.provider import Provider, Schema
from omni.datamodules.tools.schemas import check_schema, name_in, nested_form
from omni.datamodules.tools.session import Tools, ToolSession
from omni.datamodules.tools.settings import Tool, ToolLimits, ToolSettings, as_environment, as_limits, as_tools
from omni.modules.errors import OmniError, require
from omni.modules.types.prompts import Prompt

Listed = Sequence[Mapping[str, Any]]  # the schemas in a row's own `tools`


class Toolbox:
    """Joins providers, and opens a session over them for each rollout. `open_toolbox` makes it."""

    def __init__(self, tools: Sequence[ToolSettings], environment: ToolSettings | None, limits: ToolLimits) -> None:
        self.tools = tools
        self.environment = environment
        self.limits = limits

    @cached_property
    def providers(self) -> list[Provider]:
        """Those of the tools, and then the environment. They are loaded on first use."""
        providers = [provider for entry in self.tools for provider in load_tools(entry)]
        if self.environment is not None:
            providers.append(load_environment(self.environment, self.limits))
        return providers

    def check(self) -> None:
        """Load all providers, and raise an `OmniError` for one that cannot be used."""
        schemas = [schema for provider in self.providers for schema in provider.schemas(())]
        for name, count in Counter(map(name_in, schemas)).items():
            require(
                count == 1,
                f"data.tools: {count} tools are named `{name}`, and the model could call only one. Rename or remove "
                "the others.",
            )
        for schema in schemas:
            check_schema(schema)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process loads the tools itself: it could not import a `file.py`, nor share a server's connection."""
        return Toolbox, (self.tools, self.environment, self.limits)

    @property
    def gives_rewards(self) -> bool:
        return any(provider.gives_rewards for provider in self.providers)

    @property
    def own_environment(self) -> EnvironmentClass | None:
        """The environment, if it is a class of the user's and not a server."""
        return last if isinstance(last := self.providers[-1], EnvironmentClass) else None

    def identity(self) -> object:
        """All that decides whether the tools which a row lists can be run."""
        return [(type(provider).__name__, list(map(name_in, provider.schemas(())))) for provider in self.providers]

    def reads(self, columns: Collection[str]) -> bool:
        """Whether the user's code or a server gets one of these columns."""
        return any(provider.reads(columns) for provider in self.providers)

    def schemas(self, listed: Listed = (), must_run: bool = True) -> list[Schema]:
        """What the model is shown: all tools, or those that the row has `listed`.

        One that is listed but that nobody runs is an `OmniError`. Without `must_run`, it is shown as the row has it.
        """
        tools = self._tools(listed)
        if not listed:
            return [schema for _, schema in tools.values()]
        offered = {name_in(schema): schema for schema in map(nested_form, listed)}
        missing = [name for name in offered if name not in tools]
        if missing and must_run:
            known = ", ".join(self._tools(())) or "none"
            raise OmniError(
                f"it lists the tool `{missing[0]}`, which nothing runs (the run has: {known}). Add a function of that "
                "name to data.tools, or take it out of the row's `tools`."
            )
        for _, schema in tools.values():
            check_schema(schema)
        return [tools[name][1] if name in tools else schema for name, schema in offered.items()]

    def open(self, prompt: Prompt, seed: int) -> ToolSession:
        tools = self._tools(prompt.template_kwargs.get("tools") or ())
        return ToolSession(self.providers, tools, self.limits, prompt, seed)

    def _tools(self, listed: Listed) -> Tools:
        """A server that runs whatever a row lists comes last, and so leaves a name to the function that has it."""
        offered = [nested_form(tool) for tool in listed]
        names = set(map(name_in, offered))
        tools: dict[str, tuple[Provider, Schema]] = {}
        for provider in self.providers:
            for schema in provider.schemas(offered):
                if (name := name_in(schema)) not in tools and (name in names or not offered):
                    tools[name] = (provider, schema)
        return tools


def open_toolbox(
    tools: Tool | Sequence[Tool] | None = None,
    environment: Tool | None = None,
    limits: ToolLimits | Mapping[str, Any] | None = None,
) -> Toolbox | None:
    """Load what `data.tools` and `data.environment` name, with `data.tool_limits`. None if they name nothing."""
    entries = as_tools(tools) or []
    chosen = as_environment(environment)
    chosen = chosen if chosen and chosen.name else None
    if not (entries or chosen):
        return None
    toolbox = Toolbox(entries, chosen, as_limits(limits))
    toolbox.check()
    return toolbox
