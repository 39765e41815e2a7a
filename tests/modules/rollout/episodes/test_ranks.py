"""On two real ranks, episodes give the tokens and gradients of one process that runs each of them alone."""

import os
from functools import cache
from unittest.mock import patch

import pytest
import torch

from omni.datamodules import PromptDataModule
from omni.modules import GRPO, FSDP2Strategy, OptimizerSettings, PolicySettings, RolloutSettings, ShardingSettings
from omni.modules.sharding.zero import ZeROStrategy
from omni.modules.training.splitting import Splitting
from tests import processes
from tests.helpers import GivenRollouts, Recorder, assert_same_gradients, quiet_trainer
from tests.modules.rollout.episodes.playing import DIGITS, Gallery, call, look
from tests.modules.rollout.episodes.scripts import ScriptedEngine

LOOKS = ["</think>" + call("look", number=number) for number in range(3)]
# Report 49. Where one episode has all the media, the rank that does not run it has none.
SCRIPTS = {
    "0, 1 and 3 pictures": [["</think>1"], [LOOKS[1], "</think>2"], [*LOOKS, "</think>1"], ["</think>3"]],
    "one episode with pictures": [["</think>1"], [*LOOKS, "</think>2"], ["</think>1 " * 20], ["</think>3" * 20]],
    "sampled": None,
}
STRATEGIES = {"ddp": lambda: "ddp", "fsdp": FSDP2Strategy, "split": FSDP2Strategy, "zero 3": lambda: ZeROStrategy(3)}
CASES = [  # each with whether the tower is trained
    ("ddp", "0, 1 and 3 pictures", False),
    ("fsdp", "one episode with pictures", False),
    ("fsdp", "one episode with pictures", True),
    ("fsdp", "sampled", False),
    ("split", "0, 1 and 3 pictures", False),
    ("zero 3", "sampled", False),
]


class Playing(GivenRollouts):
    """Records as its base class does, but gets its rollouts as any run."""

    configure_callbacks = GRPO.configure_callbacks

    def on_train_batch_start(self, batch, batch_idx):
        self.policy.register_forward_pre_hook(self._record_pass)

    def start_engine(self):
        return ScriptedEngine(self.policy, self.scripts) if self.scripts else super().start_engine()


def run_case(path, name, trains_tower, strategy=None):
    sharing = {"share_prompts": "always"} if strategy else {"share_prompts": "never", "micro_batch_tokens": 1}
    scripts = SCRIPTS[name]
    rollout = RolloutSettings(group_size=4, max_turns=4, max_new_tokens=400, stop=[] if scripts else list(DIGITS))
    policy = PolicySettings(train_vision=trains_tower, **sharing)
    sharding = ShardingSettings(context_parallel_size=2 if strategy == "split" else 1)
    optimizer = OptimizerSettings(max_grad_norm=None)
    module = Playing(path, policy=policy, rollout=rollout, optimizer=optimizer, sharding=sharding)
    module.scripts, module.gradients, module.passes = scripts, [], []
    if scripts:
        data = PromptDataModule(
            [{"question": "Which?", "answer": "1"}], tools=[look], prompts_per_step=1, val_fraction=0
        )
    else:
        data = PromptDataModule(environment=Gallery, prompts_per_step=3, val_fraction=0)
    recorder = Recorder()
    ranks = {"devices": 2, "strategy": STRATEGIES[strategy]()} if strategy else {}
    with patch.object(Splitting, "_is_long", return_value=True):  # so that a whole group lies in a split row
        quiet_trainer(max_steps=1, callbacks=[recorder], **ranks).fit(module, datamodule=data)
    trained = [batch for _, has_gradient, batch in module.passes if has_gradient]
    episodes = [rollout.episode for group in recorder.steps[0].groups for rollout in group.rollouts]
    results = [result for episode in episodes for turn in episode.turns for result in turn.results]
    return {
        "gradients": module.gradients[0],
        "tokens": [rollout.ids.tolist() for group in recorder.steps[0].groups for rollout in group.rollouts],
        "metrics": {key: module.latest_metrics[f"train/{key}"] for key in ("turns", "observation_length", "reward")},
        "results": {type(part).__name__ for result in results for part in result.parts},
        "splits": all(batch.is_split for batch in trained),
        "has media": any(batch.tokens.media for batch in trained),
        "shares": any(len(group.responses) > 1 and group.prompt for batch in trained for group in batch.branches or ()),
    }


def run_cases(path, folder):
    found = {(strategy, *case): run_case(path, *case, strategy) for strategy, *case in CASES}
    torch.save(found, folder / f"{os.environ['LOCAL_RANK']}.pt")


@pytest.fixture(scope="module")
def on_ranks(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PL_GLOBAL_SEED", "0")
        assert processes.finish(processes.start(run_cases, checkpoint("omni"), folder, ranks=2)) == 0
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.fixture(scope="module")
def alone(checkpoint):
    return cache(lambda *case: run_case(checkpoint("omni"), *case))


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "name", "trains_tower"), CASES)
def test_two_ranks_equal_each_episode_alone(on_ranks, alone, strategy, name, trains_tower):
    expected = alone(name, trains_tower)
    found = [cases[strategy, name, trains_tower] for cases in on_ranks]
    assert expected["metrics"]["turns"] > 1
    for own in found:
        assert (own["tokens"], own["metrics"]) == (expected["tokens"], pytest.approx(expected["metrics"]))
        assert_same_gradients(own["gradients"], expected["gradients"])
        assert own["splits"] == (strategy == "split")
    assert any(own["shares"] for own in found) and not expected["shares"]
    if name == "one episode with pictures":
        assert ["str" in own["results"] for own in found] == [False, True]  # the second is sent a marker for each
        assert sorted(own["has media"] for own in found) == [False, True]
