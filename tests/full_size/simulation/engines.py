"""Stand-ins for vLLM, whose own GPU code tests/gpu_paths runs. They take a refit, and answer at once."""

import torch

from omni.modules.engines import choice
from omni.modules.engines.engine import Engine
from omni.modules.engines.server import engine as server_engine
from omni.modules.engines.server.completions import completion_body
from omni.modules.types.rollouts import Rollout
from tests.full_size.simulation.device import MEMORY
from tests.full_size.simulation.tensors import Memory

REFITS = []  # how many tensors each brought


def install():
    choice.is_vllm_installed = lambda device: True
    choice.VLLMEngine = Colocated
    server_engine.Servers = Servers


class Colocated(Engine):
    """Holds its weights from a refit on, and its whole share of the GPU while it generates."""

    runs_the_policy = False

    def __init__(self, policy, settings, *_):
        self.policy = policy
        self.parallel_size = settings.tensor_parallel_size
        self.has_graphs = not settings.enforce_eager
        self.share = int(settings.gpu_memory_utilization * MEMORY)
        self.weights = 2 * sum(shape.numel() for shape in policy.engine_shapes().values()) // self.parallel_size
        self.memory = Memory("cuda", self.share)

    def refit(self):
        self.memory.resize_(max(self.memory.size(), self.weights))
        _receive(self.policy, self.policy.engine_weights())

    def generate(self, requests, temperature, seed):
        self.memory.resize_(self.share)
        return [_rollouts(self.policy, request) for request in requests]

    def can_fall_back(self):
        return self.has_graphs

    def sleep(self):
        self.memory.resize_(0)
        return True

    def close(self):
        self.sleep()


class Servers:
    """What the first rank talks to. Everything around it is the real `ServerEngine`."""

    def __init__(self, policy, settings, folder):
        self.policy = policy
        self.urls = settings.urls

    def refit(self, weights):
        _receive(self.policy, weights)

    def submit(self, request, temperature):
        assert completion_body(self.policy, request, temperature)["prompt_embeds"]
        return request

    def take(self, jobs):
        return [_rollouts(self.policy, request) for request in jobs]

    def take_idle_seconds(self):
        return 0.0

    def connect(self, gives_up):
        pass

    def close(self):
        pass


def _receive(policy, weights):
    shapes = {}
    for name, tensor in weights:
        assert tensor.is_cuda, f"{name} is not on the GPU"
        shapes[name] = tensor.shape
    assert REFITS or list(shapes.items()) == list(policy.engine_shapes().items())
    REFITS.append(len(shapes))


def _rollouts(policy, request):
    """The first fills the context. It alone ends its thinking and earns the format reward. The others are short."""
    rollouts = []
    for number in range(request.count):
        length = request.max_new_tokens // 16 if number else request.max_new_tokens
        opening = policy.family.tokenize("" if number else "</think><answer>1</answer>")
        ids = torch.tensor(opening + policy.family.tokenize("a") * (length - len(opening)))
        rollouts.append(Rollout(ids, torch.zeros(length), truncated=False))
    return rollouts
