"""Makes a `Router` of a router of transformers that no family has replaced.

Those routers share no base class. They differ in what they return, and in how they turn logits into weights. So each
is run once on random numbers, and gets the formula that gives its own weights. One that fits no formula is left alone.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from omni.modules.families.layers.moe import Router

_TOKENS = 37  # of the trial; a number that no other axis is likely to have
_TOLERANCE = 1e-5  # relative
_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": lambda logits: logits.sigmoid(),
    "as returned": lambda logits: logits,  # Gemma 4 returns probabilities in their place
}


@dataclass(frozen=True)
class Weighting:
    """A formula for the weights of the chosen experts. Biases and groups only affect the choice, and are not in it."""

    score: str  # one of `_SCORES`
    epsilon: float | None  # added to the sum by which the chosen scores are divided; None: they are not divided
    scale: float
    expert_scale: str | None  # the name of the router's weight that holds a factor for each expert

    def __call__(self, router: nn.Module, logits: Tensor, chosen: Tensor) -> Tensor:
        if self.score == "softmax" and self.epsilon is not None:  # the same, but the sum cannot vanish
            weights = logits.gather(1, chosen).softmax(-1)
        else:
            weights = _SCORES[self.score](logits).gather(1, chosen)
            if self.epsilon is not None:
                weights = weights / (weights.sum(-1, keepdim=True) + self.epsilon)
        if self.expert_scale is not None:
            weights = weights * getattr(router, self.expert_scale)[chosen]
        return weights * self.scale


@dataclass(frozen=True)
class Behaviour:
    """What a trial has shown of a router."""

    output_order: tuple[int, int, int]  # see `Router.output_order`
    num_experts: int
    experts_per_token: int
    weighting: Weighting


class RecognisedRouter(Router):
    """A router of transformers whose formula a trial has found."""

    behaviour: Behaviour

    def adopt(self, behaviour: Behaviour) -> None:
        self.behaviour = behaviour
        self.output_order = behaviour.output_order
        self.num_experts = behaviour.num_experts

    def weights_of(self, logits: Tensor, chosen: Tensor) -> Tensor:
        return self.behaviour.weighting(self, logits, chosen)


@torch.no_grad()
def recognise(router: nn.Module, block: nn.Module, width: int) -> Behaviour | None:
    """How `router`, a child of `block`, treats tokens of that `width`, if a formula fits. Its weights are not read."""
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        trial = _random_copy(router)
        outputs = _run(trial, block, width)
    order = _output_order(outputs)
    if order is None:
        return None
    logits, weights, chosen = (outputs[place] for place in order)

    def error(weighting: Weighting) -> float:
        return float((weighting(trial, logits, chosen) / weights - 1).abs().nan_to_num(torch.inf).max())

    best = min(_weightings(trial, logits.shape[1]), key=error)
    return Behaviour(order, logits.shape[1], chosen.shape[1], best) if error(best) < _TOLERANCE else None


def _random_copy(router: nn.Module) -> nn.Module:
    trial = copy.deepcopy(router).to_empty(device="cpu").float().eval()
    for tensor in (*trial.parameters(), *trial.buffers()):
        _fill(tensor)
    return trial


def _fill(tensor: Tensor) -> Tensor:
    """Matrices give logits of about 1. No bias is 0 and no scale is 1, so that each shows if it enters the weights."""
    if not tensor.is_floating_point():
        return tensor.zero_()
    if tensor.ndim == 2 and len(tensor) > 1:
        return tensor.normal_(std=tensor.shape[1] ** -0.5)
    return tensor.uniform_(0.6, 0.9)


def _run(trial: nn.Module, block: nn.Module, width: int) -> Any:
    """The outputs for random tokens, or None. A further argument is the tensor of that name which the block holds."""
    names = list(inspect.signature(trial.forward).parameters)[1:]
    held = {name: getattr(block, name, None) for name in names}
    further = {name: None if tensor is None else _fill(torch.empty(tensor.shape)) for name, tensor in held.items()}
    for shape in ((_TOKENS, width), (1, _TOKENS, width)):
        try:
            return trial(torch.randn(shape), **further)
        except Exception:  # it takes the other shape, or something else altogether
            continue
    return None


def _output_order(outputs: Any) -> tuple[int, int, int] | None:
    """Where among `outputs` the logits, the weights and the chosen experts stand, if they are these three."""
    if not isinstance(outputs, tuple) or len(outputs) != 3:
        return None
    if not all(isinstance(output, Tensor) and output.ndim == 2 and len(output) == _TOKENS for output in outputs):
        return None
    for logits, weights, chosen in ((0, 1, 2), (2, 1, 0)):
        kinds = [outputs[place].is_floating_point() for place in (logits, weights, chosen)]
        if kinds == [True, True, False] and outputs[weights].shape == outputs[chosen].shape:
            return logits, weights, chosen
    return None


def _weightings(router: nn.Module, experts: int) -> Iterator[Weighting]:
    """Every formula that the router's own numbers allow, the simplest first."""
    scales = [value for name, value in vars(router).items() if "scal" in name and isinstance(value, int | float)]
    vectors = [name for name, weight in router.named_parameters(recurse=False) if weight.shape == (experts,)]
    for expert_scale, scale, score, epsilon in product([None, *vectors], [1.0, *scales], _SCORES, [None, 1e-20, 1e-6]):
        yield Weighting(score, epsilon, scale, expert_scale)
