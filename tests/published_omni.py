"""A tiny random Omni with the traits by which the published checkpoint differs from the builtin one.

The traits come from public descriptions of its files. The chat template is written after their account of what it
does. One trait is left out: the published `vision_config` names no sizes, and so means a tower of 650M parameters.
"""

import json

import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from omni.modules import build_tiny_omni
from omni.modules.families.nemotron import tiny
from omni.modules.families.nemotron.config import native_omni_config
from omni.modules.families.transformers_compat import checkpoint_tensors

STOP_IDS = [2, 11]
THINK_TAGS = ("<think>", "</think>")
FIRST_TOKENS = {0: "<unk>", 1: "<s>", 2: "</s>", 10: "<|im_start|>", 11: "<|im_end|>", 12: "<think>", 13: "</think>"}
FIRST_TOKENS |= {18: "<image>", 19: "<img>", 20: "</img>", 27: "<so_embedding>", 28: "<so_start>", 29: "<so_end>"}
ANSWER_WORDS = ["<answer>", "</answer>", "\\boxed{", "red", "green", "blue", "yellow"]
TEMPLATE = """
{%- macro flattened(content) -%}
  {%- if content is string -%}
    {{- content -}}
  {%- else -%}
    {%- set text = content | selectattr('type', 'eq', 'text') | map(attribute='text') | join -%}
    {%- set images = [] if '<image>' in text else content | selectattr('type', 'eq', 'image') | list -%}
    {%- for image in images -%}
      {{- '<image %d>' % loop.index if loop.length > 1 else '' -}}
      {{- '<image>' ~ ('\\n' if loop.last else ' ') -}}
    {%- endfor -%}
    {{- text -}}
  {%- endif -%}
{%- endmacro -%}
{%- set state = namespace(thinks=enable_thinking is not false) -%}
{%- if messages[0].role != 'system' -%}
  {{- '<|im_start|>system\\n<|im_end|>\\n' -}}
{%- endif -%}
{%- for message in messages -%}
  {%- set text = flattened(message.content) -%}
  {%- if message.role == 'user' -%}
    {%- if '/no_think' in text or '/think' in text -%}
      {%- set state.thinks = '/no_think' not in text -%}
    {%- endif -%}
    {%- set text = text | replace('/no_think', '') | replace('/think', '') | trim -%}
  {%- elif message.role == 'assistant' and '</think>' not in text -%}
    {%- set text = '<think></think>' ~ text -%}
  {%- endif -%}
  {{- '<|im_start|>' ~ message.role ~ '\\n' ~ text ~ '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|im_start|>assistant\\n<think>' ~ ('\\n' if state.thinks else '</think>') -}}
{%- endif -%}
"""


def published_omni(folder, special_think_tags=False, tags=()):
    """The descriptions do not settle whether <think> is a special token, so it can be either."""
    build_tiny_omni(folder, "released")  # for the label and the pointers to remote code
    tokenizer = _tokenizer(special_think_tags)
    tokenizer.add_tokens(list(tags))
    tokenizer.save_pretrained(folder)
    config = _config(json.loads((folder / "config.json").read_text()), tokenizer)
    processor = json.loads((folder / "preprocessor_config.json").read_text()) | {"max_model_len": 16384}
    del processor["processor_class"]
    generation = {"bos_token_id": 1, "eos_token_id": STOP_IDS, "pad_token_id": 0, "reasoning_budget": 16384}
    generation |= {"do_sample": True, "temperature": 0.6, "top_p": 0.95}
    for name, fields in (("config", config), ("preprocessor_config", processor), ("generation_config", generation)):
        (folder / f"{name}.json").write_text(json.dumps(fields))
    safetensors.torch.save_file(_weights(config, tokenizer), folder / "model.safetensors", {"format": "pt"})
    return folder


def _tokenizer(special_think_tags):
    first = [FIRST_TOKENS.get(index, f"<SPECIAL_{index}>") for index in range(32)]
    symbols = [*first, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    plain = [] if special_think_tags else list(THINK_TAGS)
    core.add_special_tokens([token for token in first if token not in plain])
    core.add_tokens([*plain, *ANSWER_WORDS])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="<|im_end|>", unk_token="<unk>", chat_template=TEMPLATE
    )


def _config(config, tokenizer):
    language = config["llm_config"]
    for section in (config, language):
        section["torch_dtype"] = section.pop("dtype")
        section["eos_token_id"] = 11
    config |= {"img_context_token_id": 18, "sound_context_token_id": 27}
    config |= {"video_context_token_id": 131081, "video_pruning_rate": 0.7}
    language |= {"vocab_size": len(tokenizer), "bos_token_id": 1, "pad_token_id": 0, "time_step_limit": [0.0, 1e30]}
    language["num_hidden_layers"] = len(language["hybrid_override_pattern"])
    config["vision_config"]["args"]["teachers"] = [{"name": f"teacher{index}"} for index in range(4)]
    return config


def _weights(config, tokenizer):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.NemotronH_Omni_Reasoning_V3(native_omni_config(config))
        tiny._randomize(model, tokenizer.convert_tokens_to_ids(["</think>", "<|im_end|>", "}", *ANSWER_WORDS]))
        stored = checkpoint_tensors(model, model.to(torch.bfloat16).state_dict())
        kept = {name: t.contiguous() for name, t in stored.items() if "layer_scale" not in name}
        del kept[next(name for name in kept if name.endswith("summary_idxs"))]
        normalisation = "vision_model.radio_model.input_conditioner"
        featurizer = "sound_encoder.encoder.feature_extractor.featurizer"
        return kept | {
            f"{normalisation}.norm_mean": torch.tensor(config["norm_mean"]).view(3, 1, 1),
            f"{normalisation}.norm_std": torch.tensor(config["norm_std"]).view(3, 1, 1),
            f"{featurizer}.fb": torch.rand(1, 128, 257),
            f"{featurizer}.window": torch.hann_window(400),
        }
