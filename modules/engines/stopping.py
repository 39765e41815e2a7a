"""Where a stop string ends a rollout. All engines go by this, so they end at the same token.

A rollout ends with the token that completes a stop string, even if that token goes on beyond it. The strings are looked
for in the response alone, as the model wrote it: with its special tokens. Tokens are only ever decoded, never encoded.
"""

from collections import deque
from dataclasses import replace

from omni.modules.engines.engine import Request
from omni.modules.families.family import Family
from omni.modules.types.rollouts import Rollout

_CHARACTER_BYTES = 4  # the most that one character has


class StopFinder:
    """Follows one rollout of a request, token by token."""

    def __init__(self, request: Request, family: Family) -> None:
        self._strings = request.stop
        self._tokens = family.special_tokens
        # A token holds at least one byte, so no string spans more tokens than it has bytes.
        longest = max(len(text.encode()) for text in request.stop)
        begun = filter(self._tokens.is_known, request.begun_ids)
        self._latest = deque(begun, maxlen=longest + _CHARACTER_BYTES)

    def ends_with(self, token: int) -> bool:
        """Take the rollout's next token. True if it completes a stop string."""
        if self._tokens.is_known(token):
            self._latest.append(token)
        written = self._tokens.written_text(self._latest)
        return any(text in written for text in self._strings)


def ended_at_stop(request: Request, rollout: Rollout, family: Family) -> Rollout:
    """The rollout up to its first stop string, from an engine that may have run past that."""
    if not request.stop:
        return rollout
    ids = rollout.ids.tolist()

    def has_stop(length: int) -> bool:
        written = family.special_tokens.written_text([*request.begun_ids, *ids[:length]])
        return any(text in written for text in request.stop)

    if not has_stop(len(ids) - 1):  # the usual case, which two decodings settle
        return replace(rollout, truncated=False) if rollout.truncated and has_stop(len(ids)) else rollout
    finder = StopFinder(request, family)
    length = next((count for count, token in enumerate(ids, 1) if finder.ends_with(token)), None)
    if length is None:  # it lies in the part that was carried over, from before a run was given this string
        return rollout
    routes = rollout.routes and replace(rollout.routes, response=rollout.routes.response[: length - 1])
    return replace(
        rollout, ids=rollout.ids[:length], logprobs=rollout.logprobs[:length], truncated=False, routes=routes
    )
