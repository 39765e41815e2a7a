"""Models that need no family of their own, and SmolVLM2."""

import transformers
from transformers.video_utils import VideoMetadata

from omni.modules.types.prompts import media_parts
from tests import models
from tests.recordings import as_vllm_takes
from tests.tiny.model import Tiny


def turns_of(messages):
    """In the form that transformers' chat templates take for media."""

    def entry(part):
        return {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind}

    return [{"role": message.role, "content": [*map(entry, message.parts)]} for message in messages]


def auto_inputs(folder, messages, settings):
    """For texts and images, by the chat template and the processor as the Auto classes load them."""
    options = {"trust_remote_code": settings.trust_remote_code, **settings.processor_kwargs}
    processor = transformers.AutoProcessor.from_pretrained(folder, **options)
    images = [part.load() for part in media_parts(messages)]
    turns = turns_of(messages)
    if isinstance(processor, transformers.PreTrainedTokenizerBase):
        turns = [{"role": message.role, "content": "".join(message.parts)} for message in messages]
    text = processor.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    media = {"images": images} if images else {}
    return processor(text=text, **media, add_special_tokens=False, return_tensors="pt")


def _smolvlm2_inputs(folder, messages, settings):
    clips = [part for part in media_parts(messages) if part.kind == "video"]
    if not clips:
        return auto_inputs(folder, messages, settings)
    (clip,) = clips
    count, fps = clip.timing()
    processor = transformers.AutoProcessor.from_pretrained(folder)
    return processor(
        text=processor.apply_chat_template(turns_of(messages), tokenize=False, add_generation_prompt=True),
        videos=[[as_vllm_takes(clip, range(count))[0]]],
        video_metadata=[VideoMetadata(count, fps=fps, duration=count / fps, frames_indices=list(range(count)))],
        add_special_tokens=False,
        return_tensors="pt",
    )


def _glm4v(folder):
    words = models.tokenizer("<|begin_of_image|>", "<|end_of_image|>", "<|image|>", "<|video|>")
    words.add_tokens(["<|begin_of_video|>", "<|end_of_video|>"], special_tokens=True)
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 3, 3]}
    config = transformers.Glm4vConfig(
        text_config={**models.TEXT, "vocab_size": len(words), "eos_token_id": 256, "rope_parameters": rope},
        vision_config={"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": 64}
        | {"image_size": 64, "patch_size": 16},
        image_start_token_id=257,
        image_end_token_id=258,
        image_token_id=259,
        video_token_id=260,
        video_start_token_id=261,
        video_end_token_id=262,
    )
    sizes = {"patch_size": 16, "size": {"shortest_edge": 2 * 32 * 32, "longest_edge": 2 * 128 * 128}}
    processor = transformers.Glm4vProcessor(
        transformers.Glm4vImageProcessor(**sizes),
        words,
        transformers.Glm4vVideoProcessor(**sizes),
        chat_template=models.template("<|begin_of_image|><|image|><|end_of_image|>"),
    )
    return models.save(folder, transformers.Glm4vForConditionalGeneration, config, processor)


IMAGES = ("text", "image")
MODELS = {
    "smolvlm2": Tiny(
        "SmolVLM2",
        "SmolVLM2",
        models.smolvlm2,
        (*IMAGES, "video"),
        own_inputs=_smolvlm2_inputs,
    ),
    "glm4v": Tiny("Other models with positions on several axes: GLM-4V", "MultiAxis", _glm4v, IMAGES),
    "idefics": Tiny("Other image-text models: SmolVLM, Idefics3", "VisionLanguage", models.idefics, IMAGES),
    "llava": Tiny("LLaVA", "VisionLanguage", models.llava, IMAGES),
    "llama": Tiny("Other text models: Llama", "Family", models.BUILDERS["llama"]),
    "granite": Tiny("With scaled logits: Granite", "Family", models.BUILDERS["granite"]),
}
