import pytest

from omni.datamodules import RewardSettings
from omni.datamodules.grading.environment import WeightedRewards
from omni.modules.rollout.collector import opened_tag
from tests.golden import cases, close, wanted

pytestmark = pytest.mark.golden


@cases("rewards")
def test_reward(case):
    parts = case["kwargs"]["parts"] if case["reward"] == "weighted" else [{**case, "weight": 1}]
    environment = WeightedRewards([RewardSettings(part["reward"], part["weight"], part["kwargs"]) for part in parts])
    prompt = "assistant\n<think>\n" if case.get("prompt_opens_think") else "assistant\n"
    score = environment.grade(opened_tag(prompt) + case["response"], case["answer"])
    assert score.error is None
    assert score.reward == close(wanted(case))
