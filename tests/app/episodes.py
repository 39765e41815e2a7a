"""An episode of each sort, for the tests of what stores and shows them, and a model that says what it is told."""

import json
from dataclasses import replace

import torch

from omni.app.run.folder import RunFolder
from omni.app.run.previews import Previews
from omni.app.run.rollout_log import rollout_record
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.types.episodes import Episode, Turn
from omni.modules.types.prompts import Message, Score, ToolCall
from omni.modules.types.rollouts import Rollout
from tests import recordings
from tests.app.stored_runs import stored_run
from tests.helpers import picture, random_ids

MARKUP = "<img src=x onerror=alert(1)></script>"


TOOLS = '''
from pathlib import Path

def shout(text: str) -> str:
    """Repeat a text in capitals.

    Args:
        text: What to repeat.
    """
    with Path("calls.txt").open("a") as file:
        print(text, file=file)
    assert text != "crash"
    return text.upper() + "\\x1b[2J"

class Guess:
    def reset(self, answer):
        self.number = answer
        return " Put your guess in <answer> tags."

    def step(self, text: str) -> tuple:
        return "No.", float(self.number in text), self.number in text

    def close(self):
        Path("closed.txt").touch()

class Broken:
    def reset(self):
        raise KeyError("board")

def counted(response, episode):
    return episode.turns[-2].calls + 10 * episode.turns[0].results[0].parts[0].count("<image>")

def live(completions, environments, **_):
    return [float(each.number == "1") for each in environments]
'''


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def saying(turns, prompts):
    """A `TorchEngine` that runs the model, and then puts the next of `turns` in place of what it sampled.

    It takes them from that list, and adds what it is asked to `prompts`.
    """

    class Saying(TorchEngine):
        def generate(self, requests, temperature, seed):
            TorchEngine(self.policy).generate([replace(each, max_new_tokens=2) for each in requests], 1.0, seed)
            return [[self._say(each.prompt)] for each in requests]

        def _say(self, prompt):
            family = self.policy.family
            prompts.append(family.tokenizer.decode(prompt.ids))
            text = "</think>" * prompts[-1].endswith("<think>") + turns.pop(0)
            ids = torch.tensor([*family.tokenize(text), family.turn_end_id])
            if self._on_tokens:
                self._on_tokens(ids.tolist())
            return Rollout(ids, ids * 0.0, truncated=False)

    return Saying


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
