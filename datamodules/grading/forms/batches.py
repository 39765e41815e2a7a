"""Calling a reward that takes all responses to a prompt at once, and reading its list of results."""

import inspect
import logging
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from omni.datamodules.grading.forms.form import Form
from omni.datamodules.grading.grader import Task
from omni.datamodules.grading.results import GroupScores, as_note, as_score, failure
from omni.modules.types.prompts import Score

_TRIPS = (TypeError, AttributeError, IndexError)  # what the wrong kind of completions may cause

logger = logging.getLogger(__name__)


def build_for_batches(build: Callable[[], Callable[..., Any]], form: Form) -> "BatchReward":
    return BatchReward(build(), form)


class BatchReward:
    """Wraps a function in TRL's form, or in verl's batch form, in the process that runs it.

    TRL passes conversations for episodes and if the row's prompt is one, and texts otherwise. A function that trips
    over the one is called again with the other, and gets that from then on.
    """

    def __init__(self, function: Callable[..., Any], form: Form) -> None:
        self._function = function
        self._form = form
        self._wants_conversations = form.wants_conversations if form.kind == "trl" else False

    def __call__(self, task: Task, responses: Sequence[str]) -> GroupScores | Awaitable[GroupScores]:
        wanted = self._wants_conversations
        usual = task.episodes is not None or task.is_conversation
        return self._attempt(_Attempt(task, responses, usual if wanted is None else wanted))

    def _attempt(self, attempt: "_Attempt") -> Any:
        responses = [text or "?" for text in attempt.responses] if attempt.is_probe else attempt.responses
        positional, keywords = self._form.call_for_group(attempt.task, responses, attempt.as_conversations, attempt)
        try:
            result = self._function(*positional, **keywords)
            return self._awaited(result, attempt) if inspect.isawaitable(result) else self._read(result, attempt)
        except _TRIPS as error:
            return self._attempt(self._after(error, attempt))

    async def _awaited(self, result: Awaitable[Any], attempt: "_Attempt") -> Any:
        try:
            return self._read(await result, attempt)
        except _TRIPS as error:
            again = self._attempt(self._after(error, attempt))
        return await again if inspect.isawaitable(again) else again

    def _after(self, error: Exception, attempt: "_Attempt") -> "_Attempt":
        """The attempt with the other kind of completions. Raises if the kind is not what went wrong."""
        signs = (
            ("'list'", "not list", _Completion.__name__)
            if attempt.as_conversations
            else ("string indices", "'str' object has no attr")
        )
        is_first = attempt.earlier_error is None
        if self._form.kind == "trl" and is_first and not attempt.as_conversations and _is_of_empty_text(error, attempt):
            return _Attempt(attempt.task, attempt.responses, False, error, is_probe=True)
        if self._form.kind != "trl" or not any(sign in str(error) for sign in signs):
            raise error
        if attempt.earlier_error is not None and not attempt.is_probe:
            raise attempt.earlier_error
        return _Attempt(attempt.task, attempt.responses, not attempt.as_conversations, error)

    def _read(self, result: Any, attempt: "_Attempt") -> GroupScores:
        if attempt.earlier_error is not None:
            if attempt.is_probe:  # it does read texts, and fails on an empty one
                raise attempt.earlier_error
            self._wants_conversations = attempt.as_conversations
        if attempt.completions and all(completion.places == {0} for completion in attempt.completions):
            _warn_of_first_turn()
        count = len(attempt.responses)
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping | set):
            return GroupScores([failure(f"returned {result!r:.100}. Return a list, with a value a completion")] * count)
        if len(values := list(values)) != count:
            complaint = f"returned a list of {len(values)} for {count} completions. Return one value for each, in order"
            return GroupScores([failure(complaint)] * count)
        judges = self._form.kind != "trl" or self._form.sees_reference(attempt.task)
        return GroupScores(attempt.with_logs([self._score(value, judges) for value in values]))

    def _score(self, value: Any, judges: bool) -> Score | None:
        """For TRL, None says that the reward does not apply. So does NaN, which is how a tensor says it."""
        is_trl = self._form.kind == "trl"
        if is_trl and value is None:
            return None
        score = as_score(value)
        if isinstance(value, Mapping | Score) or score.error is not None:
            return score
        if is_trl and math.isnan(score.reward):
            return None
        return score if judges else replace(score, correct=None, is_partial=False)


def _is_of_empty_text(error: Exception, attempt: "_Attempt") -> bool:
    return "string index out of range" in str(error) and "" in attempt.responses


@cache
def _warn_of_first_turn() -> None:
    logger.warning(
        "A reward reads only `completion[0]`, which is the first turn of an episode, as in TRL. The answer is in "
        "`completion[-1]`."
    )


class _Completion(list[Any]):
    """The messages of an episode. It notes where it is read, since rewards for single turns read only the first."""

    def __init__(self, messages: Iterable[Any] = ()) -> None:
        super().__init__(messages)
        self.places: set[int | None] = set()

    def __getitem__(self, place: Any) -> Any:
        self.places.add(place if isinstance(place, int) else None)
        return super().__getitem__(place)

    def __iter__(self) -> Iterator[Any]:
        self.places.add(None)
        return super().__iter__()


class _Attempt:
    """One call of the function, and what it logs meanwhile.

    An empty text fails at `completion[0]`, whichever kind was meant. A probe fills such texts in to find that out.
    """

    def __init__(
        self,
        task: Task,
        responses: Sequence[str],
        as_conversations: bool,
        earlier_error: Exception | None = None,
        is_probe: bool = False,
    ) -> None:
        self.is_probe = is_probe
        self.task = task
        self.responses = responses
        self.as_conversations = as_conversations
        self.earlier_error = earlier_error
        self._metrics: dict[str, list[float]] = {}
        self._columns: dict[str, list[Any]] = {}
        self.completions: list[_Completion] = []  # those of several turns

    def watched(self, messages: list[Any]) -> list[Any]:
        """A completion, as the function is to get it."""
        if len(messages) == 1:
            return messages
        self.completions.append(_Completion(messages))
        return self.completions[-1]

    def log_metric(self, name: str, value: float) -> None:
        """Reports a number, whose mean is logged as `reward/PART/name`."""
        if math.isfinite(number := float(value)):
            self._metrics.setdefault(str(name), []).append(number)

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        """Reports a value for each completion, which is stored with the response."""
        self._columns.setdefault(str(column), []).extend(values)

    def with_logs(self, scores: Sequence[Score | None]) -> Iterator[Score | None]:
        means = {name: sum(values) / len(values) for name, values in self._metrics.items()}
        for index, score in enumerate(scores):
            notes = {name: as_note(values[index]) for name, values in self._columns.items() if index < len(values)}
            yield score and replace(score, parts={**score.parts, **means}, notes={**score.notes, **notes})
