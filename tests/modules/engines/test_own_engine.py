"""An engine needs nothing but what `Engine` declares."""

import re

from omni.datamodules import PromptDataModule
from omni.modules import RolloutSettings
from tests.helpers import ROOT, Recorder, quiet_trainer


def test_the_manuals_engine_serves_a_whole_run(checkpoint):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    names, recorder = {}, Recorder()
    exec(code, names)
    module = names["CountingGRPO"](checkpoint("omni"), rollout=RolloutSettings(max_new_tokens=4))
    data = PromptDataModule(prompts_per_step=2, val_fraction=0)
    quiet_trainer(max_steps=2, callbacks=[recorder]).fit(module, datamodule=data)
    lengths = [len(rollout.ids) for step in recorder.steps for group in step.groups for rollout in group.rollouts]
    assert len(lengths) == 2 * 2 * 8
    assert names["CountingEngine"].tokens == sum(lengths)
