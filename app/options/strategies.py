"""What the names of `--trainer.strategy` stand for."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy

from omni.modules.errors import require
from omni.modules.sharding.strategy import COLLECTIVE_TIMEOUT, FSDP2Strategy, PlainCheckpointIO, RowCheckpoints
from omni.modules.sharding.zero import ZeROStrategy

SHARDING_STRATEGIES: dict[str, Callable[[], RowCheckpoints]] = {
    "fsdp": FSDP2Strategy,
    **{f"deepspeed_stage_{stage}": partial(ZeROStrategy, stage) for stage in (1, 2, 3)},
}


def check_strategy(strategy: str) -> None:
    require(
        strategy in SHARDING_STRATEGIES or not strategy.startswith(("deepspeed", "fsdp")),
        f"trainer.strategy {strategy} is not supported. Use {', '.join(SHARDING_STRATEGIES)}; to offload, use fsdp "
        "with model.sharding.cpu_offload.",
    )


def strategy_arguments(built: Any) -> dict[str, Any]:
    """`fsdp` means FSDP2, and ranks wait for each other for as long as rollouts and saves can take."""
    if built["strategy"] in SHARDING_STRATEGIES:
        return {"strategy": SHARDING_STRATEGIES[built["strategy"]]()}
    if isinstance(built["strategy"], RowCheckpoints):
        return {}
    plugins = as_list(built["plugins"])
    if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
        plugins.append(PlainCheckpointIO())
    is_ddp = built["strategy"] == "ddp" or (
        built["strategy"] == "auto" and (built["devices"], built["num_nodes"]) != (1, 1)
    )
    strategy = DDPStrategy(timeout=COLLECTIVE_TIMEOUT) if is_ddp else built["strategy"]
    return {"strategy": strategy, "plugins": plugins}


def as_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
