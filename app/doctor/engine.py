"""Checks that vLLM does all that a run asks of it, on the tiny model."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import torch

from omni.app.doctor.checks import Status, Verdict
from omni.app.doctor.kernels import tiny_policy
from omni.app.doctor.resources import read_options
from omni.modules.distributed.ranks import Ranks
from omni.modules.encoding.encoder import Encoder
from omni.modules.engines.choice import is_vllm_installed
from omni.modules.engines.engine import Request
from omni.modules.engines.vllm_engine import VLLMEngine
from omni.modules.errors import require
from omni.modules.policy.batching import plain_batch
from omni.modules.policy.policy import Policy
from omni.modules.settings.rollout import VLLMSettings
from omni.modules.training.startup.paths import MEDIAN_BOUND, Gradient
from omni.modules.types.prompts import Message
from omni.modules.types.samples import Sample

_CONTEXT_LENGTH = 512
_NEW_TOKENS = 16
_GPU_SHARE = 0.2


@torch.no_grad()
def vllm(fit_options: Sequence[str]) -> Verdict:
    policy = tiny_policy()
    if not is_vllm_installed(policy.device):
        return _without_vllm(policy.device, fit_options)
    with _stage("at the start"):
        settings = VLLMSettings(gpu_memory_utilization=_GPU_SHARE, prefix_caching=False)  # as in the Omni recipes
        engine = VLLMEngine(policy, settings, _CONTEXT_LENGTH, Ranks())
    with closing(engine):
        with _stage("in the first refit"):
            _refit_and_compare(engine, policy)
        with _stage("in going to sleep"):
            freed = _sleep(engine, policy.device)
        for weight in policy.decoder.parameters():  # as an update would, so that stale weights show
            weight += 0.3 * weight.square().mean().sqrt() * torch.randn_like(weight)
        with _stage("in a refit after an update" if freed is None else "in waking up"):
            _refit_and_compare(engine, policy)
    works = "It starts, takes new weights, and agrees with the trainer"
    if freed is None:
        return Verdict(Status.OK, f"{works}. Sleep and wake were not checked, as it sleeps only on a GPU.")
    return Verdict(Status.OK, f"{works}. It frees {freed / 1e9:.1f} GB as it sleeps, and wakes again.")


def _without_vllm(device: torch.device, fit_options: Sequence[str]) -> Verdict:
    options = read_options(fit_options)
    remedy = "Install omni-grpo[vllm]" if device.type == "cuda" else "The official build needs a GPU. Use one"
    if options and options.generates and options.model.engine == "vllm":
        return Verdict(
            Status.FAILED, f"The recipe needs it, and it is not installed. {remedy}, or --model.engine torch."
        )
    if device.type == "cuda":
        return Verdict(Status.WARNING, f"It is not installed, so the slower torch engine generates. {remedy}.")
    return Verdict(Status.NOT_CHECKED, "No build for CPUs is installed. The torch engine generates instead.")


def _refit_and_compare(engine: VLLMEngine, policy: Policy) -> None:
    engine.refit()
    messages = (Message("user", (Gradient(), "What is shown?")),)
    prompt = Encoder(policy, _CONTEXT_LENGTH, _NEW_TOKENS).encode(messages)
    assert prompt is not None
    (rollouts,) = engine.generate([Request(prompt, 8, _NEW_TOKENS)], temperature=1.0, seed=0)
    scored = policy(plain_batch([Sample.of_rollout(prompt, rollout) for rollout in rollouts]))
    difference = float((scored.cpu() - torch.cat([rollout.logprobs for rollout in rollouts])).abs().median())
    bound = MEDIAN_BOUND[policy.compute_dtype]
    require(
        difference <= bound,
        f"its log-probs differ from the trainer's by a median of {difference:.2g} (bound {bound:g})",
    )


def _sleep(engine: VLLMEngine, device: torch.device) -> int | None:
    """Puts the engine to sleep. Returns the bytes that the GPU gets back, or None on a CPU, where it stays awake."""
    if device.type != "cuda":
        return None
    free_before, total = torch.cuda.mem_get_info(device)
    engine.sleep()
    freed = torch.cuda.mem_get_info(device)[0] - free_before
    share = _GPU_SHARE * total
    require(freed >= share / 4, f"it freed only {freed / 1e9:.1f} GB of its {share / 1e9:.1f} GB")
    return freed


@contextmanager
def _stage(when: str) -> Iterator[None]:
    """Notes on an exception when it was raised, which the verdict then quotes."""
    try:
        yield
    except Exception as error:
        error.add_note(when)
        raise
