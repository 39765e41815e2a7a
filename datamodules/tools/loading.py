"""From an entry of `data.tools` or `data.environment` to its providers."""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from omni.datamodules.grading.calling import describe, resolve
from omni.datamodules.grading.names import CallableName, metric_name
from omni.datamodules.tools.builtin.catalog import BUILT_IN
from omni.datamodules.tools.environments import EnvironmentClass
from omni.datamodules.tools.functions import FunctionTool
from omni.datamodules.tools.provider import Provider
from omni.datamodules.tools.settings import ToolLimits, ToolSettings
from omni.modules.errors import OmniError, require

_TOOLS = "data.tools"
_ENVIRONMENT = "data.environment"
_URLS = ("http://", "https://")
# They are imported only when they are used.
_SERVERS = {"mcp": "omni.datamodules.tools.remote.mcp:MCPServer", "gym": "omni.datamodules.tools.remote.gym:GymServer"}


def load_tools(entry: ToolSettings) -> list[Provider]:
    name = entry.name
    require(name != "gym", f"{_TOOLS}: a NeMo Gym server is an environment. Give it to {_ENVIRONMENT}.")
    require(
        not name.startswith(_URLS),
        f"{_TOOLS}: for an MCP server, write {{name: mcp, options: {{url: '{name}'}}}}. A NeMo Gym server goes to "
        f"{_ENVIRONMENT}.",
    )
    if name == "mcp":
        return [_made(pkgutil.resolve_name(_SERVERS[name]), entry, _TOOLS)]
    found = BUILT_IN.get(name) or _find(name, _TOOLS, f"a built-in tool ({', '.join(BUILT_IN)}), `mcp`")
    if isinstance(found, ModuleType):
        return [FunctionTool(function) for function in _functions_of(found, entry)]
    if provider := _as_provider(found, entry, _TOOLS):
        return [provider]
    require(
        not hasattr(found, "reset") or not isinstance(found, type),
        f"{_TOOLS}: `{name}` is a class with `reset`. Give it to {_ENVIRONMENT}.",
    )
    function = _made(found, entry, _TOOLS) if isinstance(found, type) else found
    require(
        _has_signature(function), f"{_TOOLS}: `{name}` cannot be called. Name a function that is written in Python."
    )
    is_built_in = any(function is own for own in BUILT_IN.values())
    return [FunctionTool(function, entry.options if function is found else {}, is_built_in)]


def load_environment(entry: ToolSettings, limits: ToolLimits) -> Provider:
    if entry.name.startswith(_URLS):
        entry = ToolSettings("gym", {"url": entry.name, **entry.options})
    name = entry.name
    require(name != "mcp" and name not in BUILT_IN, f"{_ENVIRONMENT}: `{name}` only offers tools. Give it to {_TOOLS}.")
    found = pkgutil.resolve_name(_SERVERS[name]) if name == "gym" else _find(name, _ENVIRONMENT, "`gym`, a URL")
    label = metric_name(name)
    if isinstance(found, ModuleType):
        classes = [each for each in _own(found) if isinstance(each, type) and hasattr(each, "reset")]
        require(
            len(classes) == 1,
            f"{_ENVIRONMENT}: `{name}` has {len(classes)} classes with a `reset`. Name one, as in `{name}:CLASS`.",
        )
        found = classes[0]
        label = found.__name__
    if provider := _as_provider(found, entry, _ENVIRONMENT):
        return provider
    require(
        _has_signature(found),
        f"{_ENVIRONMENT}: `{name}` is no Python class. Name one, or a function that makes instances.",
    )
    return EnvironmentClass(found, entry.options, label, limits.timeout)


def _find(name: str, option: str, others: str) -> Any:
    """What an object's name, `file.py:name` or `module.name` stands for. `file.py` alone is that module."""
    if isinstance(name, CallableName):
        return name.function
    forms = "`path/to/file.py:name`, or `module.name` for a module on PYTHONPATH"
    require("." in name or ":" in name, f"{option}: `{name}` is unknown. Give {others}, {forms}.")
    file, _, attribute = (f"{name}:" if name.endswith(".py") else name).rpartition(":")
    path = Path(file).expanduser().absolute()
    is_file = file.endswith(".py")
    require(
        not is_file or path.is_file(), f"{option}: there is no file {path}. Relative paths start at the current folder."
    )
    try:
        if not is_file:
            return pkgutil.resolve_name(name)
        return resolve(f"{path}:{attribute}") if attribute else sys.modules[resolve(f"{path}:__name__")]
    except (Exception, SystemExit) as error:  # importing runs the user's code
        raise OmniError(f"{option}: cannot import `{name}`: {describe(error)}. Give {forms}.") from error


def _own(module: ModuleType) -> list[Any]:
    """What a module lists in `__all__`, or else the public things that it defines itself."""
    if hasattr(module, "__all__"):
        return [getattr(module, name, None) for name in module.__all__]
    public = [value for name, value in vars(module).items() if not name.startswith("_") and callable(value)]
    return [value for value in public if getattr(value, "__module__", None) == module.__name__]


def _functions_of(module: ModuleType, entry: ToolSettings) -> list[Callable[..., Any]]:
    functions = [each for each in _own(module) if callable(each) and not inspect.isclass(each)]
    require(functions, f"{_TOOLS}: `{entry.name}` defines no public function. An environment goes to {_ENVIRONMENT}.")
    require(not entry.options, f"{_TOOLS}: `options` belong to one function. Name it, as in `{entry.name}:FUNCTION`.")
    for function in functions:
        try:
            FunctionTool(function)
        except OmniError as error:
            raise OmniError(
                f"{error} `{entry.name}` alone means all its public functions. For one, write `{entry.name}:FUNCTION`."
            ) from error
    return functions


def _as_provider(found: Any, entry: ToolSettings, option: str) -> Provider | None:
    if isinstance(found, Provider):
        require(not entry.options, f"{option}: `{entry.name}` has been made already, so it takes no `options`.")
        return found
    return _made(found, entry, option) if isinstance(found, type) and issubclass(found, Provider) else None


def _has_signature(found: Any) -> bool:
    try:
        inspect.signature(found)
    except (TypeError, ValueError):
        return False
    return True


def _made(kind: type, entry: ToolSettings, option: str) -> Any:
    require(_has_signature(kind), f"{option}: `{entry.name}` is not written in Python. Wrap it in a function.")
    signature = inspect.signature(kind)
    try:
        signature.bind(**entry.options)
    except TypeError as error:
        raise OmniError(
            f"{option}: the options do not fit `{entry.name}`: {error}. Its options are: "
            f"{', '.join(signature.parameters) or 'none'}."
        ) from error
    try:
        return kind(**entry.options)
    except OmniError:
        raise
    except Exception as error:
        raise OmniError(f"{option}: `{entry.name}` cannot start: it raised {describe(error)}.") from error
