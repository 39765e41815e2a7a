"""Tiny random checkpoints of the families other than Omni, built offline."""

from functools import partial

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from omni.modules import build_tiny_omni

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


def tokenizer(*special):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, merges=[]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<end>", *special])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<end>", chat_template=template("")
    )


@torch.no_grad()
def save(folder, model_class, config, processor):
    torch.manual_seed(0)
    model = model_class(config)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=parameter[0].numel() ** -0.5)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def causal(name, folder, **fields):
    words = tokenizer()
    config = getattr(transformers, f"{name}Config")(**TEXT, vocab_size=len(words), eos_token_id=256, **fields)
    return save(folder, getattr(transformers, f"{name}ForCausalLM"), config, words)


def idefics(folder):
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


def qwen(name, video_processor, vision, folder):
    words = tokenizer("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
    rope |= {"mrope_interleaved": True, "mrope_section": [6, 5, 5]} if name == "Qwen3VL" else {}
    config = getattr(transformers, f"{name}Config")(
        text_config={**TEXT, "head_dim": 32, "vocab_size": len(words), "eos_token_id": 256, "rope_parameters": rope},
        vision_config={"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": 64}
        | {"patch_size": 16, **vision},
        vision_start_token_id=257,
        vision_end_token_id=258,
        image_token_id=259,
        video_token_id=260,
    )
    sizes = {"patch_size": 16, "size": {"shortest_edge": 32 * 32, "longest_edge": 128 * 128}}
    processor = getattr(transformers, f"{name}Processor")(
        transformers.Qwen2VLImageProcessor(**sizes),
        words,
        getattr(transformers, video_processor)(**sizes),
        chat_template=template("<|vision_start|><|image_pad|><|vision_end|>"),
    )
    return save(folder, getattr(transformers, f"{name}ForConditionalGeneration"), config, processor)


BUILDERS = {
    "omni": partial(build_tiny_omni, label="released"),
    "omni-native": build_tiny_omni,
    "llama": partial(causal, "Llama", tie_word_embeddings=True),
    "mistral": partial(causal, "Mistral", sliding_window=8),
    "granite": partial(causal, "Granite", logits_scaling=4.0),
    "idefics": idefics,
    "llava": llava,
    "qwen2.5-vl": partial(
        qwen, "Qwen2_5_VL", "Qwen2VLVideoProcessor", {"fullatt_block_indexes": [1], "window_size": 64}
    ),
    "qwen3-vl": partial(
        qwen, "Qwen3VL", "Qwen3VLVideoProcessor", {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    ),
    "smolvlm": lambda folder: SMOLVLM,
}
