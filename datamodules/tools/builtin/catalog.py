"""The names by which `data.tools` finds the built-in tools. A tool's keyword-only parameters are its `options`."""

from collections.abc import Callable
from typing import Any

from omni.datamodules.tools.builtin.arithmetic import calculator
from omni.datamodules.tools.builtin.senses import listen, watch, zoom

BUILT_IN: dict[str, Callable[..., Any]] = {"zoom": zoom, "watch": watch, "listen": listen, "calculator": calculator}
