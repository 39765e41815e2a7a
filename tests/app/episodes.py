"""An episode of each sort, for the tests of what stores and shows them."""

from omni.app.run.folder import RunFolder
from omni.app.run.previews import Previews
from omni.app.run.rollout_log import rollout_record
from omni.modules.types.episodes import Episode, Turn
from omni.modules.types.prompts import Message, Score, ToolCall
from omni.modules.types.rollouts import Rollout
from tests import recordings
from tests.app.stored_runs import stored_run
from tests.helpers import picture, random_ids

MARKUP = "<img src=x onerror=alert(1)></script>"


def turn(text, *answered, reward=None, mistakes=0):
    """Each of `answered` is a call, and then the parts of its result."""
    reply = Message("assistant", (text,), tuple(call for call, *_ in answered))
    results = tuple(Message("tool", tuple(parts)) for _, *parts in answered if parts)
    return Turn(text, reply, 5, results, reward, len(results), mistakes)


def rollout(episode, score):
    ids = random_ids(sum(each.tokens for each in episode.turns))
    return Rollout(ids, ids * 0.0, truncated=False, text=episode.turns[-1].text, score=score, episode=episode)


def rollouts():
    """One that looks, watches and listens, one that only makes mistakes, and one whose tool crashes."""
    zoom = (ToolCall("zoom", {"box": [1, 2, 3, 4]}), f"A crop {MARKUP}", picture(1))
    watch = (ToolCall("watch", {"start": 0, "end": 1}), recordings.video(10, use_sound=True))
    broken = (ToolCall("", fault="It is no JSON."), "Error: It is no JSON.")
    opening = ("You have three looks.",)
    good = Episode((turn("Closer.", zoom, watch, reward=0.25), turn("It is red.")), "answer", opening, Score(0.5))
    stuck = Episode((turn("<tool_call>{", broken, mistakes=1), turn("Again.", zoom[:1])), "max_turns", opening)
    masked = Episode((turn("Once more.", zoom[:1]),), "fault", opening, fault="zoom raised KeyError")
    scores = (Score(1.0, True, {"exact": 1.0}, extracted="red"), Score(0.0, False), Score(0.0, error=masked.fault))
    return list(map(rollout, (good, stuck, masked), scores))


def run_with_episodes(folder):
    """Its one logged step has a group of `rollouts`, and one of a single answer."""
    curves = {"turns": [2, 3], "tool_calls": [1, 2], "ended__answer": [1, 0.5], "ended__context": [0, 0]}
    stored = RunFolder(stored_run(folder, **{f"train__{name}": values for name, values in curves.items()}))
    previews = Previews(stored.previews_folder, 1)
    group = {"source": "rows", "prompt": "Which colour?", "prompt_tokens": 5, "answer": "red"}
    at_once = rollout(Episode((turn("Blue."),), "answer"), Score(0.0, False))
    groups = [
        group | {"id": name, "rollouts": [rollout_record(each, previews) for each in played]}
        for name, played in (("row 1", rollouts()), ("row 2", [at_once]))
    ]
    stored.write_rollouts("train", 2, groups)
    return folder
