"""One training step of scripted episodes, through the real loop."""

import json

from omni.modules.settings.policy import PolicySettings
from omni.modules.settings.rollout import RolloutSettings
from tests.helpers import Recorder, quiet_trainer
from tests.modules.rollout.episodes.scripts import ScriptedGRPO


def written(tool, **arguments):
    return f"<tool_call>\n{json.dumps({'name': tool, 'arguments': arguments})}\n</tool_call>"


def play(model, data, scripts):
    """A graded rollout for each script, and the step's metrics."""
    rollout = RolloutSettings(group_size=len(scripts), max_new_tokens=600, max_turns=5)
    policy = PolicySettings(tool_format="json")
    module = ScriptedGRPO(model, rollout=rollout, policy=policy)
    module.scripts = scripts
    quiet_trainer(max_steps=1, limit_val_batches=0, callbacks=[recorder := Recorder()]).fit(module, data)
    return recorder.steps[0].groups[0].rollouts, recorder.metrics[0]
