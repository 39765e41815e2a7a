"""The trainer's calls to the methods that `worker.Extension` adds to every worker of a server."""

import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from omni.modules.engines.server.client import Client, ServerFailed, ServerLost
from omni.modules.errors import require
from omni.modules.types import Arguments

PROTOCOL = 3  # rises when the trainer needs something that earlier servers lack


def call_workers(
    client: Client, method: str, arguments: Mapping[str, Sequence[str]], timeout: float | None = None
) -> None:
    """Call a method on several servers at once, and raise the first fault. `arguments` are by the server's address."""
    tag = uuid.uuid4().hex
    calls = {}
    for url, own in arguments.items():
        body = {"method": method, "args": list(own), "kwargs": {"tag": tag}}
        calls[url] = client.start(client.call(url, "collective_rpc", body, timeout))
    for url, call in calls.items():
        _check_replies(url, call.result()["results"], tag)


def describe_or_end(client: Client, url: str, timeout: float) -> Arguments:
    """What a server serves. One that no refit can mend is told to end, so that it can be started again."""
    try:
        # Without a tag, for which the workers of an earlier Omni would raise.
        (reply,) = client.on_all([url], "collective_rpc", {"method": "omni_describe"}, timeout)
        description = reply["results"][0]  # the first worker's replies are always read, so never out of step
        require(
            description.get("protocol", 1) >= PROTOCOL,
            f"{url} runs an earlier Omni than this trainer. Start it again with this version's `omni serve`.",
        )
        call_workers(client, "omni_describe", {url: ()}, timeout)
    except ServerFailed as error:
        with suppress(ServerLost):  # it ends instead of answering
            client.on_all([url], "collective_rpc", {"method": "omni_exit"}, timeout)
        raise ServerLost(
            f"{error}. It has been told to end: a job of `omni slurm` starts it again, and elsewhere you must"
        ) from error
    return description


def _check_replies(url: str, replies: Sequence[Any], tag: str) -> None:
    if not all(isinstance(reply, dict) and reply.get("tag") == tag for reply in replies):
        raise ServerFailed(f"The workers of {url} are out of step, and answer earlier calls")
    for reply in replies:
        if reply["needs_restart"]:
            raise ServerFailed(f"A worker of {url} has failed ({reply['fault']})")
    for reply in replies:
        require(not reply["fault"], f"Refit of {url} failed: {reply['fault']}")
