"""A NeMo Gym resources server, or anything else that answers its `/verify`, as a reward."""

import asyncio
import json
import random
import time
import uuid
from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from omni.datamodules.grading.calling import Outcome
from omni.datamodules.grading.grader import SLOW_SECONDS, Task, is_count
from omni.datamodules.rewards.answers import split_reasoning
from omni.modules.errors import require

_REQUESTS_AT_ONCE = 16
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0


class GymGrader:
    def __init__(self, timeout: float | None, workers: int | None, /, url: str, retries: int = 2) -> None:
        require(_is_address(url), f"data.rewards: the `url` of `gym` is {url!r}. Write it as http://HOST:PORT.")
        require(is_count(retries, 0), f"data.rewards: `retries` of `gym` is {retries!r}. Give a whole number from 0.")
        require(workers != 0, "data.rewards: `gym` needs at least 1 worker, which is one request at a time.")
        address = urlsplit(url)
        self._url = address._replace(path=address.path.rstrip("/").removesuffix("/verify") + "/verify").geturl()
        self._where = address.netloc.rpartition("@")[2]  # for messages, so without a password
        self._timeout, self._at_once, self._retries = timeout or SLOW_SECONDS, workers or _REQUESTS_AT_ONCE, retries

    def grade(self, task: Task, responses: Sequence[str]) -> list[Outcome]:
        return _run(self._post_all([json.dumps(verify_request(task, text), default=str) for text in responses]))

    async def _post_all(self, bodies: Sequence[str]) -> list[Outcome]:
        turns = asyncio.Semaphore(self._at_once)  # not the connector's limit, whose queue would use up the timeout
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=self._timeout),
            headers={"Content-Type": "application/json"},
            cookie_jar=aiohttp.DummyCookieJar(),  # Gym keys its sessions by cookie, and rollouts must not share one
        ) as session:
            return await asyncio.gather(*(self._post(session, turns, body) for body in bodies))

    async def _post(self, session: aiohttp.ClientSession, turns: asyncio.Semaphore, body: str) -> Outcome:
        pause, stalled = _FIRST_PAUSE, True
        for attempt in range(self._retries + 1):
            if attempt:
                await asyncio.sleep(pause * random.SystemRandom().uniform(0.5, 1))  # leaves the run's seed alone
                pause = min(2 * pause, _LONGEST_PAUSE)
            try:
                async with turns, session.post(self._url, data=body, allow_redirects=False) as reply:
                    text = await reply.text(errors="replace")
            except TimeoutError:
                failure = f"timed out after {self._timeout:g} s"
            except aiohttp.ClientError as error:
                failure = f"raised {type(error).__name__}: {error}"
            else:
                if reply.status == 200:
                    outcome = read_verdict(text)
                    if not outcome.get("stalled"):
                        return outcome
                    failure = outcome["error"]
                    continue
                failure = f"got HTTP {reply.status}: {text:.500}"
                if reply.status < 500 and reply.status not in (408, 429):  # the same request would fail again
                    stalled = False
                    break
        return {"error": f"at {self._where}, on try {attempt + 1}, {failure}", "stalled": stalled}


def verify_request(task: Task, response: str) -> dict[str, Any]:
    """As Gym's simple agent posts it: the row, with the model's reply in the form of OpenAI's Responses API."""
    # Gym echoes the request, so a row taken from earlier rollouts would bring their failure back as this one's.
    row = {key: value for key, value in _without_nulls(task.row).items() if not key.startswith("_ng_failure_")}
    parameters = _without_nulls(_object(row.get("responses_create_params")))
    parameters["input"] = task.messages
    if metadata := _object(parameters.get("metadata")):  # Gym takes only texts here
        parameters["metadata"] = {
            key: value if isinstance(value, str) else json.dumps(value) for key, value in metadata.items()
        }
    question = next((turn["content"] for turn in reversed(task.messages) if turn["role"] == "user"), "")
    usual = {"question": question, "expected_answer": task.answer}
    return usual | row | {"responses_create_params": parameters, "response": _response(response)}


def _object(value: Any) -> dict[str, Any]:
    """A table may hold one as JSON text."""
    return (json.loads(value) if isinstance(value, str) and value.strip() else value) or {}


def read_verdict(text: str) -> Outcome:
    """The outcome in a reply of status 200. It is `stalled` if the server's own judge failed and may recover."""
    try:
        verdict = json.loads(text)
        reward = float(verdict["reward"])
    except (ValueError, TypeError, KeyError):
        return {"error": f"got a reply without a number as `reward`: {text:.200}"}
    # Gym answers with a reward of 0 when its judge model fails, and only newer servers also set `mask_sample`.
    if failure_class := verdict.get("_ng_failure_class"):
        reason = verdict.get("_ng_failure_judge_error") or verdict.get("failure_reason") or "no reason given"
        return {
            "error": f"was told that grading failed ({failure_class!s:.100}): {reason!s:.500}",
            "stalled": not verdict.get("_ng_failure_terminal"),
        }
    instance = verdict.get("instance_config")  # where older servers put the flag
    if verdict.get("mask_sample") or (isinstance(instance, dict) and instance.get("mask_sample")):
        reason = verdict.get("failure_reason") or verdict.get("failure_kind") or "no reason given"
        return {"error": f"was told to mask the sample: {reason!s:.500}"}
    return {"reward": reward, "correct": reward >= 1}


def _response(text: str) -> dict[str, Any]:
    """Graders read the message alone, so the thinking goes in an item of its own."""
    thought, reply = split_reasoning(text)
    name = uuid.uuid4().hex
    reasoning = {"id": f"rs_{name}", "type": "reasoning", "summary": [{"type": "summary_text", "text": thought}]}
    content = [{"type": "output_text", "text": reply, "annotations": []}]
    message = {"id": f"msg_{name}", "type": "message", "role": "assistant", "status": "completed", "content": content}
    return {
        "id": f"resp_{name}",
        "object": "response",
        "created_at": int(time.time()),
        "model": "policy",
        "output": [reasoning, message] if thought else [message],
        "parallel_tool_calls": False,
        "tool_choice": "none",
        "tools": [],
    }


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Parquet fills in a null where a row has no value, and Gym's defaults apply only to what is absent."""
    return {key: value for key, value in fields.items() if value is not None}


def _is_address(url: Any) -> bool:
    try:
        address = urlsplit(str(url))
        return address.scheme in ("http", "https") and bool(address.hostname) and address.port != 0
    except ValueError:
        return False


def _run(work: Coroutine[Any, Any, list[Outcome]]) -> list[Outcome]:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a notebook's, inside which no other can run
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, work).result()
    return asyncio.run(work)
