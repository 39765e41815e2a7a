"""A model as a user handles it, apart from training: asking it, saving it, and loading it from a checkpoint."""

import logging
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule

from omni.modules.distributed.gathering import full_shape
from omni.modules.distributed.ranks import ALONE, Ranks
from omni.modules.engines.replies import ReplySettings
from omni.modules.errors import require
from omni.modules.families.family import Family
from omni.modules.families.identity import ADAPTER, BASE_MODEL, Identity, check_same_model, identify
from omni.modules.families.loading import load_family, load_model, model_folder, starting_adapter
from omni.modules.families.loading.peft_folder import lora_settings
from omni.modules.methods import generation
from omni.modules.methods.checkpoint_choice import choose_checkpoint, is_checkpoint
from omni.modules.methods.checkpoints import (
    ARGUMENTS,
    DATA_STATE,
    POLICY_PREFIX,
    as_plain,
    constructor_arguments,
    open_checkpoint,
)
from omni.modules.methods.export.in_memory import readable_weights
from omni.modules.methods.export.result import TrainingResult
from omni.modules.methods.export.target import check_target
from omni.modules.methods.export.writing import write_export
from omni.modules.methods.generation import Question
from omni.modules.methods.history import History
from omni.modules.methods.standalone import best_device
from omni.modules.policy.policy import Policy
from omni.modules.settings.lora import LoRASettings
from omni.modules.settings.policy import PolicySettings
from omni.modules.settings.rollout import RolloutSettings
from omni.modules.sharding.store import verify
from omni.modules.training.startup.paths import check_against_own_forward

log = logging.getLogger(__name__)

_HELD_OUT = ("held_out", "fingerprints")  # of the data module's state: what `omni eval` needs, without any path


class PolicyHolder(LightningModule):
    """Holds the policy, and knows where its weights come from. `PolicyModule` adds the training.

    Args:
        name_or_path: The model to begin from.
        policy: How it is loaded and run.
        lora: The adapters that the user has asked for.
        arguments: Those of the constructor that the user has called, for checkpoints and model cards.
    """

    def __init__(
        self, name_or_path: str, policy: PolicySettings, lora: LoRASettings, arguments: dict[str, Any]
    ) -> None:
        super().__init__()
        require(
            isinstance(name_or_path, str | os.PathLike),
            f"`name_or_path` is a {type(name_or_path).__name__}. Give a model's name or folder, since Omni loads it.",
        )
        self.name_or_path = str(name_or_path)
        self.policy_settings = policy
        self._given_lora = lora
        self._arguments = arguments
        self._history = History()
        self._data_state: dict[str, Any] = {}  # of the data module that it was last trained with
        self.register_load_state_dict_pre_hook(generation.note_weights)

    @cached_property
    def family(self) -> Family:
        """The model's config and tokenizer, read on first use."""
        return load_family(self.name_or_path, self.policy_settings)

    @cached_property
    def lora_settings(self) -> LoRASettings:
        """The adapters that it trains. If `name_or_path` is a peft folder, they have that one's rank and layers."""
        return lora_settings(starting_adapter(self.family), self._given_lora)

    @cached_property
    def base_model(self) -> Identity:
        """What checkpoints note of the model that they build on. All ranks must ask, once it is loaded."""
        return identify(self.name_or_path, self.family.path, self.ranks if self._trainer else ALONE)

    @property
    def policy(self) -> Policy:
        """The model being trained. It is loaded by `configure_model`, once Lightning has started the ranks."""
        policy = self._modules.get("policy")
        if not isinstance(policy, Policy):
            raise AttributeError("policy")
        return policy

    @property
    def policies(self) -> list[Policy]:
        """The policy, then any frozen copies of it."""
        return [child for child in self.children() if isinstance(child, Policy)]

    @property
    def ranks(self) -> Ranks:
        return Ranks(self.trainer.global_rank, self.trainer.world_size, self.trainer.num_nodes)

    def generate(
        self,
        prompt: Question | Sequence[Question],
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
        max_turns: int | None = None,
        tools: bool = True,
    ) -> str | list[str]:
        """The model's reply to a text or a conversation, or a list of replies to a list of them.

        It leaves training and its random numbers as they were. Before any fit, the model is loaded for this. With
        sharded weights, all ranks must call it.

        Args:
            prompt: A text is asked as a row's question is: with the system prompt and the prompt template of the
                data that the module was fitted with. A conversation, in the form of transformers' chat templates, and
                a `Prompt` of `data.prompts()` are asked as they are.
            max_new_tokens: Limit on a reply. Unset, this and the next five are those of the module's validation.
            temperature: 0 takes the likeliest tokens.
            top_p: Sample from the fewest likeliest tokens whose probabilities add up to this.
            top_k: Sample from this many of the likeliest tokens.
            min_p: Sample from the tokens that are at least this share as likely as the likeliest.
            stop: Texts that end a reply. They stay part of it.
            seed: Makes the replies repeatable. Without one, each call samples anew.
            max_turns: With tools, how often the model may write. Unset, as in the module's validation.
            tools: Let the model call tools, and return its last turn. A `Prompt` brings its own, with its environment.
                A text or a conversation gets the tools of the Trainer's data module.
        """
        settings = ReplySettings.choose(
            getattr(self, "rollout_settings", RolloutSettings()),
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            min_p=min_p,
            stop=stop,
            seed=seed,
            max_turns=max_turns,
        )
        require(
            isinstance(tools, bool), f"tools is {tools!r:.80}. Give True or False; the data module names the tools."
        )
        return generation.generate(self, prompt, settings, seeded=seed is not None, uses_tools=tools)

    @torch.inference_mode(False)  # a callback may save during a validation
    def save_pretrained(
        self, folder: str | Path, adapter: bool = False, *, float32: bool | None = None, overwrite: bool = False
    ) -> None:
        """Write the model as a Hugging Face folder, as `omni export` does. All ranks must call this.

        Args:
            folder: A new or empty folder, or an earlier export of the same kind and base model, which is replaced.
            adapter: Write only the LoRA adapter, as a peft folder.
            float32: Write float32, and not the base model's dtypes. Unset, it does so unless the run computed in bf16.
            overwrite: Also replace an export of the other kind, or of another base model.
        """
        require(
            self.policies,
            "This module has no trained model to save. Call `trainer.fit` first. If that ran in other processes, as "
            "ddp_spawn and ddp_notebook start them, save in a callback, or `omni export` its checkpoint.",
        )
        out = Path(folder).expanduser()
        ranks = self.ranks if self._trainer and torch.distributed.is_initialized() else ALONE
        ranks.from_first(lambda: check_target(out, overwrite=True))
        if not adapter:
            ranks.from_first(self._check_base_is_unchanged)
        trained = {name.removeprefix(POLICY_PREFIX): weight for name, weight in self._trained().items()}
        with readable_weights(trained, self._history.steps, out, ranks) as weights:
            result = TrainingResult(
                family=self.family,
                source=self.name_or_path,
                protected=[],
                weights=[weights],
                lora=self.lora_settings,
                fingerprint=vars(self).get("base_model", {}).get("fingerprint"),
                history=self._history,
                held_out={key: self._data_state[key] for key in _HELD_OUT if key in self._data_state},
            )
            in_float32 = self._history.precision != "bf16-mixed" if float32 is None else float32
            ranks.from_first(lambda: write_export(result, out, adapter, in_float32, only_over_its_like=not overwrite))

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: str | torch.device | None = None,
        *,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **arguments: Any,
    ) -> Self:
        """The module of a checkpoint, with its trained weights, on one device. It can generate, save and train on.

        Args:
            checkpoint_path: A `.ckpt` file or folder of any strategy. Of a run's folder or a Trainer's, the latest.
            map_location: The device. Unset, a GPU if there is one.
            strict: Lightning's argument. A checkpoint of another model is refused, whatever it says.
            weights_only: Lightning's argument. Pickled code never runs, whatever it says.
            arguments: Those of the constructor that are to differ from the stored ones, such as a `name_or_path` that
                has moved. A dict, as in `rollout={"group_size": 2}`, changes only those settings of its group.
        """
        path = Path(checkpoint_path).expanduser()
        require(path.exists(), f"{path} does not exist. Give a .ckpt file or folder.")
        if not is_checkpoint(path):
            path = choose_checkpoint(path)
            log.info("Loading %s", path)
        verify(path, weights_only=True)
        checkpoint = open_checkpoint(path)
        arguments = constructor_arguments(cls, checkpoint.outline, path, arguments)
        require(
            ARGUMENTS in checkpoint.outline or "name_or_path" in arguments,
            f"{path} is of the first release, which did not store the model's settings. Give them, as in "
            "load_from_checkpoint(path, name_or_path=...).",
        )
        module = cls(**arguments)
        module._modules["policy"] = Policy(module.family, load_model(module.family))
        if module.lora_settings.rank:
            module.policy.freeze(torch.float32)
            module.policy.add_adapters(module.lora_settings)
        module._take_over(checkpoint.outline)
        with torch.no_grad():
            for name, weight in module._trained().items():
                weight.copy_(checkpoint.weight(name))
        module.policy.is_restored = True
        module.to(map_location or best_device())
        check_against_own_forward(module.policy)
        return module

    def warn(self, message: str) -> None:
        """Log a warning once, although every rank calls this."""
        if self._trainer is None or self.trainer.is_global_zero:
            log.warning(message)

    def _take_over(self, checkpoint: dict[str, Any]) -> None:
        """Refuse a checkpoint of another model, and go on with the history of its weights."""
        check_same_model(checkpoint.get(BASE_MODEL), self.base_model, self.warn)
        stored = {name: tensor.shape for name, tensor in checkpoint["state_dict"].items()}
        trained = {name: full_shape(tensor) for name, tensor in self._trained().items()}
        differing = sorted(name for name in stored | trained if stored.get(name) != trained.get(name))
        require(
            not differing,
            f"The checkpoint and this run differ in {len(differing)} trained weights, such as {differing[:2]}. "
            "Use the model.name_or_path, lora, train_vision, train_audio and freeze_router of the run that wrote it.",
        )
        require(
            checkpoint.get("lora_alpha", self.lora_settings.alpha) == self.lora_settings.alpha,
            f"The checkpoint's adapters were trained with model.lora.alpha {checkpoint.get('lora_alpha')}. Set that.",
        )
        self._history = History.of_checkpoint(checkpoint)
        self._data_state = checkpoint.get(DATA_STATE, {})

    def _check_base_is_unchanged(self) -> None:
        """A whole export reads the frozen weights from the base model's files."""
        if stored := vars(self).get("base_model"):
            found = identify(self.family.path, str(model_folder(self.family.path)))
            check_same_model({**stored, ADAPTER: None}, found)

    def _plain_arguments(self) -> dict[str, Any]:
        """Those of the constructor, with what it has taken from the adapter that it began from."""
        used = {"name_or_path": self.name_or_path, "policy": self.family.settings, "lora": self.lora_settings}
        return as_plain(self._arguments | used)

    def _trained(self) -> dict[str, torch.nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}
