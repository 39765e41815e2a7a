"""Tiny random checkpoints, built offline, and the parts from which tests/tiny builds those of further families."""

import json
from functools import partial

import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from omni.modules import build_tiny_omni
from tests.modules.families.decilm import DeciLMConfig, DeciLMForCausalLM
from tests.published_omni import published_omni

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
    "bos_token_id": None,
    "pad_token_id": None,
}


def template(image):
    return (
        "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ p.text if p.type == 'text' else '" + image + "' }}{% endfor %}{% endif %}<end>"
        "{% endfor %}assistant:"
    )


def tokenizer(*special, end="<end>"):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, merges=[]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens([end, *special])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=end, pad_token=end, chat_template=template("")
    )


@torch.no_grad()
def save(folder, model_class, config, processor):
    torch.manual_seed(0)
    model = model_class(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 3 and ".experts." in name:
            parameter.normal_(std=parameter.shape[-1] ** -0.5)
        elif parameter.ndim > 1:
            parameter.normal_(std=parameter[0].numel() ** -0.5)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def causal(name, folder, **fields):
    words = tokenizer()
    config = getattr(transformers, f"{name}Config")(**TEXT | fields, vocab_size=len(words), eos_token_id=256)
    return save(folder, getattr(transformers, f"{name}ForCausalLM"), config, words)


def idefics(folder, tokenizer=tokenizer):
    words = tokenizer("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
    config = transformers.Idefics3Config(
        text_config={**TEXT, "model_type": "llama", "vocab_size": len(words), "eos_token_id": 256},
        vision_config={"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
        | {"image_size": 64, "patch_size": 16},
        image_token_id=257,
        pad_token_id=256,
    )
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 64})
    processor = transformers.Idefics3Processor(images, words, image_seq_len=4, chat_template=template("<image>"))
    return save(folder, transformers.Idefics3ForConditionalGeneration, config, processor)


def llava(folder):
    words = tokenizer("<image>")
    config = transformers.LlavaConfig(
        text_config={**TEXT, "model_type": "llama", "vocab_size": len(words), "eos_token_id": 256},
        vision_config={"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 1}
        | {"image_size": 32, "patch_size": 16},
        image_token_id=257,
    )
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        words,
        patch_size=16,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template("<image>"),
    )
    return save(folder, transformers.LlavaForConditionalGeneration, config, processor)


def smolvlm2(folder):
    words = tokenizer("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
    config = transformers.SmolVLMConfig(
        text_config={**TEXT, "model_type": "llama", "vocab_size": len(words), "eos_token_id": 256},
        vision_config={"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
        | {"image_size": 64, "patch_size": 16},
        image_token_id=257,
        pad_token_id=256,
    )
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 64}}
    images, videos = transformers.SmolVLMImageProcessor(**sizes), transformers.SmolVLMVideoProcessor(**sizes)
    videos.num_frames, videos.fps = 64, 1
    by_kind = template("<' ~ p.type ~ '>")
    processor = transformers.SmolVLMProcessor(images, words, videos, 4, chat_template=by_kind)
    return save(folder, transformers.SmolVLMForConditionalGeneration, config, processor)


def nemotron_v2(folder, is_dense):
    """The tiny Omni, rewritten as a `NemotronH_Nano_VL_V2` folder. Both kinds name a processor that cuts tiles."""
    build_tiny_omni(folder, "released", "M-M*-" if is_dense else "MEM*E")
    config = json.loads((folder / "config.json").read_text())
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    config |= {"model_type": "NemotronH_Nano_VL_V2", "architectures": ["NemotronH_Nano_VL_V2"]}
    config |= {"use_thumbnail": True, "video_pruning_rate": 0.7}
    vision, tower = config["vision_config"], "vision_model.radio_model."
    del vision["max_img_size"]
    weights[f"{tower}summary_idxs"] = torch.arange(3)
    if is_dense:  # no sound, no temporal patch, no dynamic resolution, and another number of class tokens
        del config["sound_config"], config["sound_context_token_id"]
        arguments = {name: value for name, value in vision["args"].items() if not name.endswith("_num_patches")}
        arguments |= {"register_multiple": 8, "teachers": [{"name": name} for name in "abcd"]}
        config["vision_config"] = {k: v for k, v in vision.items() if "video" not in k} | {"args": arguments}
        config["llm_config"] = {k: v for k, v in config["llm_config"].items() if "expert" not in k and "moe" not in k}
        weights = {k: v for k, v in weights.items() if not any(word in k for word in ("sound", "video", "summary"))}
        classes = f"{tower}model.patch_generator.cls_token.token"
        weights[classes] = weights[classes][:8].clone()
    tiles = {"image_processor_type": "NemotronNanoVLV2ImageProcessor", "image_size": 64, "max_num_tiles": 12}
    (folder / "preprocessor_config.json").write_text(json.dumps(tiles))
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def nemotron_h(folder):
    """The tiny Omni's language model, as a text-only checkpoint."""
    build_tiny_omni(folder)
    config = json.loads((folder / "config.json").read_text())["llm_config"]
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights = {k.removeprefix("language_model."): v for k, v in weights.items() if k.startswith("language_model.")}
    (folder / "preprocessor_config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def decilm(folder, **fields):
    """A Llama-Nemotron with code of its own."""
    from tests.real_sizes import llama_nemotron  # which imports this file

    sizes = {"vocab_size": 257, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3}
    sizes |= {"attention_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    path = llama_nemotron(folder, **sizes, **fields)
    torch.manual_seed(0)
    model = DeciLMForCausalLM(DeciLMConfig(**sizes, tie_word_embeddings=False))
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    return path


BUILDERS = {
    "omni": partial(build_tiny_omni, label="released"),
    "omni-native": build_tiny_omni,
    "omni-published": published_omni,
    "omni-special-tags": partial(published_omni, special_think_tags=True),
    "v2-moe": partial(nemotron_v2, is_dense=False),
    "v2-dense": partial(nemotron_v2, is_dense=True),
    "nemotron-h": nemotron_h,
    "decilm": decilm,
    "smolvlm2": smolvlm2,
    "llama": partial(causal, "Llama", tie_word_embeddings=True),
    "six heads": partial(causal, "Qwen2", hidden_size=96, num_attention_heads=6, num_key_value_heads=2),
    "mistral": partial(causal, "Mistral", sliding_window=8),
    "deepseek": partial(causal, "DeepseekV3", num_key_value_heads=TEXT["num_attention_heads"], head_dim=64),
    "granite": partial(causal, "Granite", logits_scaling=4.0),
    "idefics": idefics,
    "llava": llava,
    "smolvlm": lambda folder: SMOLVLM,
}
