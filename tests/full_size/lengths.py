"""The lengths of a step's rollouts, for counts and simulated clocks.

They are drawn, not recorded from the released model: log-normal, with a part that a group has in common. The longest of
a step is about four times the mean.
"""

import math
import random
from typing import NamedTuple

_GROUP_SPREAD = 0.6
_OWN_SPREAD = 0.5


class Task(NamedTuple):
    prompt: int  # tokens
    mean_response: int  # before the limit cuts it
    flat_share: float = 0.0  # of the groups, whose rewards are all equal
    observed: int = 0  # tokens of tools' results in each rollout


class DrawnGroup(NamedTuple):
    lengths: list[int]
    is_flat: bool


CLEVR = Task(400, 1000)
MMPR = Task(800, 2000, flat_share=0.4)
VIDEO = Task(4500, 1500)
ZOOM = Task(1100, 2000, flat_share=0.4, observed=1000)  # MMPR with the tool's description, and two crops
TASKS = {
    "clevr.yaml": CLEVR,
    "geometry3k.yaml": CLEVR,
    "mixture.yaml": CLEVR,
    "mmpr.yaml": MMPR,
    "video.yaml": VIDEO,
    "video-async.yaml": VIDEO,
    "video-long.yaml": Task(35500, 1500),  # 32,768 features of 256 frames, and their time stamps
    "audio.yaml": CLEVR,
    "zoom.yaml": ZOOM,
    "helpsteer3.yaml": Task(800, 2000),
    "tulu3.yaml": Task(300, 400),  # each row is a group of one
}


def draw_groups(task, groups, group_size, limit, seed):
    generator = random.Random(seed)
    bias = (_GROUP_SPREAD**2 + _OWN_SPREAD**2) / 2
    drawn = []
    for _ in range(groups):
        common = generator.gauss(0, _GROUP_SPREAD)
        is_flat = generator.random() < task.flat_share
        factors = [math.exp(common + generator.gauss(0, _OWN_SPREAD) - bias) for _ in range(group_size)]
        lengths = [max(2, min(limit, int(task.mean_response * factor))) for factor in factors]
        drawn.append(DrawnGroup(lengths, is_flat))
    return drawn
