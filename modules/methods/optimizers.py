"""Builds a run's optimizer: fused AdamW, or the one that `model.optimizer.class_path` names.

Another optimizer first makes one update of a small matrix. That shows, before the model loads, whether checkpoints can
store its state and whether the strategy can shard it.
"""

import inspect
import io
import json
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.optim import Optimizer

from omni.modules.common.class_paths import import_class
from omni.modules.errors import OmniError, first_line, require
from omni.modules.settings.training import OptimizerSettings
from omni.modules.sharding.strategy import FSDP2Strategy
from omni.modules.sharding.zero import ZeROStrategy

_CHECKPOINT_KEY = "optimizer"
_RATE_FACTOR = "learning_rate_factor"  # in a group of weights that the optimizer has given a rate of its own
_TRIAL_SHAPE = (256, 128)  # large enough that 8-bit optimizers quantize its state
_UNSHARDED = "Use it on one device or with trainer.strategy ddp, or set class_path to null for AdamW."


def build(settings: OptimizerSettings, trained: Mapping[str, nn.Parameter]) -> Optimizer:
    """The optimizer of these weights. `apply_settings` must precede each of its steps."""
    if settings.class_path is None:
        return torch.optim.AdamW(trained.values(), fused=True)
    optimizer = _build_own(settings, trained.values())
    for group in optimizer.param_groups:
        group[_RATE_FACTOR] = float(group["lr"]) / settings.learning_rate if settings.learning_rate else 1.0
    return optimizer


def apply_settings(optimizer: Optimizer, settings: OptimizerSettings, rate: float) -> None:
    """Set the rate of the next update. AdamW gets all its settings, since a checkpoint brings back its own run's."""
    for group in optimizer.param_groups:
        group["lr"] = rate * group.get(_RATE_FACTOR, 1.0)
        if settings.class_path is None:
            group.update(betas=settings.betas, eps=settings.eps, weight_decay=settings.weight_decay)


def check_servable(settings: OptimizerSettings, trainer: Trainer) -> None:
    """Refuse an optimizer that cannot step, be saved, or be sharded by the trainer's strategy. All ranks must ask."""
    if settings.class_path is None or trainer.state.fn != "fit":
        return
    name = f"model.optimizer.class_path: {settings.class_path}"
    values = torch.linspace(-1, 1, torch.Size(_TRIAL_SHAPE).numel()).view(_TRIAL_SHAPE).to(trainer.strategy.root_device)
    optimizer = _after_one_update(settings, values, "Choose one that needs only the gradient, as AdamW does.")
    require(
        _can_be_stored(optimizer),
        f"{name} keeps Python objects in its state, and checkpoints hold only tensors and plain values. Choose "
        "another, or make its `state_dict` return those alone.",
    )
    state = [value for entries in optimizer.state.values() for value in entries.values()]
    if isinstance(trainer.strategy, ZeROStrategy):
        require(
            type(optimizer) in (torch.optim.AdamW, torch.optim.Adam) and not optimizer.defaults["amsgrad"],
            f"{name} cannot be used under DeepSpeed, whose checkpoints here hold Adam's two moments and nothing else. "
            "Use trainer.strategy fsdp or ddp, or set class_path to null for AdamW.",
        )
    if isinstance(trainer.strategy, FSDP2Strategy):
        require(
            len(optimizer.param_groups) == 1,
            f"{name} divides the weights into several groups, and a sharded checkpoint holds one. {_UNSHARDED}",
        )
        require(
            all(value.shape in ((), values.shape) for value in state if isinstance(value, Tensor)),
            f"{name} keeps a state of another shape than its weight, which FSDP cannot shard or save. {_UNSHARDED}",
        )
        module: Any = trainer.lightning_module
        if not module.lora_settings.rank:  # adapters stay whole
            _check_on_shards(settings, values, optimizer, trainer.world_size)


def note(settings: OptimizerSettings) -> dict[str, Any]:
    """What a checkpoint notes of its optimizer. For AdamW that is nothing."""
    return {_CHECKPOINT_KEY: _description(settings)} if settings.class_path else {}


def check_same(checkpoint: Mapping[str, Any], settings: OptimizerSettings) -> None:
    """Refuse to resume with another optimizer, or with other arguments, which its stored state would override."""
    stored = checkpoint.get(_CHECKPOINT_KEY, "the default AdamW")
    wanted = _description(settings) if settings.class_path else "the default AdamW"
    require(
        stored == wanted,
        f"The checkpoint holds the state of {stored}, but model.optimizer asks for {wanted}. Set it as it was. To "
        "change the optimizer, `omni export --float32` the run and start a new one from that folder.",
    )


def _description(settings: OptimizerSettings) -> str:
    """It leaves out where the class is from, since a file may move."""
    name = str(settings.class_path).replace(":", ".").rpartition(".")[2]
    arguments = json.dumps(settings.own_arguments(), sort_keys=True, default=lambda value: type(value).__name__)
    return f"{name} with {arguments}"


def _build_own(settings: OptimizerSettings, parameters: Iterable[nn.Parameter]) -> Optimizer:
    weights = list(parameters)
    factory = _find(str(settings.class_path))
    accepted = inspect.signature(factory).parameters
    # Without this, the class's own default would apply where the configuration says 0.
    defaults: dict[str, Any] = {"weight_decay": 0.0} if "weight_decay" in accepted else {}
    if "foreach" in accepted and isinstance(weights[0], DTensor) and not settings.init_args.get("fused"):
        defaults["foreach"] = False  # experts and other weights are sharded in different ways
    try:
        optimizer = factory(weights, lr=settings.learning_rate, **defaults | settings.own_arguments())
    except Exception as error:  # the user's own code may raise anything
        raise OmniError(
            f"model.optimizer.class_path: {settings.class_path} cannot be built for the trained weights with the "
            f"arguments {settings.own_arguments()} ({type(error).__name__}: {first_line(error)}). Those come from "
            "init_args, and from betas, eps and weight_decay where they are set. An optimizer that takes only "
            "matrices needs model.lora."
        ) from error
    require(
        isinstance(optimizer, Optimizer),
        f"model.optimizer.class_path: {settings.class_path} gives no torch.optim.Optimizer. Name a class such as "
        "torch.optim.SGD.",
    )
    return optimizer


def _find(class_path: str) -> Callable[..., Any]:
    try:
        found = import_class(class_path)
    except Exception as error:  # importing runs the user's code
        raise OmniError(
            f"model.optimizer.class_path: cannot import {class_path} ({type(error).__name__}: {first_line(error)}). "
            "Install its package, and write package.module.Class, as in torch.optim.SGD, or file.py:Class."
        ) from error
    require(callable(found), f"model.optimizer.class_path: {class_path} is no class. Name one, as in torch.optim.SGD.")
    return found


def _after_one_update(settings: OptimizerSettings, values: Tensor, remedy: str) -> Optimizer:
    weight = nn.Parameter(values.clone())
    weight.grad = (values * 40).sin()
    with torch.random.fork_rng(devices=[]):
        optimizer: Any = _build_own(settings, [weight])
        try:
            optimizer.step(closure=lambda: None)  # as Lightning calls it
        except Exception as error:
            raise OmniError(
                f"model.optimizer.class_path: {settings.class_path} failed in a trial update "
                f"({type(error).__name__}: {first_line(error)}). {remedy}"
            ) from error
    return optimizer


def _can_be_stored(optimizer: Optimizer) -> bool:
    file = io.BytesIO()
    try:
        torch.save(optimizer.state_dict(), file)
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError):
        return False
    return True


def _check_on_shards(settings: OptimizerSettings, values: Tensor, whole: Optimizer, ranks: int) -> None:
    """The same update on a matrix whose rows are spread over the ranks must give the same result, and sharded state."""
    mesh = init_device_mesh(values.device.type, (ranks,))
    remedy = f"FSDP gives it sharded weights, which it cannot update. {_UNSHARDED}"
    optimizer = _after_one_update(settings, distribute_tensor(values, mesh, [Shard(0)]), remedy)
    (weight,) = optimizer.param_groups[0]["params"]
    change = weight.detach().full_tensor() - values
    expected = whole.param_groups[0]["params"][0].detach() - values
    state = [value for value in optimizer.state[weight].values() if isinstance(value, Tensor)]
    is_by_rows = all(
        getattr(value, "placements", None) == (weight.placements if value.ndim else None) for value in state
    )
    require(
        is_by_rows and (change - expected).norm() <= 1e-3 * expected.norm(),
        f"model.optimizer.class_path: {settings.class_path} does not update a weight row by row, as FSDP needs. "
        f"{_UNSHARDED}",
    )
