"""A random Nemotron Omni of half a million parameters, in the released on-disk layout.

It has every kind of layer of the real one (Mamba, attention, MoE, RADIO, Parakeet), and stands in for it offline.
"""

import json
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import NemotronH_Omni_Reasoning_V3, PreTrainedTokenizerFast
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from omni.modules.common.cache import cached_folder
from omni.modules.families.nemotron.config import (
    MEDIA_TOKENS,
    NATIVE_OMNI_LABEL,
    RELEASED_OMNI_LABEL,
    native_omni_config,
)
from omni.modules.families.transformers_compat import checkpoint_tensors

TINY_OMNI = "builtin:tiny-omni"
# Checkpoints of a run hold only what was trained, so a model built under this name must never change.
_FOLDER = "tiny-omni-v1"

_END = "<|im_end|>"
_WORDS = ("<think>", "</think>", "<answer>", "</answer>", "\\boxed{", "red", "green", "blue", "yellow", "yes")
_LIKELY = (*_WORDS[1:], *"}12345", _END)
_WIDTH = 64
_PATCHES = {"min_num_patches": 16, "max_num_patches": 144}
_NORMALISATION = {"norm_mean": list(OPENAI_CLIP_MEAN), "norm_std": list(OPENAI_CLIP_STD)}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content if part.type == 'image' %}<image>\n{% endfor %}"
    "{% for part in message.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>"
    "{% if enable_thinking is false %}</think>{% endif %}{% endif %}"
)


def cached_tiny_omni() -> Path:
    """The folder of `builtin:tiny-omni`, which the first use builds in the user's cache."""
    return cached_folder(_FOLDER, build_tiny_omni)


def build_tiny_omni(
    folder: str | Path, label: Literal["native", "released"] = "native", layers: str = "MEM*E", seed: int = 0
) -> Path:
    """Write a tiny random Omni checkpoint.

    Args:
        folder: Where to write it.
        label: `released` imitates the published folder, which names remote code; `native` loads in Auto classes.
        layers: One letter per layer: `M` Mamba, `*` attention, `E` experts, `-` a dense MLP.
        seed: Seed of the weights.
    """
    folder = Path(folder)
    tokenizer = _tokenizer()
    fields = _config_fields(tokenizer, layers)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = NemotronH_Omni_Reasoning_V3(native_omni_config(fields))
        _randomize(model, tokenizer.convert_tokens_to_ids(list(_LIKELY)))
    tokenizer.save_pretrained(folder)
    # Not `save_pretrained`, which writes nothing on any rank but the first.
    weights = checkpoint_tensors(model, model.to(torch.bfloat16).state_dict())
    save_file(
        {key: value.contiguous() for key, value in weights.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    name = "NemotronH_Omni_Reasoning_V3" if label == "native" else RELEASED_OMNI_LABEL
    fields |= {"model_type": NATIVE_OMNI_LABEL if label == "native" else name, "architectures": [name]}
    processor: dict[str, Any] = {"image_processor_type": f"{name}ImageProcessor", "processor_class": f"{name}Processor"}
    processor |= {"patch_size": 16, "downsample_ratio": 0.5, **_PATCHES, **_NORMALISATION}
    files = {"config.json": fields, "preprocessor_config.json": processor}
    if label == "released":
        _point_to_remote_code(folder, files, name)
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content, indent=2))
    return folder


def _point_to_remote_code(folder: Path, files: dict[str, dict[str, Any]], name: str) -> None:
    files["config.json"]["auto_map"] = {"AutoConfig": f"remote.{name}_Config", "AutoModel": f"remote.{name}"}
    files["config.json"]["llm_config"]["auto_map"] = {"AutoConfig": "remote.NemotronHConfig"}
    files["config.json"]["vision_config"]["auto_map"] = {"AutoConfig": "remote.RADIOConfig"}
    files["preprocessor_config.json"]["auto_map"] = {
        "AutoImageProcessor": f"remote.{name}ImageProcessor",
        "AutoProcessor": f"remote.{name}Processor",
    }
    (folder / "remote.py").write_text('raise RuntimeError("the remote code of this checkpoint must not run")\n')


def byte_tokenizer() -> Tokenizer:
    """For a random model: each byte of a text is one token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return core


def _tokenizer() -> Any:
    """Bytes, plus a few whole words from which answers can be made."""
    core = byte_tokenizer()
    core.add_special_tokens(["<pad>", "<|im_start|>", _END, *MEDIA_TOKENS])
    core.add_tokens(list(_WORDS))
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_END, pad_token="<pad>", chat_template=_TEMPLATE)


@torch.no_grad()
def _randomize(model: Any, likely_tokens: list[int]) -> None:
    """Draw weights under which tokens differ. By default all have the same log-prob, so nothing could disagree."""
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and not name.startswith("audio_tower"):
            parameter.normal_(std=parameter.shape[-1] ** -0.5)
        # Long memories and strong mixers, so that what a prompt shows still matters many tokens later.
        if name.endswith("dt_bias"):
            parameter.uniform_(-4, 0)
        if name.endswith(("o_proj.weight", "multi_modal_projector.linear_2.weight")):
            parameter.sub_(parameter.mean(1, keepdim=True)).mul_(3)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.05)
    # One channel is constant, and the head reads it as a bias towards tags, digits and colours. Some responses
    # then earn reward by chance, on the real recipes too, and a run has something to learn from.
    language = model.language_model
    language.model.embeddings.weight.normal_()[:, 0] = 8.0
    for name, parameter in language.model.named_parameters():
        if any(output in name for output in ("out_proj", "o_proj", "down_proj")):
            parameter[..., 0, :] = 0.0
    language.lm_head.weight[:, 0] = 0.0
    language.lm_head.weight[likely_tokens, 0] = 1.0


def _config_fields(tokenizer: Any, layers: str) -> dict[str, Any]:
    """Under the field names of the released `config.json`, some of which only vLLM reads."""
    token = tokenizer.convert_tokens_to_ids
    return {
        "dtype": "bfloat16",
        "eos_token_id": token(_END),
        "img_context_token_id": token("<image>"),
        "sound_context_token_id": token("<so_embedding>"),
        "force_image_size": 64,
        "patch_size": 16,
        "downsample_ratio": 0.5,
        "vit_hidden_size": _WIDTH,
        "projector_hidden_size": _WIDTH,
        "template": "",
        "ps_version": "v2",
        "image_tag_type": "internvl",
        "use_thumbnail": False,
        **_NORMALISATION,
        "llm_config": _language_fields(tokenizer, layers),
        "vision_config": _vision_fields(),
        "sound_config": _sound_fields(),
    }


def _language_fields(tokenizer: Any, layers: str) -> dict[str, Any]:
    return {
        "model_type": "nemotron_h",
        "architectures": ["NemotronHForCausalLM"],
        "dtype": "bfloat16",
        "hybrid_override_pattern": layers,
        "vocab_size": len(tokenizer),
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        "max_position_embeddings": 16384,
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 16,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": _WIDTH,
        "routed_scaling_factor": 2.5,
    }


def _vision_fields() -> dict[str, Any]:
    sizes = {"hidden_size": _WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    return {
        **sizes,
        "patch_size": 16,
        "max_img_size": 256,
        "video_temporal_patch_size": 2,
        "video_target_num_patches": 16,
        "video_maintain_aspect_ratio": True,
        # vLLM builds its tower from `args` alone: three class tokens, padded to ten with registers.
        "args": {
            **sizes,
            **_PATCHES,
            "model": "vit_small_patch16_224",
            "intermediate_size": 4 * _WIDTH,
            "cpe_max_size": 256,
            "register_multiple": 10,
            "cls_token_per_teacher": True,
            "teachers": [{"name": f"teacher{index}"} for index in range(3)],
        },
    }


def _sound_fields() -> dict[str, Any]:
    return {
        "model_type": "parakeet",
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "conv_kernel_size": 9,
        "convolution_bias": False,
        "subsampling_factor": 8,
        "subsampling_conv_channels": 8,
        "subsampling_conv_kernel_size": 3,
        "subsampling_conv_stride": 2,
        "num_mel_bins": 128,
        "sampling_rate": 16000,
        "projection_hidden_size": _WIDTH,
        "projection_bias": False,
    }
