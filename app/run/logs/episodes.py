"""An episode as the rollout log and an evaluation's predictions store it, and the way back. It imports no torch."""

from collections.abc import Callable, Sequence

from omni.app.run.records import Record
from omni.modules.types.episodes import Episode, Turn
from omni.modules.types.prompts import MediaPart, Message, Score, ToolCall, Video

Describe = Callable[[MediaPart], Record]  # gives the `kind`, `name` and `preview` of an image, a video or a sound


def episode_record(episode: Episode, describe: Describe) -> Record:
    return {
        "opening": _part_records(episode.opening, describe),
        "turns": [_turn_record(turn, describe) for turn in episode.turns],
        "ending": episode.ending,
        "fault": episode.fault,
        "verdict": episode.verdict and _verdict_record(episode.verdict),
    }


def fault_of(rollout: Record) -> str | None:
    """Why a stored rollout's episode was masked, if it was. Its `grader_error` says the same, though no grader ran."""
    return (rollout.get("episode") or {}).get("fault")


def _turn_record(turn: Turn, describe: Describe) -> Record:
    return {
        "text": turn.text,
        "content": "".join(part for part in turn.reply.parts if isinstance(part, str)),
        "tokens": turn.tokens,
        "calls": [
            {"name": call.name, "arguments": dict(call.arguments), "fault": call.fault} for call in turn.reply.calls
        ],
        "results": [{"role": result.role, "parts": _part_records(result.parts, describe)} for result in turn.results],
        "reward": turn.reward,
        "answered_calls": turn.calls,
        "mistakes": turn.mistakes,
    }


def _part_records(parts: Sequence[str | MediaPart], describe: Describe) -> list[str | Record]:
    """Texts stay as they are. A video's sound follows the video."""
    records: list[str | Record] = []
    for part in parts:
        records.append(part if isinstance(part, str) else describe(part))
        if isinstance(part, Video) and part.sound is not None:
            records.append(describe(part.sound))
    return records


def _verdict_record(verdict: Score) -> Record:
    return {"reward": verdict.reward, "correct": verdict.correct, "parts": dict(verdict.parts), "error": verdict.error}
