"""From a name or path to a family, and to its weights."""

import copy
import json
import pkgutil
import runpy
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import GenerationConfig, PreTrainedConfig

from omni.modules.errors import OmniError, first_line, require
from omni.modules.families import nemotron, support
from omni.modules.families.family import Family
from omni.modules.families.remote_code import explained_imports, recompute_buffers
from omni.modules.families.transformers_compat import load_by_layer
from omni.modules.families.vision_language import MultiAxis, SmolVLM2, VisionLanguage
from omni.modules.settings.policy import PolicySettings

# The first that matches a checkpoint is its family, so the more special ones come first. The last matches any.
FAMILIES: tuple[type[Family], ...] = (*nemotron.FAMILIES, SmolVLM2, MultiAxis, VisionLanguage, Family)


def load_family(name_or_path: str, settings: PolicySettings) -> Family:
    """The family of a checkpoint that Omni can run. Any other is refused here, before its weights are read."""
    family = read_family(name_or_path, settings)
    support.check_architecture(family)
    support.check_turn_end(family)
    return family


def read_family(name_or_path: str, settings: PolicySettings) -> Family:
    """The family of a checkpoint: the one that `model.policy.family` names, or else the first that matches."""
    builtin = {name: build for family in FAMILIES for name, build in family.builtin_models.items()}
    path = str(builtin[name_or_path]() if name_or_path in builtin else Path(name_or_path).expanduser())
    support.check_no_adapter(path)
    fields = _config_fields(path)
    support.check_not_quantized(path, fields)
    family = matching_family(fields) if settings.family is None else _import_family(settings.family)
    try:
        return family(path, family.load_config(path, fields, settings), settings)
    except Exception as error:  # transformers knows hundreds of types, whose files and classes fail in as many ways
        if isinstance(error, OmniError) or settings.family is not None:
            raise
        raise OmniError(
            f"Cannot load the config, tokenizer or processor of {path}, a model of type {fields.get('model_type')} "
            f"({type(error).__name__}: {first_line(error)[:200]}). If its files are whole, that type is not supported."
        ) from error


def matching_family(fields: Mapping[str, Any]) -> type[Family]:
    """The shipped family for a `config.json` with these fields."""
    return next(family for family in FAMILIES if family.matches(fields))


def media_advice() -> str:
    """Which models take video or sound, for a user whose model does not."""
    return ", ".join(dict.fromkeys(family.media_note for family in FAMILIES if family.media_note))


def load_model(family: Family) -> Any:
    """The model in float32: small learning rates vanish in bf16 weights."""
    try:
        with explained_imports(family.path):
            model, report = family.model_class.from_pretrained(
                family.path,
                config=family.config,
                dtype=torch.float32,
                trust_remote_code=family.settings.trust_remote_code,
                output_loading_info=True,
            )
    except OSError as error:
        raise OmniError(f"Cannot read the weights of {family.path}: {first_line(error)}") from error
    _finish(model, set(report["missing_keys"]), family)
    return model


def empty_model(family: Family) -> Any:
    """The model on the meta device: shapes without memory."""
    with torch.device("meta"):
        model = _build(family)
    with suppress(OSError):  # it is optional
        model.generation_config = GenerationConfig.from_pretrained(family.path)
    return model


def fill_model(model: Any, family: Family, device: torch.device, after_layer: Callable[[], None]) -> None:
    """Give an `empty_model`, sharded or not, its weights."""
    _finish(model, load_by_layer(model, weight_files(model_folder(family.path)), device, after_layer), family)


def model_folder(path: str, commit: str | None = None) -> Path:
    """Where a model's files lie on this machine. A model of the hub is downloaded first, at `commit` or its latest."""
    if Path(path).is_dir():
        return Path(path)
    wanted = ["model*.safetensors", "*.json", "*.jinja", "*.txt", "*.model", "*.py", "LICENSE*"]
    try:
        return Path(snapshot_download(path, revision=commit, allow_patterns=wanted, ignore_patterns="*/*"))
    except OSError as error:
        raise OmniError(f"Cannot download {path}: {first_line(error)}") from error


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files of a model folder, all of which must be there."""
    index = folder / "model.safetensors.index.json"
    names = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    for name in names:
        require((folder / name).is_file(), f"{folder} lacks {name}. Sharding and export need safetensors weights.")
    return [folder / name for name in sorted(names)]


def _import_family(class_path: str) -> type[Family]:
    file, _, name = class_path.rpartition(":")
    try:
        if file.endswith(".py"):
            found: Any = runpy.run_path(str(Path(file).expanduser())).get(name)
        else:
            found = pkgutil.resolve_name(class_path)
    except Exception as error:  # the user's own code may raise anything
        raise OmniError(
            f"model.policy.family: cannot import {class_path} ({type(error).__name__}: {first_line(error)}). "
            "Give package.module.Class or file.py:Class."
        ) from error
    require(
        isinstance(found, type) and issubclass(found, Family),
        f"model.policy.family: {class_path} names no subclass of omni.modules.families.family.Family.",
    )
    return found


def _build(family: Family) -> Any:
    config = copy.deepcopy(family.config)
    if not hasattr(family.model_class, "from_config"):
        return family.model_class._from_config(config, dtype=torch.float32)
    with explained_imports(family.path):
        return family.model_class.from_config(
            config, dtype=torch.float32, trust_remote_code=family.settings.trust_remote_code
        )


def _finish(model: Any, missing_keys: set[str], family: Family) -> None:
    missing = sorted(missing_keys & set(dict(model.named_parameters())))
    require(
        not missing,
        f"{family.path} lacks {len(missing)} of the model's weights, such as {missing[:3]}, which would stay random. "
        "Download or export it again.",
    )
    if model.is_custom_code() and family.settings.trust_remote_code:
        recompute_buffers(model, lambda: _build(family))


def _config_fields(path: str) -> dict[str, Any]:
    try:
        fields, _ = PreTrainedConfig.get_config_dict(path)
    except (OSError, ValueError) as error:
        raise OmniError(
            f"model.name_or_path: {path} is neither a model folder nor a model that the Hugging Face hub serves to "
            f"this machine. Check the spelling; offline, give a local folder.\n({first_line(error)})"
        ) from error
    require(fields, f"model.name_or_path: {path} holds no config.json. Give a Hugging Face model folder.")
    return fields
