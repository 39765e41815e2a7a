"""Which of its arguments a reward function uses. Most take more than they read, because their trainer passes all."""

import dis
import inspect
from collections.abc import Iterator, Sequence
from functools import partial
from types import CodeType, MethodType
from typing import Any


def used_by(function: Any, passed: Sequence[str], kwargs: str | None) -> tuple[set[str], set[str] | None]:
    """Those of the `passed` arguments that its code may read, and the keys that it may look up in `kwargs`.

    The keys are None if it never touches `kwargs`.
    """
    code = _code_of(function)
    if code is None:
        return set(passed), set() if kwargs else None
    variables = set(_loaded(code))
    if kwargs not in variables:
        return {name for name in passed if name in variables or name.startswith("*")}, None
    keys = set(_texts(code))
    while (function := wrapped_by(function)) is not None:  # a decorator hands them on
        if inner := _code_of(function):
            parameters = inner.co_varnames[: inner.co_argcount + inner.co_kwonlyargcount]
            keys |= {*_texts(inner), *set(parameters).intersection(_loaded(inner))}
    return {name for name in passed if name in variables | keys or name.startswith("*")}, keys


def wrapped_by(function: Any) -> Any:
    """The same callable without its outermost decorator, or None if it has none."""
    if isinstance(function, partial):
        inner = wrapped_by(function.func)
        return None if inner is None else partial(inner, *function.args, **function.keywords)
    if inspect.ismethod(function):
        inner = wrapped_by(function.__func__)
        return None if inner is None else MethodType(inner, function.__self__)
    if hasattr(function, "__wrapped__"):
        return function.__wrapped__
    return wrapped_by(function.__call__) if inspect.ismethod(function.__call__) else None


def _code_of(function: Any) -> CodeType | None:
    if isinstance(function, partial):
        return _code_of(function.func)
    if not inspect.isroutine(function):
        function = function.__call__
    return getattr(function, "__code__", None)


def _loaded(code: CodeType) -> Iterator[str]:
    yield from code.co_cellvars  # an inner function or a comprehension reads these
    for instruction in dis.get_instructions(code):
        if "LOAD_FAST" in instruction.opname:
            yield from instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _texts(code: CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _texts(constant)
        elif isinstance(constant, str):
            yield constant
