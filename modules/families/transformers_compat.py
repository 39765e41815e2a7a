"""Everything that works around transformers 5.19 or leans on its internals."""

import importlib
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    convert_and_load_state_dict_in_model,
    revert_weight_conversion,
)
from transformers.integrations.moe import _grouped_linear
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import LoadStateDictConfig

from omni.modules.errors import require


def match_engine_numerics(model: nn.Module) -> None:
    """Remove the differences between a training forward pass and the one that sampled."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name in ("attention_dropout", "dropout", "activation_dropout", "hidden_dropout", "layerdrop"):
            if isinstance(getattr(module, name, None), float):  # a rate that the module applies itself
                setattr(module, name, 0.0)
        if type(module) is nn.BatchNorm1d and module.track_running_stats:
            module.__class__ = Float32BatchNorm


class Float32BatchNorm(nn.BatchNorm1d):
    """Lets an audio tower train under FSDP, whose bf16 weights torch refuses beside float32 statistics."""

    def forward(self, input: Tensor) -> Tensor:
        weight = None if self.weight is None else self.weight.float()
        bias = None if self.bias is None else self.bias.float()
        return nn.functional.batch_norm(input, self.running_mean, self.running_var, weight, bias, eps=self.eps)


def run_experts(experts: Any, stacks: Mapping[str, Tensor], rows: Tensor, counts: Tensor) -> Tensor:
    """What a layer of transformers' `experts` answers if its weights are `stacks`. Each takes its count of `rows`."""
    product = grouped_linear if experts.config._experts_implementation == "grouped_mm" else _linear_for_each

    def project(name: str, inputs: Tensor) -> Tensor:
        outputs = product(inputs, stacks[name].mT if experts.is_transposed else stacks[name], counts)
        if not experts.has_bias:
            return outputs
        return outputs + stacks[f"{name}_bias"].repeat_interleave(counts, dim=0, output_size=len(rows))

    if experts.has_gate:
        return project("down_proj", experts._apply_gate(project("gate_up_proj", rows)))
    return project("down_proj", experts.act_fn(project("up_proj", rows)))


def grouped_linear(tokens: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """The product that `grouped_experts` uses: each of `weights` [experts, out, in] takes its count of `tokens`."""
    return _grouped_linear(tokens, weights, counts.cumsum(0, dtype=torch.int32))


def _linear_for_each(tokens: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    return torch.cat([own @ weight.T for own, weight in zip(tokens.split(counts.tolist()), weights, strict=True)])


@cache
def missing_mamba_kernels() -> list[str]:
    """The packages without which transformers takes its slow Mamba fallback. A broken build counts as missing."""
    missing = []
    for package in ("mamba_ssm", "causal_conv1d"):
        try:
            importlib.import_module(package)
        except Exception:  # transformers falls back on any exception
            missing.append(package.replace("_", "-"))
    return missing


def checkpoint_tensors(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tensors as they are named and cut on disk: fused experts come apart again."""
    return revert_weight_conversion(model, tensors)


def checkpoint_name(model: nn.Module, name: str) -> str:
    """What a weight would be called on disk, if it were stored uncut."""
    owner, _, weight = name.rpartition(".")
    (renamed,) = revert_weight_conversion(model, {f"{owner}.uncut": torch.empty(0, device="meta")})
    return renamed.removesuffix("uncut") + weight


def load_by_layer(model: Any, files: Sequence[Path], device: torch.device, after_layer: Callable[[], None]) -> set[str]:
    """Read a model's weights as `from_pretrained` would, but only this rank's slice of a sharded one.

    Returns the names of the weights that the files lack.
    """
    config = LoadStateDictConfig(
        pretrained_model_name_or_path=str(files[0].parent),
        device_map={"": device},
        dtype=torch.float32,
        weight_mapping=get_model_conversion_mapping(model),
    )
    missing = set(model.state_dict())
    with ExitStack() as stack:
        layers: dict[str, dict[str, Any]] = defaultdict(dict)
        for file in (stack.enter_context(safe_open(file, "pt")) for file in files):
            for name in file.keys():  # noqa: SIM118 (not a dict)
                layers[layer_of(name)][name] = file.get_slice(name)
        for slices in layers.values():
            report, _ = convert_and_load_state_dict_in_model(model, slices, config)
            missing &= report.missing_keys
            after_layer()
    report.missing_keys = missing
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor._is_hf_initialized = name not in missing  # a move loses this mark, and the weight would be drawn anew
    _check_sliceable(model)
    return set(model._finalize_model_loading(model, config, report).missing_keys)


def layer_of(name: str) -> str:
    """A tensor's name up to its first number. Only tensors of one layer are ever fused or split on disk."""
    return re.match(r".*?\.\d+\.|", name)[0]  # type: ignore[index]


def _check_sliceable(model: Any) -> None:
    """Refuse a weight that is split on loading: 5.19 cuts a rank's rows out first, which silently scrambles it."""
    sharded = [name for name, parameter in model.named_parameters() if isinstance(parameter, DTensor)]
    for conversion in model._weight_conversions:
        operations = getattr(conversion, "operations", None)
        if operations and not isinstance(operations[0], MergeModulelist):
            affected = [name for name in sharded if any(re.search(p, name) for p in conversion.target_patterns)]
            require(
                not affected,
                f"This model stores {affected[:1]} in a form that cannot be read in slices. Use trainer.strategy ddp.",
            )


def decoder_blocks(decoder: Any) -> list[nn.Module]:
    """The language model's layers, each of which is checkpointed and sharded as a unit."""
    # Remote code names its blocks, but predates their common base class. FSDP gives each a subclass of its own.
    names = {GradientCheckpointingLayer.__name__, *(decoder._no_split_modules or ())}
    return [module for module in decoder.modules() if any(base.__name__ in names for base in type(module).__mro__)]


def conventional_routers(decoder: nn.Module) -> list[nn.Module]:
    """The routers of any MoE model. transformers gives them no base class, only names that end alike."""
    return [module for module in decoder.modules() if type(module).__name__.endswith("Router")]
