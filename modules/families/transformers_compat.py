"""Everything that works around transformers 5.19 or leans on its internals."""

import copy
import importlib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    PrefixChange,
    Transpose,
    convert_and_load_state_dict_in_model,
    revert_weight_conversion,
)
from transformers.integrations.moe import _grouped_linear
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import LoadStateDictConfig

from omni.modules.errors import require

# Attributes that hold a rate of noise, which the module applies itself. Routers call theirs jitter.
_NOISE_RATE = re.compile(r"(\w+_)?(dropout|pdrop|layerdrop|jitter_noise|jitter_eps)")


def match_engine_numerics(model: nn.Module) -> None:
    """Remove the differences between a training forward pass and the one that sampled."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        rates = [name for name, value in vars(module).items() if type(value) is float and _NOISE_RATE.fullmatch(name)]
        for name in rates:
            if name == "router_jitter_noise" and isinstance(module, nn.Linear):
                # Phi-MoE uses this one as a threshold too, and in training mode it draws its experts at random.
                module.register_forward_pre_hook(_leave_training_mode)
            else:
                setattr(module, name, 0.0)
        if type(module) is nn.BatchNorm1d and module.track_running_stats:
            module.__class__ = Float32BatchNorm


def _leave_training_mode(module: nn.Module, inputs: Any) -> None:
    module.eval()


class Float32BatchNorm(nn.BatchNorm1d):
    """Lets an audio tower train under FSDP, whose bf16 weights torch refuses beside float32 statistics."""

    def forward(self, input: Tensor) -> Tensor:
        weight = None if self.weight is None else self.weight.float()
        bias = None if self.bias is None else self.bias.float()
        return nn.functional.batch_norm(input, self.running_mean, self.running_var, weight, bias, eps=self.eps)


def has_experts_interface(module: nn.Module) -> bool:
    """Whether `run_experts` can run it: `use_experts_implementation` describes it, and it has no other weights."""
    if not all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "_apply_gate")):
        return False
    stacks = {"gate_up_proj" if module.has_gate else "up_proj", "down_proj"}
    biases = {f"{name}_bias" for name in stacks if module.has_bias}
    return set(dict(module.named_parameters())) == stacks | biases


def run_experts(experts: Any, stacks: Mapping[str, Tensor], rows: Tensor, counts: Tensor) -> Tensor:
    """What a layer of transformers' `experts` answers if its weights are `stacks`. Each takes its count of `rows`."""
    product = grouped_linear if experts.config._experts_implementation == "grouped_mm" else _linear_for_each
    is_transposed = experts.is_transposed or getattr(experts, "has_inputs_first", False)

    def project(name: str, inputs: Tensor) -> Tensor:
        outputs = product(inputs, stacks[name].mT if is_transposed else stacks[name], counts)
        if not experts.has_bias:
            return outputs
        # As a product, whose gradient is summed in float32. That of a lookup would add up rounded rows, one by one.
        owners = torch.eye(len(counts), dtype=rows.dtype, device=rows.device)
        return outputs.addmm(owners.repeat_interleave(counts, dim=0, output_size=len(rows)), stacks[f"{name}_bias"])

    if experts.has_gate:
        return project("down_proj", experts._apply_gate(project("gate_up_proj", rows)))
    return project("down_proj", experts.act_fn(project("up_proj", rows)))


def grouped_linear(tokens: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """The product that `grouped_experts` uses: each of `weights` [experts, out, in] takes its count of `tokens`."""
    return _grouped_linear(tokens, weights, counts.cumsum(0, dtype=torch.int32))


def _linear_for_each(tokens: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    return torch.cat([own @ weight.T for own, weight in zip(tokens.split(counts.tolist()), weights, strict=True)])


def checkpoint_tensors(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tensors as they are named and cut on disk: fused experts come apart again."""
    return revert_weight_conversion(model, tensors)


def stored_shapes(files: Sequence[Path]) -> dict[str, torch.Size]:
    """The shape of every tensor in those safetensors files."""
    shapes: dict[str, torch.Size] = {}
    for file in files:
        with safe_open(file, "pt") as tensors:
            names = tensors.keys()
            shapes |= {name: torch.Size(tensors.get_slice(name).get_shape()) for name in names}
    return shapes


def recall_stored_prefixes(model: Any, names: Collection[str]) -> None:
    """Have `checkpoint_tensors` put back a prefix that loading strips from these `names`. An empty model forgets it."""
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    prefixes = [change for change in conversions if isinstance(change, PrefixChange)]
    unused = [change for change in prefixes if not any(change.rename_source_key(name)[1] for name in names)]
    model._weight_conversions = [change for change in conversions if not any(change is other for other in unused)]


def tensors_as_stored(
    model: nn.Module, tensors: dict[str, Tensor], shapes: Mapping[str, torch.Size]
) -> dict[str, Tensor]:
    """`checkpoint_tensors` for files with these `shapes`, which may hold experts uncut, and then also transposed."""
    uncut = {}
    others = {}
    for name, tensor in tensors.items():
        is_stack = tensor.ndim == 3 and name.rpartition(".")[0].endswith(".experts")
        if is_stack and (stored := checkpoint_name(model, name)) in shapes:
            uncut[stored] = tensor if tensor.shape == shapes[stored] else tensor.mT
        else:
            others[name] = tensor
    return checkpoint_tensors(model, others) | uncut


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
        weight_mapping=_for_slices(get_model_conversion_mapping(model)),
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


class _TransposeExperts(Transpose):
    """Transposes a stack of experts if it is stored so. 5.19 asks by the whole shape, which a slice never has."""

    def convert(self, input_dict: Any, source_patterns: Any, target_patterns: Any, **kwargs: Any) -> dict[str, Tensor]:
        wanted = kwargs["model"].get_parameter(kwargs["full_layer_name"])
        ((stored,),) = input_dict.values()
        stack = stored if stored.shape[1:] == wanted.shape[1:] else stored.mT.contiguous()
        return {self.get_target_pattern(input_dict, source_patterns, target_patterns): stack}


def _for_slices(conversions: list[Any]) -> list[Any]:
    for conversion in conversions:
        for operation in getattr(conversion, "operations", None) or ():
            if type(operation) is Transpose and operation.check_dims and {operation.dim0, operation.dim1} == {1, 2}:
                operation.__class__ = _TransposeExperts
    return conversions


def layer_of(name: str) -> str:
    """A tensor's name up to its first number. Only tensors of one layer are ever fused or split on disk."""
    return re.match(r".*?\.\d+\.|", name)[0]  # type: ignore[index]


def _check_sliceable(model: Any) -> None:
    """Refuse a weight that is split on loading: 5.19 cuts a rank's rows out first, which silently scrambles it."""
    sharded = [name for name, parameter in model.named_parameters() if isinstance(parameter, DTensor)]
    for conversion in model._weight_conversions:
        operations = getattr(conversion, "operations", None)
        if operations and not isinstance(operations[0], MergeModulelist | _TransposeExperts):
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


def empty_decoder(config: Any) -> nn.Module | None:
    """The language model of that config on the meta device. None for remote code.

    The Auto classes lack the language models of some larger models, so its class is looked up beside the config's.
    """
    module = type(config).__module__
    if not module.startswith("transformers.models."):
        return None
    for name, found in vars(importlib.import_module(module.replace(".configuration_", ".modeling_"))).items():
        is_model = isinstance(found, type) and issubclass(found, PreTrainedModel) and "forward" in vars(found)
        if is_model and name.endswith("Model") and found.config_class is type(config):
            with torch.device("meta"):
                return found(copy.deepcopy(config))
    return None


def conventional_routers(decoder: nn.Module) -> list[nn.Module]:
    """The routers of any MoE model. transformers gives them no base class, only names that end alike."""
    return [module for module in decoder.modules() if type(module).__name__.endswith("Router")]
