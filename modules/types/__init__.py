"""What travels from a data row to a gradient.

    prompts.py    Prompt, Score                  what data sets and graders deal in; it imports no torch
    episodes.py   Episode, Session, Toolbox      rollouts of several turns, and what answers them; likewise
    rollouts.py   Encoded, Rollout, Group, Step  what the encoder and the engines make of a prompt
    samples.py    Sample, MicroBatch             what the policy is trained on

Shapes: P prompt tokens, R target tokens, T tail tokens, A position axes (1, or 3 for Qwen-VL), B rows, L row length.
"""

from typing import Any

from omni.modules.common.moves import names_of_split

Metrics = dict[str, float]
Arguments = dict[str, Any]  # keyword arguments for a library

__getattr__ = names_of_split(__name__)
