"""Omni's labels and tokens, and how its `config.json` is put to transformers 5.19 and to vLLM 0.32."""

from collections.abc import Mapping
from typing import Any

from transformers import NemotronH_Omni_Reasoning_V3, NemotronH_Omni_Reasoning_V3_Config, PreTrainedConfig

from omni.modules.types import Arguments

NATIVE_OMNI_LABEL = "nemotron_h_omni"
RELEASED_OMNI_LABEL = "NemotronH_Nano_Omni_Reasoning_V3"
MEDIA_TOKENS = ("<image>", "<img>", "</img>", "<so_embedding>", "<so_start>", "<so_end>")

# The released weights lack a constant that the config gives, and have two that the image processor applies. The load
# report would list them as if they mattered.
NemotronH_Omni_Reasoning_V3._keys_to_ignore_on_load_missing += [r"vision_model\.summary_idxs$"]
NemotronH_Omni_Reasoning_V3._keys_to_ignore_on_load_unexpected += [r"input_conditioner\.norm_"]


def native_omni_config(fields: Mapping[str, Any]) -> Any:
    """The native config for a `config.json` under either label, with every pointer to remote code removed."""
    cleaned = {
        name: _without(value, "auto_map", "model_type") if name.endswith("_config") and value else value
        for name, value in _without(fields, "auto_map", "model_type", "architectures").items()
    }
    # The config refuses a vision tower that does not repeat this value.
    cleaned["vision_config"].setdefault("video_temporal_patch_size", cleaned.get("video_temporal_patch_size", 2))
    return NemotronH_Omni_Reasoning_V3_Config(**cleaned)


def fields_for_vllm(config: Any) -> Arguments:
    """A `config.json` under the native label. Under the released one, vLLM would ask to run remote code."""
    fields = config.to_diff_dict()
    fields |= {"model_type": NATIVE_OMNI_LABEL, "architectures": ["NemotronH_Omni_Reasoning_V3"]}
    fields["text_config"]["architectures"] = ["NemotronHForCausalLM"]
    # The native config refuses a tower without a temporal patch, and the engine builds no tower.
    fields["vision_config"]["video_temporal_patch_size"] = config.video_temporal_patch_size
    return fields


def restore_legacy_fields(config: Any) -> Any:
    """Give vLLM's Omni the two fields that it reads under names which the native config has replaced."""
    if config.model_type != NATIVE_OMNI_LABEL:  # vLLM first calls this with a dummy
        return config
    config.vit_hidden_size = config.vision_hidden_size
    if config.audio_config is not None:
        set_by_vllm = ("model_type", "scale_input", "attention_bias", "max_position_embeddings")
        config.sound_config = PreTrainedConfig(**_without(config.audio_config.to_dict(), *set_by_vllm))
    return config


def _without(fields: Mapping[str, Any], *names: str) -> Arguments:
    return {name: value for name, value in fields.items() if name not in names}
