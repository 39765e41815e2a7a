"""From what a reward function returns to a `Score`."""

import dataclasses
import difflib
import logging
from collections.abc import Mapping
from functools import lru_cache
from numbers import Real
from typing import Any

from omni.modules.types.prompts import Score

MAX_EXTRACTED = 200  # characters: it is stored with every response

_KEYS = ("reward", "correct", "parts", "extracted", "error")

logger = logging.getLogger(__name__)


def failure(reason: str) -> Score:
    """The score of a response that could not be graded. `reason` continues a sentence that names the reward."""
    return Score(0.0, False, error=reason)


def as_score(result: Any) -> Score:
    """From a number, a dict or a `Score`, whose values may be those of numpy or torch."""
    try:
        if dataclasses.is_dataclass(result):
            return _from_mapping({key: value for key, value in vars(result).items() if value is not None})
        if isinstance(result, Mapping):
            return _from_mapping(result)
        extracted = getattr(result, "extracted", None)  # the number of a built-in reward has it
        return Score(float(result), float(result) >= 1, extracted=None if extracted is None else _shortened(extracted))
    except (TypeError, ValueError, KeyError, AttributeError, OverflowError, RuntimeError):
        return failure(f"returned {result!r:.100}, not a number or a dict with `reward` and `correct`")


def _from_mapping(given: Mapping[Any, Any]) -> Score:
    unread = [str(key) for key in given if key not in _KEYS]
    error = given.get("error")
    if isinstance(error, Real) and not isinstance(error, bool) and "reward" in given:
        unread += ["error"] if error else []  # a measurement, and not a report of a failure
    elif error:
        return failure(f"reported: {error}")
    reward = float(given["reward"])
    for key in unread:
        if "correct" not in given and _is_misspelt(key, "correct"):
            return failure(f"returned the key `{key}`. Write `correct`")
        _warn_of_unread(key)
    correct = given.get("correct")
    if correct is not None and correct not in (True, False):
        return failure(f"returned {correct!r:.100} as `correct`. Give True or False")
    parts = {str(name): float(value) for name, value in given.get("parts", {}).items()}
    extracted = _shortened(given["extracted"]) if "extracted" in given else None
    return Score(reward, None if correct is None else bool(correct), parts, extracted=extracted)


def _is_misspelt(key: str, meant: str) -> bool:
    return abs(len(key) - len(meant)) <= 1 and bool(difflib.get_close_matches(key.lower(), [meant], cutoff=0.8))


@lru_cache(maxsize=64)
def _warn_of_unread(key: str) -> None:
    logger.warning(
        "A reward returned a value under `%s`, which is not used. Omni reads `reward`, `correct`, `extracted`, "
        "numbers to log in `parts`, and a text that reports a failure in `error`.",
        key,
    )


def _shortened(extracted: Any) -> str:
    text = "" if extracted is None else str(extracted).strip()
    return text if len(text) <= MAX_EXTRACTED else f"{text[: MAX_EXTRACTED - 3]}..."
