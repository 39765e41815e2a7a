"""Refuses a checkpoint that Omni cannot train as what it is, where possible before any weight is read."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers.utils import ADAPTER_CONFIG_NAME, cached_file

from omni.modules.errors import OmniError, first_line, require
from omni.modules.families.family import Family
from omni.modules.families.text.given_template import missing_tokens

log = logging.getLogger(__name__)

_QUANTIZATION_FIELDS = ("quantization_config", "compression_config", "quantization")
_QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
# Fields of a config.json that only models of another kind have, although transformers lists these as language models.
_OTHER_KINDS = {
    "canvas_length": "it writes by diffusion, not token after token",
    "backbone_hidden_size": "it only drafts tokens for another model",
}


def unsupported(model_type: Any, cause: str) -> OmniError:
    """The error for a kind of model that Omni cannot compute as transformers does."""
    return OmniError(
        f"Models of type {model_type} are not supported: {cause}. Choose another model. docs/families.md lists those "
        "that are, and says how to add one."
    )


@contextmanager
def on_trial(family: Family, step: str = "a trial pass") -> Iterator[None]:
    """Around the first use of a model. If its type has no tests, a failure becomes an error that names the type.

    Whoever has given a family of their own gets the traceback, since the fault may be in their code.
    """
    model_type = family.config.model_type
    try:
        yield
    except (OmniError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the model's code may want any input that Omni does not give it
        if model_type in family.tested_model_types or family.settings.family is not None:
            raise
        cause = f"{step} fails ({type(error).__name__}: {first_line(error)[:200]})"
        raise unsupported(model_type, cause) from error


def check_no_adapter(path: str) -> None:
    """Refuse an adapter's base model that holds an adapter too, which transformers would put on it unasked."""
    if _side_file(path, ADAPTER_CONFIG_NAME) is None:
        return
    if _side_file(path, "config.json"):
        raise OmniError(
            f"{path} holds a PEFT adapter beside whole weights. Move its adapter_* files into a folder of their own."
        )
    raise OmniError(
        f"{path} is a PEFT adapter itself, and Omni puts no adapter on another. Name the whole model that was under "
        "the adapter in its training. If that was this one merged, docs/fine-tuning.md shows how to make it."
    )


def check_not_quantized(path: str, fields: Mapping[str, Any]) -> None:
    """Trained weights would be stored beside the old scales. `fields` are those of `config.json`."""
    found = _quantization_in(fields)
    for name in _QUANTIZATION_FILES:
        if not found and (file := _side_file(path, name)):
            found = _quantization_in(_read_fields(file)) or name
    require(
        not found,
        f"{path} is quantized ({found}), and Omni trains only unquantized weights. Give the release that it was made "
        "from as model.name_or_path, or dequantize it as docs/fine-tuning.md shows.",
    )


def check_architecture(family: Family) -> None:
    """Refuse what the config alone shows to be beyond a family."""
    config = family.config
    text = config.get_text_config()
    if getattr(text, "use_bidirectional_attention", None) in (True, "all") and text is config:
        raise unsupported(config.model_type, "each token sees the later ones (`use_bidirectional_attention`)")
    if config.model_type in family.tested_model_types:
        return
    known = getattr(family.model_class, "_model_mapping", None)  # only an Auto class has one
    if known is not None and type(config) not in known and not getattr(config, "auto_map", None):
        raise unsupported(config.model_type, "transformers has it neither as a causal nor as an image-text model")
    if getattr(config, "is_encoder_decoder", False):
        raise unsupported(config.model_type, "it has an encoder beside its decoder")
    for name, cause in _OTHER_KINDS.items():
        if getattr(config, name, None):
            raise unsupported(config.model_type, cause)
    if getattr(text, "hidden_size_per_layer_input", None):
        raise unsupported(config.model_type, "each of its layers has token embeddings of its own")


def check_parts(family: Family, model: Any) -> None:
    """Refuse a model, with or without weights, that does not come apart into a decoder and a head."""
    if not (hasattr(family.decoder(model), "config") and family.head(model) and hasattr(model, "generation_config")):
        raise unsupported(family.config.model_type, "it is no language model with a decoder and an output head")


def check_turn_end(family: Family) -> None:
    """Refuse a chat template after whose turn a rollout would run on."""
    ending = family.turns.after_last_reply
    name = family.template_name.replace("the", "The", 1)
    require(
        ending is not None,
        f"{name} does not show how the assistant's turn ends: {family.turns.fault}. Mend {family.template_place}, or "
        "give it the variables that it needs in model.policy.chat_template_kwargs.",
    )
    missing = missing_tokens(family.turns.frame, family.tokenizer) if family.settings.chat_template else []
    lack = f"The tokenizer of {family.path} lacks {', '.join(missing)}, and Omni adds no tokens. " if missing else ""
    # A template that writes nothing there leaves it to the end-of-sequence token.
    require(
        family.turn_end_id is not None or not str(ending).strip(),
        f"{name} ends the assistant's turn with {ending!r}, which is no stop token, so responses would run past their "
        f"end. {lack}In {family.template_place}, end that turn with {{{{ eos_token }}}}.",
    )
    if missing:
        log.warning("%sThe model reads those parts of %s as ordinary text.", lack, name)


def _quantization_in(fields: Mapping[str, Any]) -> str | None:
    """The name of the method, wherever in these fields it is set."""
    for name, value in fields.items():
        if not isinstance(value, Mapping):
            continue
        if name in _QUANTIZATION_FIELDS and value:
            is_bitsandbytes = value.get("load_in_4bit") or value.get("load_in_8bit")
            return value.get("quant_method") or value.get("quant_algo") or ("bitsandbytes" if is_bitsandbytes else name)
        if found := _quantization_in(value):
            return found
    return None


def _read_fields(file: str) -> Mapping[str, Any]:
    try:
        return dict(json.loads(Path(file).read_bytes()))
    except (ValueError, TypeError):
        return {}


def _side_file(path: str, name: str) -> str | None:
    try:
        return cached_file(
            path, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
        )
    except (OSError, ValueError):  # there is no such model, which the reading of its config explains
        return None
