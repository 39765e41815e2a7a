"""Stand-ins for vLLM, whose own GPU code tests/gpu_paths runs. They take a refit, and answer at once."""

import torch

from omni.modules.encoding.tools.dialect import Dialect
from omni.modules.engines import choice
from omni.modules.engines.engine import Engine
from omni.modules.engines.server import engine as server_engine
from omni.modules.engines.server.completions import completion_body
from omni.modules.types.prompts import ToolCall
from omni.modules.types.rollouts import Rollout
from tests.full_size.simulation.device import MEMORY
from tests.full_size.simulation.tensors import Memory

REFITS = []  # how many tensors each brought
WAVES = []  # for each call of `generate`, how many bytes of embeddings it held
_SMALLEST_IMAGE = 256  # tokens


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
        WAVES.append(sum(request.count * self._embedding_bytes(request.prompt) for request in requests))
        self.memory.resize_(self.share + WAVES[-1])
        self.memory.resize_(self.share)
        return [_rollouts(self.policy, request) for request in requests]

    def _embedding_bytes(self, prompt):
        """vLLM keeps a copy on the GPU for each running rollout, beside its share."""
        family = self.policy.family
        is_embedded = prompt.media and family.engine_takes_features and not family.engine_takes_positions
        return family.engine_input(prompt)["prompt_embeds"].nbytes if is_embedded else 0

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
    if "zoom" in request.prompt.text:
        return [_turn(policy.family, request, number) for number in range(request.count)]
    rollouts = []
    for number in range(request.count):
        length = request.max_new_tokens // 16 if number else request.max_new_tokens
        opening = policy.family.tokenize("" if number else "</think><answer>1</answer>")
        ids = torch.tensor(opening + policy.family.tokenize("a") * (length - len(opening)))
        rollouts.append(Rollout(ids, torch.zeros(length), truncated=False))
    return rollouts


def _turn(family, request, number):
    """The first episode zooms thrice, and its answer fills the context. The others zoom once, on a small region.

    Its last region is too large for the context, so that crop must shrink. No region comes again in a later step.
    """
    _, *crops = request.prompt.media
    is_first = len(crops[0].features) > _SMALLEST_IMAGE if crops else number == 0
    sides = [400, 350, 900] if is_first else [100]
    if len(crops) < len(sides):
        corner = 10 * len(REFITS)
        call = ToolCall("zoom", {"bbox_2d": [corner, corner, *[corner + sides[len(crops)]] * 2]})
        ids = family.tokenize("</think>" + Dialect(family).format.write(call, {}))
    else:
        ids = family.tokenize("</think><answer>1</answer>" if is_first else "a")
        ids += family.tokenize("a") * (request.max_new_tokens - len(ids) - 1) * is_first
    ids.append(family.turn_end_id)
    return Rollout(torch.tensor(ids), torch.zeros(len(ids)), truncated=False)
