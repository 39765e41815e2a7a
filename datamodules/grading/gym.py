"""A NeMo Gym resources server, or anything else that answers its `/verify`, as a reward.

`tools/remote/gym.py` plays whole episodes on such a server, with the requests that are made here.
"""

import asyncio
import json
import math
import random
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from omni.datamodules.grading.concurrency import ConcurrentGrader, Stalled
from omni.datamodules.grading.episodes.responses_api import input_items, response_of
from omni.datamodules.grading.episodes.transcript import single_turn
from omni.datamodules.grading.grader import SLOW_SECONDS, PendingScores, Task, is_count
from omni.datamodules.grading.results import failure
from omni.datamodules.grading.settings import RewardSettings
from omni.modules.errors import require
from omni.modules.types.episodes import Episode
from omni.modules.types.prompts import Score

_REQUESTS_AT_ONCE = 16
_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 30.0
_HEADERS = {"Content-Type": "application/json"}


class Address:
    """Where a server is. As a text it is for messages, and so has no password."""

    def __init__(self, url: str) -> None:
        self._parts = urlsplit(url)
        self.host_and_port = (self._parts.hostname, self._parts.port or (443 if self._parts.scheme == "https" else 80))

    def __str__(self) -> str:
        return self._parts.netloc.rpartition("@")[2]

    def url_of(self, route: str) -> str:
        root = self._parts.path.rstrip("/").removesuffix("/verify")
        return self._parts._replace(path=f"{root}/{route}").geturl()


class GymGrader(ConcurrentGrader):
    """Posts each response to the server, and tries again after trouble that may pass."""

    def __init__(self, part: RewardSettings, /, url: str, retries: int = 2) -> None:
        require(is_address(url), f"data.rewards: the `url` of `gym` is {url!r}. Write it as http://HOST:PORT.")
        require(is_count(retries, 0), f"data.rewards: `retries` of `gym` is {retries!r}. Give a whole number from 0.")
        require(part.workers != 0, "data.rewards: `gym` needs at least 1 worker, which is one request at a time.")
        super().__init__(part, part.workers or _REQUESTS_AT_ONCE)
        self._address = Address(url)
        self._timeout = aiohttp.ClientTimeout(total=part.timeout or SLOW_SECONDS)
        self._retries = retries

    def start(self, task: Task, responses: Sequence[str], cleanup: ExitStack) -> PendingScores:
        works = [partial(self.grade, task.of_response(index), response) for index, response in enumerate(responses)]
        return self.start_calls(works, cleanup)

    async def grade(self, task: Task, response: str) -> Score:
        body = json.dumps(verify_request(task, response), default=str)
        pause = _FIRST_PAUSE
        for attempt in range(self._retries + 1):
            if attempt:
                await asyncio.sleep(pause * random.SystemRandom().uniform(0.5, 1))  # leaves the run's seed alone
                pause = min(2 * pause, _LONGEST_PAUSE)
            place = f"at {self._address}, on try {attempt + 1},"
            try:
                return await self._post(body, place)
            except TimeoutError:
                trouble = f"timed out after {self._timeout.total:g} s"
            except aiohttp.ClientError as error:
                trouble = f"raised {type(error).__name__}: {error}"
            except Stalled as error:
                trouble = str(error)
        raise Stalled(f"{place} {trouble}")

    async def _post(self, body: str, place: str) -> Score:
        """One request, in a session of its own: Gym keys its sessions by cookie, and rollouts must not share one."""
        post = partial(aiohttp.request, "POST", headers=_HEADERS, timeout=self._timeout, allow_redirects=False)
        async with post(self._address.url_of("verify"), data=body) as reply:
            text = await reply.text(errors="replace")
        if reply.status == 200:
            return read_verdict(text)
        if may_pass(reply.status):
            raise Stalled(f"got HTTP {reply.status}: {text:.500}")
        return failure(f"{place} got HTTP {reply.status}: {text:.500}")  # the same request would fail again


def may_pass(status: int) -> bool:
    """Whether an HTTP status speaks of the server's state, and not of the request."""
    return status >= 500 or status in (408, 429)


def verify_request(task: Task, response: str | Episode) -> dict[str, Any]:
    """The body that Gym's simple agent would post: the row, and the turns in the form of OpenAI's Responses API."""
    episode = single_turn(response) if isinstance(response, str) else response
    request = run_request(task)
    return request | {"response": response_of(episode, request["responses_create_params"])}


def run_request(task: Task) -> dict[str, Any]:
    """The row as Gym's servers take it, with the prompt as the model got it."""
    # Gym echoes the request, so a row taken from earlier rollouts would bring their failure back as this one's.
    row = {key: value for key, value in _without_nulls(task.row).items() if not key.startswith("_ng_failure_")}
    parameters = _without_nulls(_object(row.get("responses_create_params")))
    parameters["input"] = input_items(task.messages)
    if metadata := _object(parameters.get("metadata")):  # Gym takes only texts here
        parameters["metadata"] = {
            key: value if isinstance(value, str) else json.dumps(value) for key, value in metadata.items()
        }
    usual = {"question": task.question, "expected_answer": task.answer}
    return usual | row | {"responses_create_params": parameters}


def _object(value: Any) -> dict[str, Any]:
    """An object from a row, which may hold it as JSON text."""
    return (json.loads(value) if isinstance(value, str) and value.strip() else value) or {}


def read_verdict(text: str) -> Score:
    """The score in a reply of status 200. Raises `Stalled` if the server's own judge failed and may recover."""
    try:
        verdict = json.loads(text)
        reward = float(verdict["reward"])
    except (ValueError, TypeError, KeyError):
        return failure(f"got a reply without a number as `reward`: {text:.200}")
    # Gym answers with a reward of 0 when its judge model fails, and only newer servers also set `mask_sample`.
    if failure_class := verdict.get("_ng_failure_class"):
        reason = verdict.get("_ng_failure_judge_error") or verdict.get("failure_reason") or "no reason given"
        message = f"was told that grading failed ({failure_class!s:.100}): {reason!s:.500}"
        if verdict.get("_ng_failure_terminal"):
            return failure(message)
        raise Stalled(message)
    instance = verdict.get("instance_config")  # where older servers put the flag
    if verdict.get("mask_sample") or (isinstance(instance, dict) and instance.get("mask_sample")):
        reason = verdict.get("failure_reason") or verdict.get("failure_kind") or "no reason given"
        return failure(f"was told to mask the sample: {reason!s:.500}")
    components = verdict.get("reward_components")
    named = components.items() if isinstance(components, dict) else ()
    parts = {name: float(value) for name, value in named if isinstance(value, int | float) and math.isfinite(value)}
    return Score(reward, reward >= 1, parts)


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Parquet fills in a null where a row has no value, and Gym's defaults apply only to what is absent."""
    return {key: value for key, value in fields.items() if value is not None}


def is_address(url: Any) -> bool:
    try:
        address = urlsplit(str(url))
        return address.scheme in ("http", "https") and bool(address.hostname) and address.port != 0
    except ValueError:
        return False
