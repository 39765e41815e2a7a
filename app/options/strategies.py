"""What the names of `--trainer.strategy` stand for."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy

from omni.modules.sharding.strategy import COLLECTIVE_TIMEOUT, FSDP2Strategy, PlainCheckpointIO, RowCheckpoints
from omni.modules.sharding.zero import ZeROStrategy

SHARDING_STRATEGIES: dict[str, Callable[[], RowCheckpoints]] = {
    "fsdp": FSDP2Strategy,
    **{f"deepspeed_stage_{stage}": partial(ZeROStrategy, stage) for stage in (1, 2, 3)},
}


def strategy_name(strategy: str | Namespace) -> str:
    """The name of the strategy that the options give by name or by class."""
    if isinstance(strategy, Namespace):
        if strategy.class_path.endswith(ZeROStrategy.__name__):
            return f"deepspeed_stage_{strategy.init_args.stage}"
        return "fsdp" if strategy.class_path.endswith(FSDP2Strategy.__name__) else strategy.class_path
    return strategy


def strategy_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """The Trainer's arguments that replace those given, so that Omni's strategies and checkpoints are used.

    `fsdp` means FSDP2, and ranks wait for each other for as long as rollouts and saves can take.
    """
    strategy = given["strategy"]
    if strategy in SHARDING_STRATEGIES:
        return {"strategy": SHARDING_STRATEGIES[strategy]()}
    if isinstance(strategy, RowCheckpoints):
        return {}
    plugins = as_list(given["plugins"])
    if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
        plugins.append(PlainCheckpointIO())
    if strategy == "ddp" or (strategy == "auto" and (given["devices"], given["num_nodes"]) != (1, 1)):
        strategy = DDPStrategy(timeout=COLLECTIVE_TIMEOUT)
    return {"strategy": strategy, "plugins": plugins}


def as_list(value: Any) -> list[Any]:
    """The items of a Trainer argument that takes one item, several, or none."""
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
