"""From a name or path to a family, and to its weights."""

import copy
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, GenerationConfig, PreTrainedConfig

from omni.modules.errors import OmniError, first_line, require
from omni.modules.families.family import Family
from omni.modules.families.nemotron.omni import Omni
from omni.modules.families.nemotron.tiny import TINY_OMNI, cached_tiny_omni
from omni.modules.families.nemotron.v2 import V2_LABEL, load_v2
from omni.modules.families.remote_code import explained_imports, recompute_buffers
from omni.modules.families.transformers_compat import (
    NATIVE_OMNI_LABEL,
    RELEASED_OMNI_LABEL,
    load_by_layer,
    native_omni_config,
)
from omni.modules.families.vision_language import MultiAxis, SmolVLM2, VisionLanguage
from omni.modules.settings.policy import PolicySettings


def load_family(name_or_path: str, settings: PolicySettings) -> Family:
    path = str(cached_tiny_omni() if name_or_path == TINY_OMNI else Path(name_or_path).expanduser())
    fields = _config_fields(path)
    if fields.get("model_type") in (NATIVE_OMNI_LABEL, RELEASED_OMNI_LABEL):
        return Omni(path, native_omni_config(fields), settings)
    if fields.get("model_type") == V2_LABEL:
        return load_v2(path, fields, settings)
    try:
        with explained_imports(path):
            config = AutoConfig.from_pretrained(path, trust_remote_code=settings.trust_remote_code)
    except ValueError as error:
        remedy = (
            "It brings its own code: read that, then set model.policy.trust_remote_code to true."
            if "auto_map" in fields and not settings.trust_remote_code
            else first_line(error)
        )
        raise OmniError(f"transformers cannot load {path} (model type {fields.get('model_type')}). {remedy}") from error
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return Family(path, config, settings)
    if config.model_type == "smolvlm":
        return SmolVLM2(path, config, settings)
    is_multi_axis = "mrope_section" in (getattr(config.get_text_config(), "rope_parameters", None) or {})
    return (MultiAxis if is_multi_axis else VisionLanguage)(path, config, settings)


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


def model_folder(path: str) -> Path:
    if Path(path).is_dir():
        return Path(path)
    wanted = ["model*.safetensors", "*.json", "*.jinja", "*.txt", "*.model", "*.py", "LICENSE*"]
    try:
        return Path(snapshot_download(path, allow_patterns=wanted, ignore_patterns="*/*"))
    except OSError as error:
        raise OmniError(f"Cannot download {path}: {first_line(error)}") from error


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    names = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    for name in names:
        require((folder / name).is_file(), f"{folder} lacks {name}. Sharding and export need safetensors weights.")
    return [folder / name for name in sorted(names)]


def _build(family: Family) -> Any:
    config, remote = copy.deepcopy(family.config), family.settings.trust_remote_code
    if not hasattr(family.model_class, "from_config"):
        return family.model_class._from_config(config, dtype=torch.float32)
    with explained_imports(family.path):
        return family.model_class.from_config(config, dtype=torch.float32, trust_remote_code=remote)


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
