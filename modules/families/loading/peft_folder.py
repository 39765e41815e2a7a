"""Reads a LoRA adapter that peft, TRL or Omni has saved, and refuses one that Omni would compute differently."""

import json
import math
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import cached_file

from omni.modules.errors import OmniError, first_line, require
from omni.modules.families.loading.adapter_targets import Target
from omni.modules.families.loading.download_bar import DownloadBar
from omni.modules.families.loading.fused_rank import FUSED, PATTERNS, at_twice_the_rank, has_fused_rank
from omni.modules.settings.lora import LoRASettings

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."  # of every key in the weights
MERGE = "Merge the adapter into its base model, as docs/fine-tuning.md shows, and give that as model.name_or_path."

Factors = tuple[Tensor, Tensor]  # peft's A and B

_OLDER_WEIGHTS = "adapter_model.bin"
_FACTOR = re.compile(rf"{re.escape(PREFIX)}(.+)\.lora_[AB]\.weight")
# Omni reads these, or they only choose the layers, which the weights tell, or they have no effect by themselves.
_ACCEPTED_FIELDS = {
    *("base_model_name_or_path", "revision", "r", "lora_alpha", "lora_dropout", "use_rslora", "target_parameters"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("auto_mapping", "peft_version", "inference_mode", "megatron_core", "qalora_group_size", "eva_config"),
    "ensure_weight_tying",
}
# Any other field must be unset, or have one of these values. Other ways to initialise also change the base model.
_ACCEPTED_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "orthogonal", "eva"),
}


@dataclass(frozen=True)
class PeftFolder:
    """An adapter from which a run starts. `find_adapter` makes one."""

    name: str  # as the user gave it
    folder: Path
    config: Mapping[str, Any]
    part: str = ""  # the beginning that its names lack, if it was trained on one part of its base model

    @property
    def base(self) -> str:
        """The name or folder of its base model. A relative path may start here, or in a folder above the adapter."""
        name = str(Path(self.config["base_model_name_or_path"]).expanduser())
        if Path(name).exists():
            return name
        nearby = (start / name for start in (self.folder, *self.folder.absolute().parents))
        return next((str(path) for path in nearby if (path / "config.json").is_file()), name)

    @cached_property
    def factors(self) -> dict[str, Factors]:
        """The two matrices of each adapted layer, by the name that the adapter has for the layer or the stack."""
        tensors = self._read()
        others = [key.removeprefix(PREFIX) for key in tensors if not _FACTOR.fullmatch(key)]
        require(not others, f"{self.name} holds weights that are no LoRA of a linear layer: {others[:3]}. {MERGE}")
        damaged = f"The weights of {self.name} are damaged. Save or download the adapter again."
        require(tensors and all(tensor.isfinite().all() for tensor in tensors.values()), damaged)
        paths = list(dict.fromkeys(key.removeprefix(PREFIX).rpartition(".lora_")[0] for key in tensors))
        require(len(tensors) == 2 * len(paths), damaged)
        saved = {
            self.part + path: (tensors[f"{PREFIX}{path}.lora_A.weight"], tensors[f"{PREFIX}{path}.lora_B.weight"])
            for path in paths
        }
        if not has_fused_rank(self.config):
            return saved
        return {
            path: pair if self._is_fused(path, list(saved)) else at_twice_the_rank(*pair, self.config["r"])
            for path, pair in saved.items()
        }

    @property
    def rank(self) -> int:
        """That of all its `factors`."""
        return int(self.config["r"]) * (2 if has_fused_rank(self.config) else 1)

    def settings(self, given: LoRASettings) -> LoRASettings:
        """`given`, with the rank, scale and layers of this adapter."""
        rank = self.config["r"]
        alpha = self.config["lora_alpha"] * (math.sqrt(rank) if self.config.get("use_rslora") else 1)
        return replace(given, rank=self.rank, alpha=float(alpha) * (self.rank // rank), targets=self.targets())

    def targets(self) -> list[str]:
        """The full names of the layers and stacks that it adapts."""
        modules = dict.fromkeys(path.replace(".base_layer", "") for path in self.factors)
        return [target for module in modules for target in self._stacks_of(module) or [module]]

    def at_commit(self, commit: str | None) -> str:
        """What to load for an adapter of the hub at that commit: its name if that is the latest, or else a folder."""
        return self.name if commit in (None, self.folder.name) else str(_download(self.name, commit))

    def placed_among(self, possible: list[Target]) -> "PeftFolder":
        """The adapter under the whole model's names. Other trainers may have loaded only the part that writes text."""
        own = set(self.targets())
        splits = ((target.name, dot.end()) for target in possible for dot in re.finditer(r"^|\.", target.name))
        parts = {name[:start] for name, start in splits if name[start:] in own}
        return replace(self, part=parts.pop()) if len(parts) == 1 and "" not in parts else self

    def check_fits(self, model: Any, possible: list[Target]) -> None:
        """Refuse an adapter on layers that Omni does not adapt, or of another model. `model` needs no weights."""
        by_name = {name: target for target in possible for name in (target.stored_name, target.name)}
        foreign = [name for name in self.targets() if name not in by_name]
        routers = [name for name in foreign if name.endswith((".gate", ".router"))]
        require(
            not routers,
            f"{self.name} adapts the routers of the experts, such as {routers[:1]}, as peft does for target_modules "
            f'"all-linear", and Omni adapts no routers. {MERGE} Or train it in peft with a list of projections.',
        )
        require(
            not foreign,
            f"{self.name} adapts {len(foreign)} layers that Omni does not adapt in {self.base}, such as "
            f"{foreign[:3]}. Towers, embeddings, the output head, routers, single experts and Mamba's out_proj take no "
            f"adapter. {MERGE}",
        )
        rank = self.rank
        for name, (first, second) in self.factors.items():
            if name in by_name:
                outputs, inputs = model.get_submodule(by_name[name].name).weight.shape
                require(
                    (first.shape, second.shape) == ((rank, inputs), (outputs, rank)),
                    f"The adapter of {name} in {self.name} does not fit {self.base} at rank {rank}. Check r and "
                    f"base_model_name_or_path in {self.folder / CONFIG}.",
                )

    def check_vocabulary(self, tokenizer: Any) -> None:
        """Refuse an adapter whose own tokenizer has tokens that `tokenizer`, the base model's, lacks."""
        file = self.folder / "tokenizer.json"
        added = _read_json(file).get("added_tokens", ()) if file.is_file() else ()
        vocabulary = tokenizer.get_vocab() if added else {}
        new = [token["content"] for token in added if vocabulary.get(token["content"]) != token["id"]]
        require(not new, f"The tokenizer of {self.name} has tokens that its base model lacks: {new[:3]}. {MERGE}")

    def _stacks_of(self, module: str) -> list[str]:
        """The weights of that module that `target_parameters` names."""
        wanted = self.config.get("target_parameters") or ()
        paths = {entry: f"{module}.{entry.rpartition('.')[2]}" for entry in wanted if module.endswith(".experts")}
        return [path for entry, path in paths.items() if f".{path}".endswith(f".{entry}")]

    def _is_fused(self, path: str, paths: list[str]) -> bool:
        """Whether that adapter is the fused weight's. peft wraps it first, so it is the innermost of its module."""
        stacks = self._stacks_of(path.replace(".base_layer", ""))
        return f"{path}.base_layer" not in paths and any(stack.endswith(FUSED) for stack in stacks)

    def _read(self) -> dict[str, Tensor]:
        try:
            if (self.folder / _OLDER_WEIGHTS).is_file() and not (self.folder / WEIGHTS).is_file():
                return torch.load(self.folder / _OLDER_WEIGHTS, map_location="cpu", weights_only=True)
            # Copies, since the mapped file may be written again while the run goes on.
            return {key: tensor.clone() for key, tensor in load_file(self.folder / WEIGHTS).items()}
        except (OSError, SafetensorError, RuntimeError, pickle.UnpicklingError) as error:
            raise OmniError(
                f"Cannot read the weights of {self.name} ({first_line(error)}). Save or download the adapter again."
            ) from error


def find_adapter(name: str) -> PeftFolder | None:
    """The adapter in that folder or repository of the hub, which is downloaded. None for any other model."""
    path = str(Path(name).expanduser())
    try:
        file = cached_file(
            path, CONFIG, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
        )
    except (OSError, ValueError):  # there is no such model, which the reading of its config explains
        return None
    if file is None:
        return None
    config = _read_json(Path(file))
    _check_features(name, config)
    folder = Path(path) if Path(path).is_dir() else _download(name)
    require(
        not any(any(folder.glob(pattern)) for pattern in ("model*.safetensors", "pytorch_model*.bin")),
        f"{name} holds a PEFT adapter and a whole model. Move the adapter_* files to a folder of their own, and give "
        "one of the two as model.name_or_path.",
    )
    return PeftFolder(name, folder, config)


def lora_settings(adapter: PeftFolder | None, given: LoRASettings) -> LoRASettings:
    """The adapters that a run trains: those of the peft folder that it starts from, or else those of `model.lora`."""
    return given if adapter is None else adapter.settings(given)


def unused_settings(adapter: PeftFolder, given: LoRASettings) -> list[str]:
    """Remarks on where `model.lora` and the adapter disagree."""
    used = adapter.settings(given)
    default = LoRASettings()
    kinds = {target.rpartition(".")[2] if ".experts." not in target else "experts" for target in adapter.targets()}
    differs = {
        "rank": given.rank not in (0, used.rank),
        "alpha": given.alpha != used.alpha and (given.rank or given.alpha != default.alpha),
        "targets": given.targets is not None and set(given.targets) not in (kinds, set(adapter.targets())),
    }
    remarks = []
    if unused := [f"{name} {getattr(given, name)}" for name, is_unused in differs.items() if is_unused]:
        remarks.append(
            f"Training goes on from the adapter {adapter.name}, which keeps its rank {used.rank}, its alpha "
            f"{used.alpha:g} and its layers. Not used of model.lora: {', '.join(unused)}."
        )
    if (dropout := adapter.config.get("lora_dropout")) and not given.dropout:
        remarks.append(
            f"{adapter.name} was trained with dropout. To go on with that, set model.lora.dropout {dropout}."
        )
    return remarks


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise OmniError(f"Cannot read {file} ({first_line(error)}). Save or download the adapter again.") from error


def _check_features(name: str, config: Mapping[str, Any]) -> None:
    kind = config.get("peft_type")
    require(kind == "LORA", f"{name} is a PEFT adapter of type {kind}, and Omni trains only LoRA. {MERGE}")
    for field, wanted in (("base_model_name_or_path", str), ("r", int), ("lora_alpha", int | float)):
        value = config.get(field)
        require(value and isinstance(value, wanted), f"The {CONFIG} of {name} has {value!r} as {field}. Set it there.")
    accepted = {*_ACCEPTED_FIELDS, *(PATTERNS if has_fused_rank(config) else ())}
    unsupported = [
        f"{field}: {value}"
        for field, value in config.items()
        if value and field not in accepted and value not in _ACCEPTED_VALUES.get(field, ())
    ]
    require(not unsupported, f"The adapter {name} uses what Omni's LoRA lacks ({'; '.join(unsupported)}). {MERGE}")


def _download(name: str, commit: str | None = None) -> Path:
    wanted = [WEIGHTS, _OLDER_WEIGHTS, "*.json", "*.jinja", "*.txt", "*.model"]
    try:
        return Path(
            snapshot_download(
                name, revision=commit, allow_patterns=wanted, ignore_patterns="*/*", tqdm_class=DownloadBar
            )
        )
    except OSError as error:
        raise OmniError(f"Cannot download {name}: {first_line(error)}") from error
