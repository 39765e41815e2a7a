"""Writes a LoRA as a peft folder, which peft, transformers and vLLM put on the base model."""

from pathlib import Path
from typing import Any

import torch

from omni.modules.common.tensor_files import write_safetensors
from omni.modules.errors import require
from omni.modules.families.identity import hub_origin
from omni.modules.families.loading import empty_model, model_folder
from omni.modules.families.loading.peft_folder import CONFIG, PREFIX, WEIGHTS
from omni.modules.methods.export.result import TrainingResult
from omni.modules.methods.export.side_files import WEIGHTS_INDEX, undeclared_stop_ids, write_json
from omni.modules.methods.export.trained_weights import check_finite, check_same_adapters
from omni.modules.policy.policy import Policy

_VLLM_DEFAULT_RANK = 16
_VLLM_RANKS = (32, 64, 128, 256, 320, 512)  # the larger values of its `--max-lora-rank`


class AdapterOnly:
    """The weights of an export that holds only the adapters, in float32."""

    def __init__(self, result: TrainingResult) -> None:
        require(
            result.lora.rank,
            "There is no adapter to save: the run trained whole weights. Export those without --adapter (in Python, "
            "adapter=False), or train with model.lora.rank, as --config lora.yaml does.",
        )
        require(
            len(result.weights) == 1,
            "Adapters cannot be averaged, since the mean of their factors is not the mean of their products. Drop "
            "--adapter for the mean of the merged models, or export one step.",
        )
        self._result = result
        policy = Policy(result.family, empty_model(result.family))
        self._model_class = type(policy.model)
        self._modules = [name for name, _ in policy.model.named_modules()]
        self._targets = policy.add_adapters(result.lora).targets
        check_same_adapters(policy.model, result.weights[0])

    def remarks(self) -> list[str]:
        """What whoever loads the adapter must know."""
        return [*self._remarks_on_stopping(), *self._remarks_on_serving()]

    def _remarks_on_stopping(self) -> list[str]:
        """Whoever loads an adapter takes the settings for generating from its base model."""
        family = self._result.family
        ids = undeclared_stop_ids(family)
        if not ids:
            return []
        tokens = ", ".join(f"`{token}`" for token in family.tokenizer.convert_ids_to_tokens(ids))
        return [
            f"The run ended responses at {tokens}, where the base model does not stop, and an adapter is loaded with "
            "the base model's settings. In transformers and peft, give `generate` the argument "
            f"`generation_config=GenerationConfig.from_pretrained(ADAPTER)`. In vLLM, ask with `stop_token_ids` {ids}."
        ]

    def _remarks_on_serving(self) -> list[str]:
        """Where vLLM will not serve the adapter as it is."""
        rank = self._result.lora.rank
        if any(target.is_stack for target in self._targets):
            return [
                "This adapter changes the routed experts, in peft's stacked layout, which vLLM refuses as a LoRA for "
                "most models. To serve it, export the merged model, or train with model.lora.targets that leave out "
                "`experts`."
            ]
        if rank > _VLLM_RANKS[-1]:
            return [f"vLLM serves no LoRA of a rank above {_VLLM_RANKS[-1]}. To serve this one, export it merged."]
        if rank > _VLLM_DEFAULT_RANK:
            return [f"vLLM needs --max-lora-rank {min(limit for limit in _VLLM_RANKS if limit >= rank)} to serve it."]
        return []

    def write(self, folder: Path) -> None:
        """Add the adapter to a folder that has the side files."""
        for name in ("config.json", WEIGHTS_INDEX):  # with these, transformers would look for the base model here
            (folder / name).unlink(missing_ok=True)
        (weights,) = self._result.weights
        tensors = {}
        for name in weights.names:
            tensor = weights.read(name).to(torch.float32, copy=True).contiguous()
            check_finite(name, tensor)
            tensors[PREFIX + name.removesuffix(".default.weight") + ".weight"] = tensor
        write_safetensors(tensors, folder / WEIGHTS, {"format": "pt"})
        write_json(folder / CONFIG, self._config())

    def _config(self) -> dict[str, Any]:
        """Only fields that matter, so that an older peft reads it too."""
        family = self._result.family
        lora = self._result.lora
        base = model_folder(family.path)
        name, commit = hub_origin(base) or (str(base.absolute()), None)
        config: dict[str, Any] = {
            "peft_type": "LORA",
            "base_model_name_or_path": name,
            "revision": commit,
            "r": lora.rank,
            "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
            "lora_dropout": lora.dropout,
            "bias": "none",
            "inference_mode": True,
            "task_type": "CAUSAL_LM",
            "target_modules": self._target_modules(),
        }
        if stacks := [target.name for target in self._targets if target.is_stack]:
            config |= {"target_parameters": stacks, "lora_dropout": 0.0}  # peft refuses dropout beside those
        if family.config.get_text_config() is not family.config:  # peft has no task for these, and goes by the class
            mapping = {"base_model_class": self._model_class.__name__, "parent_library": self._model_class.__module__}
            config |= {"task_type": None, "auto_mapping": mapping}
        return config

    def _target_modules(self) -> list[str]:
        """Short names such as `q_proj` where they mean no other layer, and else full ones.

        Towers have layers of the same names, and peft takes a bare `up_proj` to mean the experts too. A part of the
        model that Omni does not load may have any names.
        """
        names = [target.name for target in self._targets if not target.is_stack]
        kinds = sorted({name.rpartition(".")[2] for name in names})
        matched = [name for name in self._modules if name.rpartition(".")[2] in (*kinds, "experts")]
        return kinds if matched == names and self._result.family.loads_whole_model else names
