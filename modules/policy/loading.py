"""From a name or path to a family, and to its weights."""

from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, PreTrainedConfig

from omni.modules.errors import OmniError, require
from omni.modules.policy.family import Family
from omni.modules.policy.omni import Omni
from omni.modules.policy.tiny import TINY_OMNI, cached_tiny_omni
from omni.modules.policy.transformers_compat import NATIVE_OMNI_LABEL, RELEASED_OMNI_LABEL, native_omni_config
from omni.modules.policy.vision_language import MultiAxis, VisionLanguage
from omni.modules.settings import PolicySettings


def load_family(name_or_path: str, settings: PolicySettings) -> Family:
    path = str(cached_tiny_omni() if name_or_path == TINY_OMNI else Path(name_or_path).expanduser())
    fields = _config_fields(path)
    if fields.get("model_type") in (NATIVE_OMNI_LABEL, RELEASED_OMNI_LABEL):
        return Omni(path, native_omni_config(fields), settings)
    try:
        config = AutoConfig.from_pretrained(path, trust_remote_code=settings.trust_remote_code)
    except ValueError as error:
        remedy = (
            "It brings its own code: read that, then set model.policy.trust_remote_code to true."
            if "auto_map" in fields and not settings.trust_remote_code
            else _first_line(error)
        )
        raise OmniError(f"transformers cannot load {path} (model type {fields.get('model_type')}). {remedy}") from error
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return Family(path, config, settings)
    is_multi_axis = "mrope_section" in (getattr(config.get_text_config(), "rope_parameters", None) or {})
    return (MultiAxis if is_multi_axis else VisionLanguage)(path, config, settings)


def load_model(family: Family) -> Any:
    """The model in float32: small learning rates vanish in bf16 weights."""
    try:
        model, report = family.model_class.from_pretrained(
            family.path,
            config=family.config,
            dtype=torch.float32,
            trust_remote_code=family.settings.trust_remote_code,
            output_loading_info=True,
        )
    except OSError as error:
        raise OmniError(f"Cannot read the weights of {family.path}: {_first_line(error)}") from error
    missing = sorted(set(report["missing_keys"]) & set(dict(model.named_parameters())))
    require(
        not missing,
        f"{family.path} lacks {len(missing)} of the model's weights, such as {missing[:3]}, which would stay random. "
        "Download or export it again.",
    )
    return model


def _config_fields(path: str) -> dict[str, Any]:
    try:
        fields, _ = PreTrainedConfig.get_config_dict(path)
    except (OSError, ValueError) as error:
        raise OmniError(
            f"model.name_or_path: {path} is neither a model folder nor a model that the Hugging Face hub serves to "
            f"this machine. Check the spelling; offline, give a local folder.\n({_first_line(error)})"
        ) from error
    require(fields, f"model.name_or_path: {path} holds no config.json. Give a Hugging Face model folder.")
    return fields


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
