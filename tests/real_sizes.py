"""Model folders with the published sizes and no weights, for plans and rehearsals.

The sizes are those of public descriptions of each `config.json`. The tokenizers are the tests' own.
"""

import json
import shutil
from pathlib import Path

import transformers

from omni.modules import build_tiny_omni
from tests import models
from tests.tiny import qwen_omni, qwen_vl

NEMOTRON_LAYERS = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
NEMOTRON_LANGUAGE = {
    "vocab_size": 131072,
    "max_position_embeddings": 262144,
    "hidden_size": 2688,
    "num_attention_heads": 32,
    "head_dim": 128,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "chunk_size": 128,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}
NEMOTRON_PATCHES = {"min_num_patches": 1024, "max_num_patches": 13312}
NEMOTRON_VISION = {
    "hidden_size": 1280,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "max_img_size": 2048,
    "video_target_num_patches": 1024,
}
NEMOTRON_SOUND = {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "intermediate_size": 4096,
    "subsampling_conv_channels": 256,
    "projection_hidden_size": 4096,
}
QWEN_LANGUAGE = {
    "3B": {
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 11008,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
    },
    "7B": {
        "vocab_size": 152064,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
    },
}
QWEN3_5_LANGUAGE = {
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "num_attention_heads": 16,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
QWEN3_5_SIZES = {
    "9B": {"hidden_size": 4096, "num_hidden_layers": 32, "num_key_value_heads": 4, "intermediate_size": 12288},
    "35B-A3B": {
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
}


def nemotron_omni(folder, layers=NEMOTRON_LAYERS):
    """Nemotron-3-Nano-Omni, or some `layers` of its widths."""
    folder = build_tiny_omni(folder, label="released")
    (folder / "model.safetensors").unlink()
    config = json.loads((folder / "config.json").read_text())
    config["llm_config"] |= NEMOTRON_LANGUAGE | {"hybrid_override_pattern": layers}
    config["vision_config"] |= NEMOTRON_VISION
    config["sound_config"] |= NEMOTRON_SOUND
    config |= {"vit_hidden_size": 1280, "projector_hidden_size": 20480, "force_image_size": 512}
    (folder / "config.json").write_text(json.dumps(config))
    processor = folder / "preprocessor_config.json"
    processor.write_text(json.dumps(json.loads(processor.read_text()) | NEMOTRON_PATCHES))
    return str(folder)


def qwen(folder, size):
    """Qwen2.5-VL, of the size "3B" or "7B"."""
    language = QWEN_LANGUAGE[size]
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    tokens = {"bos_token_id": None, "eos_token_id": 256, "max_position_embeddings": 128000}
    tower = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
    config = transformers.Qwen2_5_VLConfig(
        text_config=language | tokens | {"rope_parameters": rope},
        vision_config=tower | {"out_hidden_size": language["hidden_size"]},
        tie_word_embeddings=size == "3B",
        vision_start_token_id=257,
        vision_end_token_id=258,
        image_token_id=259,
        video_token_id=260,
    )
    config.save_pretrained(folder)
    pixels = {"size": {"shortest_edge": 56 * 56, "longest_edge": 3584 * 3584}}
    processor = transformers.Qwen2_5_VLProcessor(
        transformers.Qwen2VLImageProcessor(**pixels),
        models.tokenizer("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
        transformers.Qwen2VLVideoProcessor(**pixels),
        chat_template=models.template("<|vision_start|><|image_pad|><|vision_end|>"),
    )
    processor.save_pretrained(folder)
    return str(folder)


def qwen3_5(folder, size, **changes):
    """Qwen3.5, of the size "9B" or "35B-A3B", with any `changes` to its language model's fields."""
    language = QWEN3_5_LANGUAGE | QWEN3_5_SIZES[size] | {"eos_token_id": 256} | changes
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    rope |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    tower = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
    config_class = transformers.Qwen3_5MoeConfig if "num_experts" in language else transformers.Qwen3_5Config
    config = config_class(
        text_config=language | {"rope_parameters": rope},
        vision_config=tower | {"num_position_embeddings": 2304, "out_hidden_size": language["hidden_size"]},
        **qwen_vl.TOKEN_IDS,
    )
    config.save_pretrained(folder)
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 256**2, "longest_edge": 4096**2}),
        models.tokenizer(*qwen_vl.SPECIAL_TOKENS),
        transformers.Qwen3VLVideoProcessor(patch_size=16, size={"shortest_edge": 4096, "longest_edge": 25165824}),
        chat_template=qwen_vl.TEMPLATE,
    )
    processor.save_pretrained(folder)
    return str(folder)


def qwen2_5_omni(folder):
    """Qwen2.5-Omni-7B. Its talker has transformers' default sizes, and is never loaded."""
    thinker = qwen_omni.thinker_fields("Qwen2_5Omni")
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    thinker["text_config"] = QWEN_LANGUAGE["7B"] | {"rope_parameters": rope, "max_position_embeddings": 32768}
    thinker["vision_config"] = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
    thinker["audio_config"] = {"encoder_layers": 32, "d_model": 1280, "encoder_ffn_dim": 5120, "output_dim": 3584}
    transformers.Qwen2_5OmniConfig(thinker_config=thinker).save_pretrained(folder)
    pixels = {"size": {"shortest_edge": 56 * 56, "longest_edge": 3584 * 3584}}
    processor = transformers.Qwen2_5OmniProcessor(
        transformers.Qwen2VLImageProcessor(**pixels),
        transformers.Qwen2VLVideoProcessor(**pixels),
        transformers.WhisperFeatureExtractor(128, chunk_length=300),
        qwen_omni.processor("Qwen2_5Omni").tokenizer,
        qwen_omni.TEMPLATE,
    )
    processor.save_pretrained(folder)
    return str(folder)


def llama_nemotron(folder, **sizes):
    """An imitation of Llama-3.3-Nemotron-Super-49B, with code of its own.

    The real blocks differ in width. These are Llama 70B's, with attention in 49 of 80 and feed-forward layers narrowed
    to the same total of parameters.
    """
    fields = {
        "model_type": "nemotron-nas",
        "auto_map": {"AutoConfig": "decilm.DeciLMConfig", "AutoModelForCausalLM": "decilm.DeciLMForCausalLM"},
        "vocab_size": 128256,
        "hidden_size": 8192,
        "intermediate_size": 20480,
        "num_hidden_layers": 80,
        "attention_layers": 49,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "eos_token_id": 256,
        "tie_word_embeddings": False,
    }
    models.tokenizer().save_pretrained(folder)
    shutil.copy(Path(__file__).parent / "modules" / "families" / "decilm.py", folder)
    Path(folder, "config.json").write_text(json.dumps(fields | sizes))
    return str(folder)
