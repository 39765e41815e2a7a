"""Qwen2.5-Omni and Qwen3-Omni, laid out as released: the thinker's weights beside those that make speech."""

import math
from functools import partial

import numpy
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from tests import models
from tests.tiny.model import MEDIA, Tiny

CLASSES = {"qwen2.5-omni": "Qwen2_5Omni", "qwen3-omni": "Qwen3OmniMoe"}
TEMPLATE = models.template(
    "' ~ ('<|audio_bos|><|AUDIO|><|audio_eos|>' if p.type == 'audio' else "
    "'<|vision_bos|><|' ~ p.type | upper ~ '|><|vision_eos|>') ~ '"
)
VOICES = {"Chelsie": {"bos_token": 5, "cond": torch.ones(1, 4)}}

_TOKENS = {
    "vision_bos_token": "<|vision_bos|>",
    "vision_eos_token": "<|vision_eos|>",
    "image_token": "<|IMAGE|>",
    "video_token": "<|VIDEO|>",
    "audio_token": "<|AUDIO|>",
    "audio_bos_token": "<|audio_bos|>",
    "audio_eos_token": "<|audio_eos|>",
}
_ID_NAMES = ("vision_start", "vision_end", "image", "video", "audio", "audio_start", "audio_end")
_TOKEN_IDS = {f"{name}_token_id": token for token, name in enumerate(_ID_NAMES, 257)}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
_VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": 64}
_AUDIO = {"encoder_layers": 1, "encoder_attention_heads": 1, "encoder_ffn_dim": 32, "d_model": 32, "output_dim": 64}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_SMALL |= {"num_attention_heads": 1, "num_key_value_heads": 1}

_THINKERS = {
    "Qwen2_5Omni": {
        "text_config": {},
        "vision_config": {"fullatt_block_indexes": [1], "window_size": 64},
        "audio_config": {},
        "position_id_per_seconds": 25,
    },
    "Qwen3OmniMoe": {
        "text_config": _EXPERTS | {"num_hidden_layers": 3},  # one more than the tower feeds
        "vision_config": {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
        "audio_config": {"downsample_hidden_size": 4},
        "position_id_per_seconds": 13,
    },
}
_SPEECH = {
    "Qwen2_5Omni": {
        "talker_config": _SMALL | {"vocab_size": 32, "embedding_size": 64, "head_dim": 16},
        "token2wav_config": {
            "dit_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 16}
            | {"emb_dim": 8, "num_embeds": 32, "enc_emb_dim": 4, "enc_dim": 4, "enc_channels": [4, 4, 4, 4, 12]},
            "bigvgan_config": {"upsample_initial_channel": 4, "upsample_rates": [2], "upsample_kernel_sizes": [4]},
        },
    },
    "Qwen3OmniMoe": {
        "talker_config": {
            "text_config": _SMALL | _EXPERTS | {"vocab_size": 32, "shared_expert_intermediate_size": 16},
            "code_predictor_config": _SMALL | {"vocab_size": 32, "num_code_groups": 2, "head_dim": 16},
            "thinker_hidden_size": 64,
            "spatial_merge_size": 2,
        },
        "code2wav_config": _SMALL | {"codebook_size": 8, "decoder_dim": 16},
    },
}


def thinker_fields(name):
    own = _THINKERS[name]
    text = models.TEXT | {"head_dim": 32, "vocab_size": 264, "rope_parameters": dict(_ROPE)}
    parts = {"text_config": text, "vision_config": _VISION | {"patch_size": 16}, "audio_config": _AUDIO}
    return own | _TOKEN_IDS | {part: fields | own[part] for part, fields in parts.items()}


def processor(name):
    core = models.tokenizer(*_TOKENS.values()).backend_tokenizer
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<end>", extra_special_tokens=_TOKENS
    )
    sizes = {"patch_size": 16, "size": {"shortest_edge": 32 * 32, "longest_edge": 128 * 128}}
    images = transformers.Qwen2VLImageProcessor(**sizes)
    videos = transformers.Qwen2VLVideoProcessor(**sizes, cap_pixels_per_frame=False)
    sounds = transformers.WhisperFeatureExtractor(128, chunk_length=10)
    return getattr(transformers, f"{name}Processor")(images, videos, sounds, words, TEMPLATE)


def build(name, folder):
    """As in the releases, no file but the tokenizer's names an end-of-sequence token."""
    config = getattr(transformers, f"{name}Config")(thinker_config=thinker_fields(name), **_SPEECH[name])
    models.save(folder, getattr(transformers, f"{name}ForConditionalGeneration"), config, processor(name))
    if name == "Qwen2_5Omni":
        torch.save(VOICES, folder / "spk_dict.pt")
    return folder


def build_thinker(name, folder, **fields):
    """The thinker alone, as other trainers save it."""
    config = getattr(transformers, f"{name}ThinkerConfig")(**thinker_fields(name) | fields)
    return models.save(folder, getattr(transformers, f"{name}ThinkerForConditionalGeneration"), config, processor(name))


def whole_model(folder):
    return transformers.AutoModelForMultimodalLM.from_pretrained(folder, dtype=torch.float32)


def own_model(folder):
    model = whole_model(folder)
    thinker = getattr(model, "thinker", model)
    thinker.get_audio_features = partial(_each_heard_alone, thinker.get_audio_features)
    return thinker


def _each_heard_alone(hear, spectra, mask, *_, **__):
    """In Qwen3-Omni's tower, the padding up to a longer sound would leak into one of less than a second."""
    heard = [hear(one[None], own[None]).last_hidden_state for one, own in zip(spectra, mask, strict=True)]
    return BaseModelOutput(torch.cat(heard))


def _each_extracted_alone(extract, sounds, **options):
    """Qwen3-Omni's processor ends a prompt's longest sound otherwise than the others, which it pads."""
    alone = [extract([sound], **options) for sound in sounds]
    spectra = pad_sequence([one["input_features"][0].T for one in alone], batch_first=True).mT
    return {"input_features": spectra, "attention_mask": pad_sequence([one["attention_mask"][0] for one in alone]).T}


def sampled(clip, wanted, per_second=None):
    """An even number of evenly spaced frames, and their rate. Two of them last whole positions at `per_second`."""
    total, fps = clip.timing()
    count = max(2, min(wanted, total) // 2 * 2)
    seconds = (total - 1) / fps
    rate = (count - 1) / seconds
    if per_second:
        rate = 2 * per_second / math.ceil(round(2 * per_second / rate, 6))
    times = [step / rate for step in range(count) if (step // 2 * 2 - 1) / rate < seconds - 1e-6]
    indices = [min(round(time * fps), total - 1) for time in times]
    return numpy.stack([numpy.asarray(frame) for frame in clip.frames(indices)]), rate


def own_inputs(folder, messages, settings, **options):
    """The whole prompt through transformers' processor. It takes one frame rate, and all clips with sound or none."""
    whole = transformers.AutoProcessor.from_pretrained(folder)
    is_qwen3 = isinstance(whole, transformers.Qwen3OmniMoeProcessor)
    whole.feature_extractor = partial(_each_extracted_alone, whole.feature_extractor)
    turns = [{"role": message.role, "content": list(map(_entry, message.parts))} for message in messages]
    text = whole.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    parts = [part for message in messages for part in message.parts if not isinstance(part, str)]
    clips = [part for part in parts if part.kind == "video"]
    heard = [part if part.kind == "audio" else getattr(part, "sound", None) for part in parts]
    sounds = [sound.samples(16000) for sound in heard if sound]
    media = {"images": [part.load() for part in parts if part.kind == "image"] or None, "audio": sounds or None}
    has_sound = any(clip.sound for clip in clips)
    if clips:
        frames, rates = zip(*(sampled(clip, settings.video_frames, is_qwen3 and 13) for clip in clips), strict=True)
        media |= {"videos": list(frames), "fps": rates[0], "use_audio_in_video": has_sound}
    inputs = whole(text=text, **media, **options, add_special_tokens=False, return_tensors="pt")
    return {**inputs, "use_audio_in_video": has_sound}


def _entry(part):
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind}


MODELS = {
    "qwen2.5-omni": Tiny("Qwen2.5-Omni", "Qwen25Omni", partial(build, "Qwen2_5Omni"), MEDIA, own_inputs, own_model),
    "qwen3-omni": Tiny("Qwen3-Omni", "Qwen3Omni", partial(build, "Qwen3OmniMoe"), MEDIA, own_inputs, own_model),
}
