"""The Lightning strategy behind `--trainer.strategy deepspeed_stage_1`, `_2` and `_3`."""

import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, Literal, Protocol, runtime_checkable

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn

from omni.modules.distributed.gathering import full_shape, partitions_gathered
from omni.modules.errors import require
from omni.modules.families.transformers_compat import decoder_blocks
from omni.modules.policy.policy import Policy
from omni.modules.settings.training import OptimizerSettings
from omni.modules.sharding import deepspeed_compat
from omni.modules.sharding.reduction_order import fix_reduction_order
from omni.modules.sharding.store import Gatherable
from omni.modules.sharding.strategy import COLLECTIVE_TIMEOUT, STORED, RowCheckpoints


@runtime_checkable
class PolicyOwner(Protocol):
    """What ZeRO needs of the LightningModule, which GRPO and SFT have."""

    optimizer_settings: OptimizerSettings

    @property
    def policy(self) -> Policy: ...


class ZeROStrategy(RowCheckpoints, DDPStrategy):
    """DeepSpeed's ZeRO on float32 weights, with checkpoints that load under any strategy and number of ranks.

    Lightning's own `DeepSpeedStrategy` shards frozen towers too, and its checkpoints are pickles for one rank count.
    """

    def __init__(self, stage: Literal[1, 2, 3] = 3, timeout: timedelta = COLLECTIVE_TIMEOUT) -> None:
        require(stage in (1, 2, 3), f"ZeRO has the stages 1, 2 and 3, not {stage}.")
        super().__init__(timeout=timeout)
        self.stage = stage
        self._engine: Any = None  # DeepSpeed's, which `setup` starts
        self._trained: list[nn.Parameter] = []  # as they were given to the optimizer, before DeepSpeed flattened them

    @property
    def owner(self) -> PolicyOwner:
        assert isinstance(self.lightning_module, PolicyOwner)
        return self.lightning_module

    def setup_environment(self) -> None:
        deepspeed = deepspeed_compat.import_deepspeed(self.root_device)
        require(
            self.root_device.index in (None, self.local_rank),
            f"DeepSpeed takes GPUs from the first on, but this rank trains on {self.root_device}. Choose GPUs with "
            "CUDA_VISIBLE_DEVICES, and give trainer.devices as a count.",
        )
        super().setup_environment()
        os.environ["LOCAL_RANK"] = str(self.local_rank)
        deepspeed.init_distributed(self._process_group_backend, auto_mpi_discovery=False, verbose=False)

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        blocks = decoder_blocks(self.owner.policy.decoder)
        optimizer = None
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
            (optimizer,) = self.optimizers
            self._trained = list(optimizer.param_groups[0]["params"])
            fix_reduction_order(self.owner.policy, blocks, orders_blocks=self.stage < 3)
        if optimizer or self.stage == 3:
            limit = self.owner.optimizer_settings.max_grad_norm
            partitioned = blocks if self.stage == 3 else []
            self._engine = deepspeed_compat.start_engine(self.stage, partitioned, optimizer, limit)
        self.setup_precision_plugin()

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._engine.backward(self._engine(closure_loss))

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> None:
        """Reduces, clips and updates. A gradient that is not finite leaves the weights as they are."""
        assert self.lightning_module is not None
        self.precision_plugin._wrap_closure(self.lightning_module, optimizer, closure)
        self._engine.step()

    def gradient_norm(self) -> float:
        """The norm of the last update's gradient, before clipping."""
        return torch.inf if self._engine.optimizer.overflow else float(self._engine.get_global_grad_norm())

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        weights = self.lightning_module.named_parameters()
        return {name: Gatherable.of_weight(weight) for name, weight in weights}

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """The optimizer's state in the form that AdamW's own `state_dict` would have without ZeRO."""
        groups = [optimizer.param_groups[0] | {"params": list(range(len(self._trained)))}]
        if not any(optimizer.state.values()):  # every update so far was skipped
            return {"state": {}, "param_groups": groups}
        updates = next(iter(optimizer.state.values()))["step"].cpu()
        state = {
            index: {"step": updates.clone()}
            | {
                name: Gatherable(full_shape(weight), partial(deepspeed_compat.moment, weight, name))
                for name in deepspeed_compat.MOMENTS
            }
            for index, weight in enumerate(self._trained)
        }
        return {"state": state, "param_groups": groups}

    @torch.no_grad()
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Restore the weights. Lightning calls this before `setup`, so the engine's master copies follow them."""
        assert self.lightning_module is not None
        for name in checkpoint["state_dict"]:
            weight = self.lightning_module.get_parameter(name)
            with partitions_gathered([weight], to_modify=True):
                weight.copy_(checkpoint[STORED].weight(name))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        state = checkpoint["optimizer_states"][0]["state"]
        if not state:
            return
        deepspeed_compat.create_moments(self._engine, state[0]["step"])
        for index, weight in enumerate(self._trained):
            for name in deepspeed_compat.MOMENTS:
                deepspeed_compat.set_moment(weight, name, checkpoint[STORED].moment(index, name))
