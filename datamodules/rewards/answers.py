"""Helpers for writing a reward of your own: finding the answer in a response, and comparing it."""

from omni.datamodules.rewards.choices import read_options
from omni.datamodules.rewards.comparison import same_operators, same_text
from omni.datamodules.rewards.extraction import stated_answer
from omni.datamodules.rewards.letters import chosen_letter
from omni.datamodules.rewards.markup import BOX, last_block, last_box, reply_of, split_reasoning, unwrapped
from omni.datamodules.rewards.rectangles import Rectangle, read_rectangle
from omni.datamodules.rewards.references import accepted_answers

__all__ = [
    "BOX",
    "Rectangle",
    "accepted_answers",
    "chosen_letter",
    "last_block",
    "last_box",
    "read_options",
    "read_rectangle",
    "reply_of",
    "same_operators",
    "same_text",
    "split_reasoning",
    "stated_answer",
    "unwrapped",
]
