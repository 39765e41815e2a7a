"""`module.generate`: asking the model before, during or after a fit."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch.distributed.distributed_c10d import _get_default_store

from omni.modules.distributed.gathering import outer_weights_gathered
from omni.modules.distributed.ranks import ALONE, Ranks
from omni.modules.distributed.seeds import request_seed
from omni.modules.encoding.encoder import Encoder
from omni.modules.encoding.messages import is_turn, read_messages
from omni.modules.engines.replies import ReplySettings, sample_replies
from omni.modules.errors import OmniError, require
from omni.modules.methods.playing import last_turn, prompt_with_tools
from omni.modules.methods.standalone import best_device, load_for_replies
from omni.modules.policy.policy import Policy
from omni.modules.types.prompts import Message, Prompt
from omni.modules.types.rollouts import Encoded

if TYPE_CHECKING:
    from omni.modules.methods.holder import PolicyHolder

Conversation = Sequence[Mapping[str, Any] | Message]
Question = str | Conversation | Prompt

_WAIT_FOR_RANKS = timedelta(minutes=2)
_SAVE_AND_LOAD = "`module.save_pretrained(folder)` or `omni export` the model, and ask a new module of that folder"

# What was loaded for a module that had no model yet. It is no child of the module, so a fit loads its own as ever.
_before_fit: WeakKeyDictionary[PolicyHolder, Policy] = WeakKeyDictionary()
_trained_elsewhere: WeakSet[PolicyHolder] = WeakSet()


class Framing(NamedTuple):
    """What the data puts around a row's question."""

    system_prompt: str | None = None
    prompt_template: str | None = None

    @classmethod
    def of_data(cls, data: object) -> Framing:
        """That of the training data sets if they all have the same, and else that of the data module itself."""
        found = set(cls.by_dataset(data).values())
        if len(found) == 1:
            return found.pop()
        return cls(getattr(data, "system_prompt", None), getattr(data, "prompt_template", None))

    @classmethod
    def by_dataset(cls, data: object) -> dict[str, Framing]:
        """`data` may be a user's own data module, or None."""
        sources = getattr(getattr(data, "stream", None), "sources", ())
        return {source.name: cls(source.system_prompt, source.template) for source in sources}

    def in_use(self) -> dict[str, str]:
        """The parts that add something, by name."""
        plain = {"system_prompt": "", "prompt_template": "{question}"}
        return {name: str(text) for name, text in self._asdict().items() if text and text != plain[name]}

    def opening(self) -> list[Message]:
        return [Message("system", (self.system_prompt,))] if self.system_prompt else []

    def around(self, question: str) -> str:
        return (self.prompt_template or "{question}").replace("{question}", question)


def generate(
    module: PolicyHolder,
    prompt: Question | Sequence[Question],
    settings: ReplySettings,
    seeded: bool,
    uses_tools: bool = True,
) -> str | list[str]:
    """See `PolicyHolder.generate`. Unless the user has `seeded` the call, all ranks take the first one's seed."""
    is_list = isinstance(prompt, Sequence) and not isinstance(prompt, str) and not (prompt and is_turn(prompt[0]))
    given: Any = prompt if is_list else [prompt]
    names = [f"prompt {index}" for index in range(len(given))] if is_list else ["the prompt"]
    questions = [_read(name, question, _framing(module)) for name, question in zip(names, given, strict=True)]
    toolbox = _toolbox(module) if uses_tools and not all(isinstance(each, Prompt) for each in given) else None
    questions = [_equipped(question, toolbox) if uses_tools else _without_tools(question) for question in questions]
    with isolate_rng(), torch.inference_mode(False), torch.no_grad():  # a fit may train what is loaded or moved here
        policy = _policy(module)
        ranks = _all_ranks(module) if policy.lockstep.is_sharded else ALONE
        if not seeded:
            settings = replace(settings, seed=ranks.from_first(lambda: settings.seed))
        encoder = Encoder(policy, policy.settings.context_length, settings.max_new_tokens)
        encoded: list[Encoded] = []
        with outer_weights_gathered(policy):
            ranks.gather(lambda: encoded.extend(_encode(encoder, each) for each in questions if not each.has_tools))
        texts = [reply.text for reply in sample_replies(policy, encoded, settings)]
        for index, question in enumerate(questions):
            if question.has_tools:
                own = replace(settings, seed=request_seed(settings.seed, index))
                texts.insert(index, _play(encoder, question, own, ranks))
    return texts if is_list else texts[0]


def release(module: PolicyHolder) -> None:
    """Drop the model that was loaded for a `generate` before the first fit, which needs the memory."""
    _before_fit.pop(module, None)


def note_weights(module: PolicyHolder, *_: object) -> None:
    """A hook for `load_state_dict`. After ranks that it has spawned, Lightning gives weights to an empty module."""
    if not module.policies:
        _trained_elsewhere.add(module)


class _Asked(NamedTuple):
    name: str  # in messages
    messages: Sequence[Message]
    template_kwargs: Mapping[str, Any] | None = None
    prompt: Prompt | None = None  # if it is one, or has been given tools

    @property
    def has_tools(self) -> bool:
        return self.prompt is not None and self.prompt.toolbox is not None


def _read(name: str, question: object, framing: Framing) -> _Asked:
    try:
        if isinstance(question, Prompt):
            require(question.fault is None, str(question.fault))
            return _Asked(question.id, question.messages, question.template_kwargs, question)
        if isinstance(question, str):
            return _Asked(name, [*framing.opening(), Message("user", (framing.around(question),))])
        if not isinstance(question, Sequence) or not question:
            raise OmniError(
                f"it is {reprlib.repr(question)}. Give a text, a `Prompt`, or a list of turns such as "
                '[{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": "?"}]}].'
            )
        messages = read_messages(question)
        require(messages[-1].role != "assistant", "it ends with the assistant's turn. End it with a user's.")
        return _Asked(name, messages)
    except OmniError as error:
        raise OmniError(f"Cannot ask {name}: {error}") from error


def _toolbox(module: PolicyHolder) -> Any:
    """The tools of the Trainer's data, chosen as its `Framing` is. Its environment would need a row."""
    data: Any = getattr(module._trainer, "datamodule", None)
    if not getattr(data, "has_tools", False):
        return None
    first, *others = data.datasets("train").values()
    tools = first.tools if all(other.tools == first.tools for other in others) else data.tools
    return data.toolbox(replace(first, tools=tools, environment=None))


def _equipped(question: _Asked, toolbox: Any) -> _Asked:
    """A text or a conversation gets these tools. A `Prompt` has its own, or none."""
    if question.prompt is not None or toolbox is None:
        return question
    return question._replace(prompt=prompt_with_tools(question.name, question.messages, toolbox, toolbox.schemas()))


def _without_tools(question: _Asked) -> _Asked:
    options = {key: value for key, value in (question.template_kwargs or {}).items() if key != "tools"}
    return _Asked(question.name, question.messages, options)


def _play(encoder: Encoder, question: _Asked, settings: ReplySettings, ranks: Ranks) -> str:
    assert question.prompt is not None
    try:
        return last_turn(encoder, question.prompt, settings, ranks)
    except OmniError as error:
        raise OmniError(f"Cannot ask {question.name}: {error}") from error


def _encode(encoder: Encoder, question: _Asked) -> Encoded:
    try:
        encoded = encoder.encode(question.messages, question.template_kwargs)
    except OmniError as error:
        raise OmniError(f"Cannot ask {question.name}: {error}") from error
    if encoded is None:
        raise OmniError(
            f"Cannot ask {question.name}: it fills the context of {encoder.context_length} tokens. Shorten it, or "
            "raise model.policy.context_length."
        )
    return encoded


def _framing(module: PolicyHolder) -> Framing:
    """That of the latest fit. Until a fit has begun to train, that of the Trainer's data."""
    trainer = module._trainer
    if module._history.stages and not (trainer and trainer.sanity_checking):
        return Framing(**module._history.stages[-1].framing)
    return Framing.of_data(getattr(trainer, "datamodule", None))


def _policy(module: PolicyHolder) -> Policy:
    """The module's model, on the device on which it is trained."""
    trainer = module._trainer
    if not module.policies:
        require(
            module not in _trained_elsewhere,
            "The model was trained in other processes, as ddp_spawn and ddp_notebook start them, and this one does not "
            "have it. Generate in a callback, or in the module that `load_from_checkpoint` makes of its checkpoint.",
        )
        if module not in _before_fit:
            device = best_device() if trainer is None else trainer.strategy.root_device
            _before_fit[module] = load_for_replies(module.family, module.lora_settings, device)
        return _before_fit[module]
    policy = module.policy
    device = policy.device if trainer is None else trainer.strategy.root_device
    if policy.device.type == "cpu" and device.type != "cpu":  # Lightning has moved it there, at the end of the fit
        require(not policy.lockstep.is_sharded, f"After a fit, sharded weights have left the GPUs. {_SAVE_AND_LOAD}.")
        policy.to(device)
    return policy


def _all_ranks(module: PolicyHolder) -> Ranks:
    """The run's ranks, once all have come here. A collective would wait for a missing one until the job ends."""
    ranks = module.ranks
    require(torch.distributed.is_initialized(), f"The ranks that held the model's shards are gone. {_SAVE_AND_LOAD}.")
    store = _get_default_store()
    own = f"omni/generate/{ranks.index}"
    call = store.add(own, 1)
    store.set(f"{own}/{call}", "")
    try:
        store.wait([f"omni/generate/{rank}/{call}" for rank in range(ranks.count)], _WAIT_FOR_RANKS)
    except torch.distributed.DistStoreError as error:
        store.add(own, -1)
        store.delete_key(f"{own}/{call}")
        raise OmniError(
            "The weights are sharded, so every rank must call `generate`, and not all have. Call it outside "
            "`if trainer.is_global_zero`, and print on one rank alone."
        ) from error
    return ranks
