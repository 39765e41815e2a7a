"""`model.policy.chat_template` in the place of a model's own: what to tell of it, and how an export carries it."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omni.modules.common.files import write_whole
from omni.modules.settings.chat_template import OLDER_TEMPLATE_FILES, TEMPLATE_FILE

# How the special tokens of chat templates are spelt. Tags such as <think> are often meant as ordinary text.
_SPECIAL = re.compile(r"<[|\uff5c][^<>\s]+[|\uff5c]>|<(?:start|end)_of_\w+>|\[/?INST\]")

# Lines to put before a template. They leave no text, and vLLM sees from their loops that parts are welcome.
_PREAMBLE = """\
{#- Gives each turn its content in the form that the template below reads. -#}
{%- set converted = namespace(messages=[], content=none) -%}
{%- for message in messages -%}
  {%- set converted.content = none -%}
CONVERSION
  {%- set turn = message if converted.content is none else dict(message, content=converted.content) -%}
  {%- set converted.messages = converted.messages + [turn] -%}
{%- endfor -%}
{%- set messages = converted.messages %}
"""
_TO_PARTS = """\
  {%- if message['content'] is string -%}
    {%- set converted.content = [{'type': 'text', 'text': message['content']}] -%}
  {%- endif -%}"""
_TO_TEXT = """\
  {%- if message['content'] is iterable and message['content'] is not string and 'content' in message -%}
    {%- set marks = MARKS -%}
    {%- set converted.content = [] -%}
    {%- for part in message['content'] -%}
      {%- if part['type'] != 'text' and part['type'] not in marks -%}
        {{- raise_exception('This chat template takes no ' ~ part['type']) -}}
      {%- endif -%}
      {%- set converted.content = converted.content + [marks.get(part['type'], part['text'])] -%}
    {%- endfor -%}
    {%- set converted.content = converted.content | select | join(SEPARATOR) -%}
  {%- endif -%}"""


def also_for_texts(template: str) -> str:
    """A template that reads only lists of parts, made to take a turn that is a text too."""
    return _PREAMBLE.replace("CONVERSION", _TO_PARTS) + template


def also_for_parts(template: str, marks: Mapping[str, str], separator: str) -> str:
    """A template that reads only texts, made to take lists of parts too. `marks` stand for each kind of media."""
    conversion = _TO_TEXT.replace("SEPARATOR", json.dumps(separator))
    conversion = conversion.replace("MARKS", json.dumps(marks, ensure_ascii=False))
    return _PREAMBLE.replace("CONVERSION", conversion) + template


def missing_tokens(frame: str, tokenizer: Any) -> list[str]:
    """What looks like a special token in a template's own text, but is none to this tokenizer."""
    vocabulary = tokenizer.get_vocab()
    return [token for token in dict.fromkeys(_SPECIAL.findall(frame)) if token not in vocabulary]


def write_template(text: str, folder: Path) -> None:
    """Make this the only chat template of a model folder."""
    write_whole(folder / TEMPLATE_FILE, text)
    for file in (folder / name for name in OLDER_TEMPLATE_FILES):
        fields = json.loads(file.read_bytes()) if file.is_file() else {}
        if fields.pop("chat_template", None) is None:
            continue
        if fields:
            write_whole(file, json.dumps(fields, indent=2) + "\n")
        else:
            file.unlink()
