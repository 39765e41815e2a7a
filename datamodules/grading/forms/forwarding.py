"""Calling a reward that may hand its `**kwargs` on to a function which takes only options."""

import inspect
import re
from collections.abc import Awaitable, Callable, Collection
from typing import Any

_REFUSAL = re.compile(r"(?:unexpected keyword|multiple values for(?: keyword)?) argument '(.+?)'")


def build_for_forwarding(build: Callable[[], Callable[..., Any]], parameters: Collection[str]) -> "ForwardingReward":
    return ForwardingReward(build(), parameters)


class ForwardingReward:
    """Wraps a reward for one response, in the process that runs it.

    If a column in its `**kwargs` is refused, it is called with only the `parameters` that it names, then and later.
    """

    def __init__(self, function: Callable[..., Any], parameters: Collection[str]) -> None:
        self._function = function
        self._parameters = parameters
        self._takes_columns = True

    def __call__(self, /, *positional: Any, **keywords: Any) -> Any:
        named = {name: value for name, value in keywords.items() if name in self._parameters}
        if not self._takes_columns:
            return self._function(*positional, **named)

        def without_columns(error: TypeError) -> Any:
            refused = _REFUSAL.search(str(error))
            if refused is None or refused[1] not in keywords.keys() - named.keys():
                raise error
            self._takes_columns = False
            return self._function(*positional, **named)

        try:
            result = self._function(*positional, **keywords)
        except TypeError as error:
            return without_columns(error)
        return _awaited(result, without_columns) if inspect.isawaitable(result) else result


async def _awaited(result: Awaitable[Any], without_columns: Callable[[TypeError], Any]) -> Any:
    try:
        return await result
    except TypeError as error:
        again = without_columns(error)
    return await again if inspect.isawaitable(again) else again
