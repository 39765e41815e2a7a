"""Conversations as the items of OpenAI's Responses API, which is what NeMo Gym's servers read."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from omni.datamodules.grading.episodes.transcript import as_text
from omni.datamodules.rewards.answers import split_reasoning
from omni.modules.types.episodes import Episode

Item = dict[str, Any]


def input_items(messages: Sequence[Mapping[str, Any]]) -> list[Item]:
    """A prompt, given as `Task.messages` holds it."""
    items: list[Item] = []
    new_ids = _ids("input_call")
    unanswered: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            items.append(_output(unanswered.pop(0) if unanswered else next(new_ids), message["content"]))
            continue
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [_call(next(new_ids), function["name"], function["arguments"]) for function in functions]
        said = [{"role": message["role"], "content": message["content"]}] if message["content"] or not calls else []
        items += [*said, *calls]
        unanswered = [call["call_id"] for call in calls]
    return items


def response_of(episode: Episode, request: Mapping[str, Any]) -> Item:
    """All that followed the prompt. Graders read only the messages as the answer, so all else has items of its own."""
    tools = request.get("tools") or []
    return {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": int(time.time()),
        "model": "policy",
        "output": list(_output_items(episode)),
        "parallel_tool_calls": bool(tools) and request.get("parallel_tool_calls", True),
        "tool_choice": "auto" if tools else "none",
        "tools": tools,
    }


def _output_items(episode: Episode) -> Iterator[Item]:
    """A malformed call is left out, with its error: a grader that compares calls would take it for a real one."""
    new_ids = _ids("call")
    for turn in episode.turns:
        calls = turn.reply.calls
        ids = [next(new_ids) if call.fault is None else None for call in calls]
        thought, said = split_reasoning(as_text(turn.reply.parts) if any(ids) else turn.text)
        name = uuid.uuid4().hex
        if thought:
            yield {"id": f"rs_{name}", "type": "reasoning", "summary": [{"type": "summary_text", "text": thought}]}
        if said.strip() or not any(ids):
            content = [{"type": "output_text", "text": said, "annotations": []}]
            yield {
                "id": f"msg_{name}",
                "type": "message",
                "role": "assistant",
                "status": "completed",
                "content": content,
            }
        for call_id, call in zip(ids, calls, strict=True):
            if call_id:
                yield _call(call_id, call.name, call.arguments)
        for call_id, result in zip(ids, turn.results, strict=False):  # the last turn's calls have no results
            if call_id:
                yield _output(call_id, as_text(result.parts))


def _ids(prefix: str) -> Iterator[str]:
    return (f"{prefix}_{number}" for number in itertools.count())


def _call(call_id: str, name: str, arguments: Mapping[str, Any]) -> Item:
    written = json.dumps(dict(arguments), ensure_ascii=False)
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": written}


def _output(call_id: str, text: str) -> Item:
    return {"type": "function_call_output", "call_id": call_id, "output": text}
