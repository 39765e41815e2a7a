"""NVIDIA's Nemotron models. Their processor is vLLM's, since transformers has none for V2 and cuts sounds otherwise."""

import json
from pathlib import Path
from types import SimpleNamespace

import safetensors.torch
import torch
import transformers

from omni.modules import PolicySettings
from omni.modules.engines import vllm_compat
from omni.modules.families.loading import matching_family
from omni.modules.types.prompts import media_parts
from tests import models
from tests.recordings import as_vllm_takes
from tests.tiny.general import auto_inputs
from tests.tiny.model import MEDIA, Tiny

_MARKS = {"image": "<image>", "video": "<video>", "audio": "<so_embedding>"}


def vllm_processor(folder):
    """What `vllm serve` builds from the folder's config.json."""
    vllm_compat.prepare_environment(on_cpu=True)
    from vllm.transformers_utils.processors.nano_nemotron_vl import NanoNemotronVLProcessor

    fields = _fields(folder)
    fields |= {"vision_config": SimpleNamespace(**fields["vision_config"]), "dtype": torch.float32}
    if "sound_config" in fields:
        fields["sound_config"] = transformers.PreTrainedConfig(**fields["sound_config"])
    config = SimpleNamespace(**fields)
    process = NanoNemotronVLProcessor(config, _tokenizer(folder), max_model_len=8192, video_token="<image>")
    return torch.compiler.set_stance("force_eager")(process.__call__)


def _fields(folder):
    return json.loads(Path(folder, "config.json").read_text())


def _config(folder):
    """The published folders name code of their own, so the config is translated for transformers' classes."""
    fields = _fields(folder) | {"video_pruning_rate": 0.0}
    return matching_family(fields).load_config(folder, fields, PolicySettings())


def _tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder, config=_config(folder))


def _as_served(model):
    """transformers clamps Mamba's time step while it reads a prompt, and vLLM never does."""
    for module in model.modules():
        if hasattr(module, "time_step_limit"):
            module.time_step_limit = (0.0, float("inf"))
    return model


def _omni_model(folder):
    model_class = transformers.NemotronH_Omni_Reasoning_V3
    model = _as_served(model_class.from_pretrained(folder, config=_config(folder), dtype=torch.float32))
    see = model.get_video_features
    hear = model.get_audio_features

    def video_features(*arguments, **options):
        """The forward pass of transformers 5.19 wants a tuple, which its own method does not give."""
        return SimpleNamespace(pooler_output=(see(*arguments, **options).pooler_output,))

    def audio_features(spectra, masks):
        """Without padding, for which transformers counts a token that vLLM does not."""
        sounds = [hear(spectrum[None, mask]).pooler_output for spectrum, mask in zip(spectra, masks, strict=True)]
        return SimpleNamespace(pooler_output=torch.cat(sounds))

    model.get_video_features = video_features
    model.get_audio_features = audio_features
    return model


def _text_model(folder):
    return _as_served(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))


def _remote_model(folder):
    """Not `from_pretrained`, which leaves the buffers of such code uninitialised."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=True)
    safetensors.torch.load_model(model, Path(folder, "model.safetensors"))
    return model


def _ids_alone(folder, messages, settings):
    return {"input_ids": auto_inputs(folder, messages, settings)["input_ids"]}


def _omni_inputs(folder, messages, settings):
    (message,) = messages
    lines = []
    for part in message.parts:
        track = _MARKS["audio"] if getattr(part, "sound", None) else ""
        lines.append(part if isinstance(part, str) else _MARKS[part.kind] + track)
    parts = list(media_parts(messages))
    turns = [{"role": "user", "content": ("\n" if parts else "").join(lines)}]
    text = _tokenizer(folder).apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    if images := [part.load() for part in parts if part.kind == "image"]:
        return _image_inputs(folder, text, images)
    output = vllm_processor(folder)(
        text,
        videos=[as_vllm_takes(part, list(range(part.timing()[0]))) for part in parts if part.kind == "video"],
        audios=[part.samples(16000) for part in parts if part.kind == "audio"],
    )
    inputs = {"input_ids": torch.tensor(output["input_ids"])}
    if "pixel_values_flat_video" in output:
        inputs["pixel_values_videos"] = output["pixel_values_flat_video"]
    if "input_audio_features" in output:
        inputs["input_features"] = output["input_audio_features"]
        inputs["input_features_mask"] = output["feature_attention_mask"]
    return inputs


def _image_inputs(folder, text, images):
    """vLLM expands each placeholder by itself. transformers takes the patches of all images or tiles in one list."""
    tokenizer = _tokenizer(folder)
    outputs = [vllm_processor(folder)("<image>", images=[image]) for image in images]
    first, *rest = text.split("<image>")
    expanded = [tokenizer.decode(output["input_ids"][0]) + after for output, after in zip(outputs, rest, strict=True)]
    tiles = [tile for output in outputs for tile in output["pixel_values_flat"]]
    grids = [tile.unfold(1, 16, 16).unfold(2, 16, 16).permute(1, 2, 0, 3, 4) for tile in tiles]
    return {
        "input_ids": tokenizer(first + "".join(expanded), add_special_tokens=False, return_tensors="pt").input_ids,
        "pixel_values": torch.cat([grid.reshape(-1, 3 * 16 * 16) for grid in grids]),
        "image_grid_hw": torch.tensor([grid.shape[:2] for grid in grids]),
    }


def _omni(title, family, kind, media, **more):
    return Tiny(title, family, models.BUILDERS[kind], media, _omni_inputs, _omni_model, **more)


_NO_VIDEO = "transformers' classes take no video for this tower. Another test compares its frames with vLLM's."
MODELS = {
    "omni": _omni("Nemotron Omni", "Omni", "omni", MEDIA),
    "v2-moe": _omni("Nemotron Nano VL V2, with experts", "OmniV2", "v2-moe", MEDIA),
    "v2-dense": _omni(
        "Nemotron Nano VL V2, dense",
        "TiledV2",
        "v2-dense",
        MEDIA[:3],
        gaps={"forward: video": _NO_VIDEO, "export: video": _NO_VIDEO},
    ),
    "nemotron-h": Tiny("Nemotron-H", "NemotronH", models.nemotron_h, own_model=_text_model),
    "decilm": Tiny(
        "Llama-Nemotron",
        "LlamaNemotron",
        models.decilm,
        own_inputs=_ids_alone,
        own_model=_remote_model,
        settings={"trust_remote_code": True},
        gaps={
            "shared prompt": "Its layers are the checkpoint's own code, which cannot take packed samples.",
            "vLLM": "The tiny model only imitates that code, and lacks the block layout that vLLM reads.",
        },
    ),
}
