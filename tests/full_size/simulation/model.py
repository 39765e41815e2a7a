"""Stand-ins for what a model has only with real weights: the reading of its files, and its choice of experts."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers.conversion_mapping import get_model_conversion_mapping

from omni.modules.families import loading
from omni.modules.sharding import parallel
from tests.full_size.simulation.operators import CPU
from tests.full_size.simulation.tensors import allocate_weight

STARVED_RANK = 1


def install(operators, expert_parallel_size, starves_a_rank):
    loading.model_folder = lambda path: path
    loading.weight_files = lambda folder: []
    loading.load_by_layer = _load_by_layer
    parallel.load_model = _load_model

    def choose(scores, count, *args):
        """Experts take turns, but for those of one rank. The router's other calls take one or two of a kind."""
        weights, chosen = operators.simulate(torch.ops.aten.topk.default, (scores, count, *args), {})
        if count > 2:
            experts = torch.arange(scores.shape[-1])
            if starves_a_rank:
                experts = experts[experts * expert_parallel_size // len(experts) != STARVED_RANK]
            chosen.known = experts[torch.arange(chosen.numel()) % len(experts)].view(chosen.shape)
        return weights, chosen

    operators.overrides[torch.ops.aten.topk.default] = choose


def _load_model(family):
    model = loading.empty_model(family)
    loading.fill_model(model, family, CPU, lambda: None)
    return model


def _load_by_layer(model, files, device, after_layer):
    """As in transformers, a slice lands on its mesh's device and everything else on `device`. Nothing is missing."""
    model._weight_conversions = get_model_conversion_mapping(model)
    loaded = {}  # tied weights stay one
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros(buffer.shape, dtype=buffer.dtype, device=device))
        for name, weight in module.named_parameters(recurse=False):
            if weight not in loaded:
                loaded[weight] = nn.Parameter(_filled(weight, device))
            setattr(module, name, loaded[weight])
        if type(module).__name__.startswith("FSDP"):
            after_layer()
    after_layer()
    return set()


def _filled(weight, device):
    if not isinstance(weight, DTensor):
        return allocate_weight(weight, device)
    own = allocate_weight(weight.to_local(), torch.device("cuda", torch.cuda.current_device()))
    return DTensor.from_local(own, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())
