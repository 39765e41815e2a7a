"""Tiny random models with the real chat templates of four families, which are read from the installed TRL."""

import importlib.util
from functools import partial
from pathlib import Path

from omni.modules.families.text.given_template import write_template
from tests import models, tiny
from tests.published_omni import published_omni

TEMPLATES = ("nemotron", "qwen3.5", "qwen3-vl", "smolvlm")
FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")

_FILES = {"nemotron": "nemotron_3_nano", "qwen3.5": "qwen3_5_think", "qwen3-vl": "qwen3_vl", "smolvlm": "smolvlm"}
# As in the real tokenizers, these are added tokens that are not marked special.
_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")


def template_text(name):
    """One of `TEMPLATES`, or the stem of any of TRL's files."""
    return (FOLDER / f"{_FILES.get(name, name)}.jinja").read_text(encoding="utf-8")


def model_with(name, folder):
    """The path of a tiny model with this template: an Omni, a Qwen3-VL for both of Qwen's, or an Idefics."""
    folder = Path(folder)
    if name == "nemotron":
        published_omni(folder, tags=_TAGS[2:])
    elif name == "smolvlm":
        models.idefics(folder, partial(_tokenizer, "<end_of_utterance>", ()))
    else:
        tiny.BUILDERS["qwen3-vl"](folder, partial(_tokenizer, "<|im_end|>", _TAGS))
    write_template(template_text(name), folder)
    return str(folder)


def _tokenizer(end, tags, *special):
    """The ids of `models.tokenizer`, with another end token."""
    words = models.tokenizer(*special, "<|im_start|>", end=end)
    words.add_tokens(list(tags))
    return words
