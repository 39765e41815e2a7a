import io
import json
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy
import PIL.Image
import psutil
import torch
from lightning.pytorch import Callback, Trainer

from omni.datamodules import RewardSettings
from omni.datamodules.datamodule import Steps
from omni.datamodules.grading.environment import WeightedRewards
from omni.datamodules.media.images import ImageFile
from omni.modules import GRPO, OptimizerSettings, PolicySettings, Score
from omni.modules.distributed.gathering import outer_weights_gathered, partitions_gathered
from omni.modules.encoding.encoder import Encoder
from omni.modules.engines.engine import Request
from omni.modules.families.loading import load_family, load_model
from omni.modules.policy.batching import plain_batch
from omni.modules.policy.policy import Policy
from omni.modules.sharding import deepspeed_compat
from omni.modules.sharding.zero import ZeROStrategy
from omni.modules.types.prompts import Message, Prompt
from omni.modules.types.rollouts import Group, Rollout, Step
from omni.modules.types.samples import Sample

OMNI = str(Path(sys.executable).with_name("omni"))
ROOT = Path(__file__).parents[1]


def encoded_image(image, kind="PNG", **options):
    data = io.BytesIO()
    image.save(data, kind, **options)
    return data.getvalue()


def picture(seed=0, size=(96, 64)):
    noise = numpy.random.default_rng(seed).integers(0, 256, (5, 5, 3), dtype=numpy.uint8)
    data = encoded_image(PIL.Image.fromarray(noise).resize(size, PIL.Image.BICUBIC), "BMP")
    return ImageFile(f"picture {seed}", lambda: data)


def question(images=0, seed=0, text="What is shown?"):
    """A user turn in which pictures of different sizes stand between texts."""
    parts = []
    for index in range(images):
        parts += [f"Picture {index}:", picture(10 * seed + index, (96 + 32 * index, 64))]
    return (Message("user", (*parts, text)),)


def prompt(messages, name="row", answer="1"):
    return Prompt(name, "test", messages, answer, WeightedRewards([RewardSettings("first_match")]))


def load_policy(path, dtype=torch.float32, **settings):
    family = load_family(path, PolicySettings(**settings))
    return Policy(family, load_model(family), dtype)


def encode(policy, messages, context=2048, new_tokens=16):
    return Encoder(policy, context, new_tokens).encode(messages)


def random_ids(length, seed=0):
    return torch.randint(256, (length,), generator=torch.Generator().manual_seed(1000 * seed + length))


def sample(encoded, length, seed=0):
    return Sample.of_response(encoded, random_ids(length, seed))


def blank_sample(length, **fields):
    """For the objective and the guards, which read no tokens."""
    return replace(Sample.of_response(None, torch.zeros(length)), **fields)


@torch.no_grad()
def perturb(module, scale=0.3):
    generator = torch.Generator().manual_seed(1)
    for parameter in module.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter += scale * parameter.square().mean().sqrt() * noise


@torch.no_grad()
def disagreement(policy, engine, encoded, temperature=1.0, count=4, tokens=12):
    """|engine - trainer| for each log-prob of freshly sampled rollouts."""
    (rollouts,) = engine.generate([Request(encoded, count, tokens)], temperature, seed=0)
    scored = policy(plain_batch([Sample.of_rollout(encoded, r) for r in rollouts]), temperature)
    return (scored.cpu() - torch.cat([rollout.logprobs for rollout in rollouts])).abs()


def cut_as_on_disk(weights):
    """A refit's tensors, with each stack of experts taken apart."""
    cut = {}
    for name, tensor in weights:
        layer, found, projection = name.rpartition(".experts.")
        is_stack = found and tensor.ndim == 3
        cut |= (
            {f"{layer}.experts.{i}.{projection}.weight": one for i, one in enumerate(tensor)}
            if is_stack
            else {name: tensor}
        )
    return cut


def whole(tensor):
    with partitions_gathered([tensor]):
        return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def gradients_of(module):
    return {name: whole(p.grad) for name, p in module.named_parameters() if p.grad is not None}


def assert_same_gradients(actual, expected, tolerance=1e-5):
    """Relative to the norm of each tensor, where that is more than rounding noise of the whole gradient."""
    assert actual.keys() == expected.keys()
    total = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    assert total > 0
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() <= tolerance * max(gradient.norm(), 1e-2 * total), name


def quiet_trainer(**options):
    defaults = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    return Trainer(**defaults | {"enable_model_summary": False, "num_sanity_val_steps": 0} | options)


def fit_given_rollouts(path, specs, trainer=None, steps=1, **settings):
    """Train on fixed rollouts. Each spec is (messages, [(length, reward[, truncated]), ...]). Returns the module."""
    settings.setdefault("optimizer", OptimizerSettings(max_grad_norm=None, learning_rate=1e-3))
    module = GivenRollouts(path, **settings)
    module.specs, module.gradients, module.passes = specs, [], []
    quiet_trainer(max_steps=steps, **trainer or {}).fit(module, Steps(steps, lambda _: Step(None, len(specs))))
    return module


class GivenRollouts(GRPO):
    """GRPO with no engine. It records the gradient of every update and every forward pass."""

    def configure_callbacks(self):
        return []

    def on_train_batch_start(self, batch, batch_idx):
        self.groups = batch.groups = [self._group(index, *spec) for index, spec in enumerate(self.specs)]
        if batch_idx == 0:
            for policy in self.policies:
                policy.register_forward_pre_hook(self._record_pass)

    def _record_pass(self, policy, arguments):
        self.passes.append(("policy" if policy is self.policy else "reference", torch.is_grad_enabled(), arguments[0]))

    def on_before_optimizer_step(self, optimizer):
        if not isinstance(self.trainer.strategy, ZeROStrategy):
            self.gradients.append(gradients_of(self))

    def update(self, *args, **kwargs):
        metrics = super().update(*args, **kwargs)
        if isinstance(self.trainer.strategy, ZeROStrategy):  # it reduces within its step, so ask Adam what it got
            beta, before = self.optimizer_settings.betas[0], getattr(self, "means", {})
            self.means = {name: deepspeed_compat.moment(p, "exp_avg").clone() for name, p in self._trained().items()}
            self.gradients.append(
                {name: (m - beta * before.get(name, 0)) / (1 - beta) for name, m in self.means.items()}
            )
        return metrics

    def rollouts_seen(self, name, with_gradient):
        """Without those that only keep step with other ranks."""
        batches = [batch for *kind, batch in self.passes if kind == [name, with_gradient]]
        return sum(not item.masked for batch in batches for item in batch.samples)

    @torch.no_grad()
    def _group(self, index, messages, rollouts):
        with outer_weights_gathered(self.policy):
            encoded = encode(self.policy, messages)
        made = []
        for number, (length, reward, *truncated) in enumerate(rollouts):
            item = sample(encoded, length, seed=100 * index + number)
            logprobs = self.policy(plain_batch([item]), self.rollout_settings.temperature)
            made.append(Rollout(item.targets, logprobs, any(truncated), score=Score(reward, reward >= 1)))
        return Group(prompt(messages, f"row {index}"), encoded, tuple(made))


class Recorder(Callback):
    """Keeps each training step and what it reported."""

    def __init__(self):
        self.steps, self.metrics = [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.steps.append(batch)
        self.metrics.append(module.latest_metrics)


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def have_ended(ids):
    for number in ids:
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(int(number)).status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
