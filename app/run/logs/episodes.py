"""An episode as the rollout log and an evaluation's predictions store it, and the way back. It imports no torch."""

from collections.abc import Callable, Sequence

from omni.app.run.logs.scores import read_score, score_record
from omni.app.run.records import Record
from omni.modules.types.episodes import Episode, Turn
from omni.modules.types.prompts import MediaPart, Message, ToolCall, Video

Describe = Callable[[MediaPart], Record]  # gives the `kind`, `name` and `preview` of an image, a video or a sound


def episode_record(episode: Episode, describe: Describe) -> Record:
    return {
        "opening": _part_records(episode.opening, describe),
        "turns": [_turn_record(turn, describe) for turn in episode.turns],
        "ending": episode.ending,
        "fault": episode.fault,
        "verdict": episode.verdict and score_record(episode.verdict),
    }


def read_episode(record: Record) -> Episode:
    """A stored episode as rewards see one: with a marker such as `<image>` in the place of each piece of media."""
    return Episode(
        tuple(map(_read_turn, record["turns"])),
        record["ending"],
        _read_parts(record["opening"]),
        record["verdict"] and read_score(record["verdict"]),
        record["fault"],
    )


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
            records.append(describe(part.sound) | {"is_sound_track": True})
    return records


def _read_turn(record: Record) -> Turn:
    calls = tuple(ToolCall(call["name"], call["arguments"], call["fault"]) for call in record["calls"])
    return Turn(
        record["text"],
        Message("assistant", (record["content"],), calls),
        record["tokens"],
        tuple(Message(result["role"], _read_parts(result["parts"])) for result in record["results"]),
        record["reward"],
        record["answered_calls"],
        record["mistakes"],
    )


def _read_parts(records: Sequence[str | Record]) -> tuple[str, ...]:
    own = (part for part in records if isinstance(part, str) or not part.get("is_sound_track"))
    return tuple(part if isinstance(part, str) else f"<{part['kind']}>" for part in own)
