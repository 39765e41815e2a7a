"""Gemma 2, 3 and 4. Windows are shorter than the prompts, and caps low enough to bend the scores and the logits."""

from collections import defaultdict
from functools import partial

import torch
import transformers
from transformers.video_utils import VideoMetadata

from omni.modules.types.prompts import Audio, Image, Video
from tests import models
from tests.tiny.model import MEDIA, Tiny

TEXT = models.TEXT | {"head_dim": 32, "sliding_window": 8, "eos_token_id": 256}
# Both kinds come before the last layer, where what an image's tokens see would no longer reach a response.
TEXT |= {"num_hidden_layers": 3, "layer_types": ["full_attention", "sliding_attention", "full_attention"]}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}

GEMMA4_TOKENS = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
GEMMA4_TOKENS |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
GEMMA4_IDS = {"boi_token_id": 257, "eoi_token_id": 258, "image_token_id": 259, "audio_token_id": 260}
GEMMA4_IDS |= {"boa_token_id": 261, "eoa_token_index": 262, "video_token_id": 263}
GEMMA4_TEXT = TEXT | {"vocab_size": 264, "pad_token_id": 0, "global_head_dim": 64, "final_logit_softcapping": 3.0}
# As E2B and E4B: embeddings for each layer, and last layers that use the keys and values of earlier ones.
SMALL = {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 264, "use_double_wide_mlp": True}
SMALL |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": 2 * ["sliding_attention", "full_attention"]}
# As the larger models: an image's tokens see each other, and full attention takes its keys for values.
LARGE = {"use_bidirectional_attention": "vision", "attention_k_eq_v": True, "num_global_key_value_heads": 1}
EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}


def words(core, named):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<end>", extra_special_tokens=named
    )


@torch.no_grad()
def save(folder, model_class, config, processor):
    """Norms and the scalars of layers and routers are random too, so that a loader that skips them shows."""

    def build(config):
        model = model_class(config)
        for name, tensor in model.state_dict().items():
            if tensor.ndim == 1:
                tensor.add_(0.2 * torch.randn_like(tensor))
            if name.endswith(("std_bias", "std_scale")):
                tensor.uniform_(0.5, 1.5)
            if name.endswith("q_norm.weight") and config.model_type.startswith("gemma4"):
                tensor.mul_(0.25)  # its attention has no scale of its own
        return model

    return models.save(folder, build, config, processor)


def gemma2(folder):
    caps = {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0}
    config = transformers.Gemma2Config(**TEXT, **caps, vocab_size=257, query_pre_attn_scalar=24)
    return save(folder, transformers.Gemma2ForCausalLM, config, models.tokenizer())


def gemma3(folder):
    """As the real tokenizer does, it has a token for each run of up to four line breaks, which vLLM looks up."""
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<soft>"}
    tokenizer = words(models.tokenizer(*named.values()).backend_tokenizer, named)
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    config = transformers.Gemma3Config(
        text_config=TEXT | {"vocab_size": len(tokenizer), "query_pre_attn_scalar": 24},
        vision_config=TOWER | {"image_size": 32, "patch_size": 16, "vision_use_head": False},
        mm_tokens_per_image=4,
        boi_token_index=257,
        eoi_token_index=258,
        image_token_index=259,
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(images, tokenizer, models.template("<start_of_image>"), 4)
    return save(folder, transformers.Gemma3ForConditionalGeneration, config, processor)


def gemma4_processor(name):
    tokenizer = words(models.tokenizer(*GEMMA4_TOKENS.values(), "<|video|>").backend_tokenizer, GEMMA4_TOKENS)
    sizes = {"max_soft_tokens": 70, "patch_size": 4}
    return getattr(transformers, f"{name}Processor")(
        getattr(transformers, f"{name}AudioFeatureExtractor")(),
        getattr(transformers, f"{name}ImageProcessor")(**sizes),
        tokenizer,
        getattr(transformers, f"{name}VideoProcessor")(**sizes),
        models.template("<|' ~ p.type ~ '|>"),
        image_seq_length=70,
    )


def gemma4(folder, hears=False, **fields):
    vision = TOWER | {"num_key_value_heads": 1, "head_dim": 32, "position_embedding_size": 630, "patch_size": 4}
    vision |= {"default_output_length": 70, "use_clipped_linears": hears, "standardize": not hears}
    audio = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "output_proj_dims": 32}
    config = transformers.Gemma4Config(
        text_config=GEMMA4_TEXT | {"hidden_size_per_layer_input": 0} | fields,
        vision_config=vision,
        audio_config=audio | {"subsampling_conv_channels": [128, 4]} if hears else None,
        **GEMMA4_IDS,
    )
    return save(folder, transformers.Gemma4ForConditionalGeneration, config, gemma4_processor("Gemma4"))


def gemma4_unified(folder):
    vision = {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70, "num_soft_tokens": 70}
    config = transformers.Gemma4UnifiedConfig(
        text_config=GEMMA4_TEXT | LARGE, vision_config=vision, audio_config={}, **GEMMA4_IDS
    )
    return save(folder, transformers.Gemma4UnifiedForConditionalGeneration, config, gemma4_processor("Gemma4Unified"))


def gemma4_text(folder):
    config = transformers.Gemma4TextConfig(**GEMMA4_TEXT | SMALL | {"vocab_size": 257})
    return save(folder, transformers.Gemma4ForCausalLM, config, models.tokenizer())


def gemma4_inputs(folder, messages, settings):
    """The clips of the tests are so short that the model sees every frame."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    turns = []
    media = defaultdict(list)
    for message in messages:
        content = []
        with_sound = [each for part in message.parts for each in (part, getattr(part, "sound", None)) if each]
        for part in with_sound:
            content.append({"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind})
            if isinstance(part, Image):
                media["images"].append(part.load())
            elif isinstance(part, Audio):
                media["audio"].append(part.samples(16000))
            elif isinstance(part, Video):
                total, fps = part.timing()
                media["videos"].append(list(part.frames(range(total))))
                media["video_metadata"].append(VideoMetadata(total, fps=fps, frames_indices=list(range(total))))
        turns.append({"role": message.role, "content": content})
    text = processor.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    options = {"do_sample_frames": False, "add_special_tokens": False, "return_tensors": "pt"}
    inputs = processor(text=text, **media, **options)
    return {name: value for name, value in inputs.items() if name != "video_metadata"}


def gemma4_model(folder):
    """The `forward` of transformers 5.19 has two faults that its `generate` has not, and gets what that gives it.

    It fails on a video's pixels, and for Unified its masks are neither Google's nor vLLM's. Attention is the default
    one, since `eager` turns the mask of the sound tower inside out.
    """
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)

    def as_when_generating(model, args, inputs):
        if "pixel_values_videos" in inputs:
            video = [inputs.pop(name) for name in ("pixel_values_videos", "video_position_ids", "num_frames_per_video")]
            inputs["mm_encoder_outputs"] = {"video": model.model.get_video_features(*video)}
        if model.config.model_type == "gemma4_unified":
            embeddings = model.get_input_embeddings()(inputs["input_ids"])
            given = (inputs["attention_mask"], None, None, inputs["mm_token_type_ids"])
            inputs["attention_mask"] = model.create_masks_for_generate(model.config, embeddings, *given)
        return args, inputs

    model.register_forward_pre_hook(as_when_generating, with_kwargs=True)
    return model


def no_image_mask(*media):
    reason = "vLLM has no CPU kernel in which the tokens of an image see each other, so Omni refuses that."
    return {f"vLLM: {medium}": reason for medium in media}


MODELS = {
    "gemma2": Tiny("Gemma 2", "Gemma2", gemma2),
    "gemma3": Tiny("Gemma 3", "Gemma3", gemma3, ("text", "image"), gaps=no_image_mask("image")),
    "gemma4": Tiny(
        "Gemma 4 E2B and E4B", "Gemma4", partial(gemma4, hears=True, **SMALL), MEDIA, gemma4_inputs, gemma4_model
    ),
    "gemma4-moe": Tiny(
        "Gemma 4 26B-A4B, and 31B without its experts",
        "Gemma4",
        partial(gemma4, **LARGE, **EXPERTS),
        ("text", "image", "video"),
        gemma4_inputs,
        gemma4_model,
        gaps=no_image_mask("image", "video"),
    ),
    "gemma4-unified": Tiny(
        "Gemma 4 Unified (12B)",
        "Gemma4",
        gemma4_unified,
        MEDIA,
        gemma4_inputs,
        gemma4_model,
        gaps=no_image_mask("image", "video", "video with sound"),
    ),
    "gemma4-text": Tiny("Gemma 4, text only", "Gemma4Text", gemma4_text),
}
