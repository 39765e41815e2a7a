"""Fits a shipped recipe's `context_parallel_size` to the ranks of the run. It changes memory, and never the result."""

import logging
import math
from collections.abc import Sequence

from jsonargparse import Namespace
from lightning.pytorch.utilities import rank_zero_only

from omni.app.options import hardware
from omni.app.options.advice.diagnostics import given_values
from omni.app.options.recipes import shipped_recipes
from omni.app.run.records import Record

log = logging.getLogger(__name__)

OPTION = "model.sharding.context_parallel_size"


def team_size(config: Namespace, arguments: Sequence[str], layers: Sequence[Record]) -> int:
    """The size for this run. Whoever gives a recipe fewer GPUs need not know of it, but their own value stands."""
    size: int = config[OPTION]
    if size <= 1 or not _is_from_a_shipped_recipe(size, arguments, layers):
        return size
    ranks = _devices_per_node(config.trainer) * config.trainer.num_nodes
    fitting = math.gcd(size, ranks)
    if fitting != size:
        _announce(fitting, size)
    return fitting


@rank_zero_only
def _announce(fitting: int, size: int) -> None:
    log.info("Using %s %d, since the recipe's %d does not divide this run's ranks.", OPTION, fitting, size)


def _is_from_a_shipped_recipe(size: int, arguments: Sequence[str], layers: Sequence[Record]) -> bool:
    shipped = tuple(str(path) for path in shipped_recipes().values())
    given = [entry for entry in given_values(arguments, layers) if ".".join(entry.key) == OPTION]
    return bool(given) and given[-1].value == size and all(entry.place.startswith(shipped) for entry in given)


def _devices_per_node(trainer: Namespace) -> int:
    """What `trainer.devices` comes to, in each of the forms that Lightning takes."""
    devices = trainer.devices
    if devices in ("auto", -1, "-1"):
        return 1 if trainer.accelerator == "cpu" else max(len(hardware.gpu_memories()), 1)
    if isinstance(devices, str):
        return len(devices.replace(",", " ").split())
    return devices if isinstance(devices, int) else len(devices)
