"""Tools, games and one collected step, for the tests of episodes."""

import json
import zlib
from dataclasses import replace

import torch

from omni.datamodules.tools.toolbox import open_toolbox
from omni.modules.distributed.ranks import ALONE
from omni.modules.encoding.encoder import Encoder
from omni.modules.policy.batching import plain_batch
from omni.modules.rollout.collector import Collector, Sampling
from omni.modules.types.prompts import Message, ToolCall
from omni.modules.types.rollouts import Step
from omni.modules.types.samples import Sample
from tests.helpers import picture, prompt, question
from tests.modules.rollout.episodes.scripts import ScriptedEngine
from tests.recordings import sound, video

DIGITS = tuple("0123456789")  # as stop strings, they end a turn of tiny Omni after a few tokens

# For a command: a game with pictures, mixed with rows that get a single reply.
_GAME = {"path": "builtin:colors", "environment": f"{__name__}.Gallery"}
MIXTURE = json.dumps({"game": _GAME, "plain": "builtin:colors"}, separators=(",", ":"))
PLAYS = f"--data.train {MIXTURE} --model.rollout.stop {json.dumps(DIGITS, separators=(',', ':'))}"
PLAYS += " --model.rollout.max_turns 3 --model.rollout.max_new_tokens 24"
PLAYS += ' --model.policy.chat_template_kwargs {"enable_thinking":false}'  # a game reads no thinking


def echo(text: str) -> str:
    """Says a text again.

    Args:
        text: What to say.
    """
    return text


def look(number: int):
    """Shows a picture. Each has another size.

    Args:
        number: Which one.
    """
    return picture(number, (64 + 32 * number, 64))


class Gallery:
    """A game that answers every turn with a picture. What was written decides which, its reward, and the end."""

    def reset(self):
        self.written = ""
        return " Go on."

    def step(self, text):
        self.written += f"{text}."
        number = zlib.crc32(self.written.encode())
        return picture(number % 3), number % 5 / 4, number % 4 == 0


class Prompts:
    """A source of these prompts."""

    def __init__(self, prompts):
        self.prompts, self.position = prompts, 0

    def __len__(self):
        return len(self.prompts)

    def take(self, count):
        self.position += count
        return self.prompts[self.position - count : self.position]

    def skip(self, prompt, cause):
        raise AssertionError(cause)


def call(name, form="json", **arguments):
    if form == "json":
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def with_tools(messages=None, tools=(echo, look), environment=None, limits=None, name="row", **fields):
    toolbox = open_toolbox(list(tools), environment, limits)
    options = {"tools": schemas} if (schemas := toolbox.schemas()) else {}
    return replace(prompt(messages or question(), name), toolbox=toolbox, template_kwargs=options, **fields)


@torch.no_grad()
def collect(policy, engine, prompts, count, context=4096, encoder=None, **sampling):
    """A step that is filled as in training."""
    sampling = Sampling(count, **{"temperature": 1.0, "max_new_tokens": 1024} | sampling)
    collector = Collector(encoder or Encoder(policy, context, sampling.max_new_tokens), engine, ALONE)
    step = Step(Prompts(prompts), len(prompts))
    collector.collect(step, collector.submit(step, sampling, seed=0, policy_version=0))
    return step


def play(policy, scripts, asked=None, **options):
    """The group that these scripts make of one prompt, and the engine that followed them."""
    engine = ScriptedEngine(policy, scripts)
    (group,) = collect(policy, engine, [asked or with_tools()], len(scripts), **options).groups
    return group, engine


@torch.no_grad()
def errors_by_turn(policy, group):
    """|engine - trainer| for the tokens of each turn of each episode."""
    found = []
    for rollout in group.rollouts:
        errors = (policy(plain_batch([Sample.of_rollout(group.encoded, rollout)])) - rollout.logprobs).abs()
        found.append(errors.split([turn.tokens for turn in rollout.episode.turns]))
    return found


class InsistentEncoder(Encoder):
    """Reads the next of `calls` into whatever the model writes, so that a random one fetches media."""

    calls = ()
    headers = 0

    def read_turn(self, ids, context_text, template_kwargs=None):
        self.headers = self.headers or context_text.count("assistant")  # of a first turn
        turn = context_text.count("assistant") - self.headers
        return Message("assistant", ("",), tuple(self.calls[turn : turn + 1]))


def assert_agrees_on_every_turn(policy, engine, kinds=("image", "video", "audio")):
    """A real engine samples episodes that fetch each of `kinds` with the built-in tools."""
    media = {"image": picture(size=(320, 256)), "video": video(12, fps=4), "audio": sound(1.0)}
    calls = {
        "image": ToolCall("zoom", {"bbox_2d": [100, 200, 600, 900]}),
        "video": ToolCall("watch", {"start": 1, "end": 2}),
        "audio": ToolCall("listen", {"start": 0.25, "end": 0.75}),
    }
    encoder = InsistentEncoder(policy, 4096, 512)
    encoder.calls = [calls[kind] for kind in kinds]
    messages = (Message("user", (*(media[kind] for kind in kinds), "Which?")),)
    asked = with_tools(messages, tools=[call.name for call in encoder.calls])
    (group,) = collect(policy, engine, [asked], 3, encoder=encoder, stop=(*DIGITS, *"abcdefgh")).groups
    worst = 0.0
    for rollout, errors in zip(group.rollouts, errors_by_turn(policy, group), strict=True):
        fetched = [media.kind for observation in rollout.observations for media in observation.encoded.media]
        assert (fetched, rollout.episode.ending) == (list(kinds), "answer")
        worst = max(worst, *(float(turn.quantile(0.5)) for turn in errors))
    assert worst < 1e-4
    return worst
