"""Seconds to grade 64 rollouts with an `async` reward that sleeps for a second, with the default settings.

Each time includes the start of the worker, where there is one.
"""

import asyncio
import runpy
import tempfile
import time
from pathlib import Path

from omni.datamodules.grading.environment import WeightedRewards
from omni.datamodules.grading.settings import RewardSettings
from omni.modules.rollout.grading import score_groups
from omni.modules.types.prompts import Prompt

PROMPTS = 8
GROUP_SIZE = 8
TARGET_SECONDS = 3
JUDGES = """
import asyncio

async def omni(response, answer):
    return await asyncio.sleep(1, 0.5)

async def trl(completions, **kwargs):
    return await asyncio.gather(*(asyncio.sleep(1, 0.5) for _ in completions))

async def verl(data_source, solution_str, ground_truth, extra_info=None):
    return await asyncio.sleep(1, {"score": 0.5})
"""


def seconds_to_grade(reward: RewardSettings) -> float:
    environment = WeightedRewards([reward])
    prompts = [Prompt(str(number), "rows", (), "7", environment) for number in range(PROMPTS)]
    start = time.perf_counter()
    groups = score_groups(prompts, [[f"response {number}" for number in range(GROUP_SIZE)]] * PROMPTS)
    seconds = time.perf_counter() - start
    assert [score.reward for group in groups for score in group] == [0.5] * PROMPTS * GROUP_SIZE, groups[0]
    return seconds


async def in_a_notebook(reward: RewardSettings) -> float:
    """A notebook's cells run inside an event loop."""
    return seconds_to_grade(reward)


def measure() -> dict[str, float]:
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "judges.py")
        file.write_text(JUDGES)
        functions = runpy.run_path(str(file))
        for form in ("omni", "trl", "verl"):
            results[f"{form}_file"] = seconds_to_grade(RewardSettings(f"{file}:{form}"))
            results[f"{form}_script"] = seconds_to_grade(RewardSettings(functions[form]))
            results[f"{form}_notebook"] = asyncio.run(in_a_notebook(RewardSettings(functions[form])))
    print(f"\nasync-rewards: {PROMPTS * GROUP_SIZE} rollouts, to be graded in under {TARGET_SECONDS} s")
    for name, seconds in results.items():
        print(f"  {name.replace('_', ' form, from a '):<28}{seconds:.2f} s", flush=True)
    return results


if __name__ == "__main__":
    measure()
