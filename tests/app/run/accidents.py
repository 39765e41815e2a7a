"""A short run for the tests of accidents, and callbacks that cause those."""

import os
import signal
from pathlib import Path

import torch
from lightning.pytorch import Callback

from omni.app.commands import run
from omni.app.run.folder import RunFolder
from omni.modules import OmniError
from omni.modules.sharding.store import StoredCheckpoint

REWARD = """
import os

def judge(response, answer):
    if os.path.exists("outage"):
        raise ConnectionError("the judge is down")
    return sum(response.encode()) % 5 / 4
"""
OPTIONS = "--config tiny.yaml --data.train rows.csv --data.val rows.csv --data.prompts_per_step 2"
OPTIONS += " --model.rollout.group_size 4 --model.rollout.max_new_tokens 3 --model.name_or_path model"
OPTIONS += ' --data.rewards [{"name":"reward.py:judge","workers":0}]'


def write_inputs(model, folder=Path()):
    """All that `OPTIONS` name, by paths relative to `folder`."""
    (folder / "model").mkdir(parents=True)
    for file in Path(model).iterdir():
        (folder / "model" / file.name).write_bytes(file.read_bytes())
    (folder / "rows.csv").write_text("question,answer\n" + "".join(f"Say {n}.,{n}\n" for n in range(6)))
    (folder / "reward.py").write_text(REWARD)


def fit(options, folder="run"):
    return run(["fit", *OPTIONS.split(), "--trainer.default_root_dir", str(folder), *options.split()])


def with_accident(kind, step, **more):
    """The flags that add an `Accident`."""
    arguments = {"kind": kind, "step": step, **more}
    flags = (f"--trainer.callbacks.{name} {value}" for name, value in arguments.items())
    return f"--trainer.callbacks {__name__}.Accident {' '.join(flags)}"


def steps_saved(folder="run"):
    return list(RunFolder(Path(folder)).checkpoints())


def state(folder, step):
    """The weights and the optimizer's state."""
    checkpoint = StoredCheckpoint(RunFolder(Path(folder)).checkpoints()[step]).whole()
    return checkpoint["state_dict"], checkpoint["optimizer_states"][0]["state"]


def assert_same_state(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


class Accident(Callback):
    """Happens in the steps from `step` to `until`, from the update of that index on, and on one rank or on all."""

    def __init__(self, kind: str, step: int, until: int = 1000, update: int = 0, rank: int | None = None) -> None:
        self.kind, self.steps, self.update, self.rank = kind, range(step, until + 1), update, rank
        self.updates, self.hook = 0, None

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.updates = 0
        if self.hook is not None:
            self.hook.remove()
        if trainer.global_step + 1 not in self.steps or self.rank not in (None, trainer.global_rank):
            return
        if self.kind == "outage":
            Path("outage").touch()
        elif self.kind == "mistake":
            raise OmniError("out of luck")
        elif self.kind.startswith("SIG"):
            os.killpg(0, signal.Signals[self.kind])
        elif self.kind in ("nan", "memory"):
            self.hook = module.policy.register_forward_hook(self.spoil)

    def on_validation_start(self, trainer, module):
        if self.kind == "outage-in-validation" and trainer.global_step in self.steps:
            Path("outage").touch()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.updates += 1

    def spoil(self, policy, arguments, logprobs):
        if logprobs.requires_grad and self.updates >= self.update:
            logprobs.register_hook(self.gradient)

    def gradient(self, gradient):
        if self.kind == "memory":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return gradient * torch.nan
