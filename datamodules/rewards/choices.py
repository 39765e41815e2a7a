"""Multiple choice: the options that a row offers."""

import re
import string
from collections.abc import Iterable, Mapping
from typing import Any

from omni.datamodules.rewards.literals import read_literal

_LABEL_KEYS = ("label", "key", "letter", "id")
_TEXT_KEYS = ("text", "value", "content", "option")
_OWN_LABEL = re.compile(r"(?<!\S)\(?([A-Za-z]) ?[.):]\s*")
_LETTERS_ALONE = re.compile(r"(?:[A-Z\W]|\bor\b|\band\b)*+")


def read_options(options: Any) -> dict[str, str]:
    """From each option's label to its text. Raises ValueError if they cannot be read.

    It takes a list of texts, a mapping, a list of mappings, ARC's two lists, any of those written as a text, lines
    such as `A. milk`, or bare letters. Options that have labels keep them, digits too. Others get A, B, C and so on.
    """
    if options is None:
        return {}
    if isinstance(options, str):
        return _from_text(options.strip())
    if isinstance(options, Mapping):
        return _from_mapping(options)
    if not isinstance(options, Iterable) or isinstance(options, bytes):
        raise ValueError(f"{options!r:.100} is not a list of options")
    items = list(options)
    if all(isinstance(item, Mapping) for item in items):
        entries = [_from_mapping(item) for item in items]
        merged = {label: text for entry in entries for label, text in entry.items()}
        if len(merged) < sum(map(len, entries)):
            raise ValueError(f"the options {items!r:.100} repeat a label")
        return merged
    return _from_list(items)


def _from_text(text: str) -> dict[str, str]:
    if text.startswith(("[", "{")):
        return read_options(read_literal(text))
    labels: list[re.Match[str]] = []
    for label in _OWN_LABEL.finditer(text):
        if string.ascii_uppercase.find(label[1].upper()) == len(labels):
            labels.append(label)
    if len(labels) > 1 and labels[0].start() == 0:
        ends = [label.start() for label in labels[1:]] + [len(text)]
        texts = (text[label.end() : end].strip().rstrip(",; ") for label, end in zip(labels, ends, strict=True))
        return dict(zip(string.ascii_uppercase, texts, strict=False))
    letters = re.findall("[A-Z]", text)
    if not _LETTERS_ALONE.fullmatch(text) or len(set(letters)) < len(letters):
        raise ValueError(f"{text!r:.100} is not a list of options")
    return dict.fromkeys(letters, "")


def _from_mapping(entry: Mapping[Any, Any]) -> dict[str, str]:
    fields = {str(key).lower(): value for key, value in entry.items()}
    labels: Any = next((fields[key] for key in _LABEL_KEYS if key in fields), None)
    texts: Any = next((fields[key] for key in _TEXT_KEYS if key in fields), None)
    pairs: Iterable[tuple[Any, Any]] = entry.items()
    if _is_collection(labels) and _is_collection(texts):
        pairs = zip(labels, texts, strict=True)
    elif labels is not None:
        pairs = [(labels, texts)]
    # Parquet gives every entry all the letters, with nulls.
    return {str(label).strip("(). ").upper(): _text(text) for label, text in pairs if text is not None}


def _from_list(items: list[Any]) -> dict[str, str]:
    if len(items) > len(string.ascii_uppercase):
        raise ValueError(f"there are {len(items)} options, and only 26 letters")
    pairs = zip(string.ascii_uppercase, items, strict=False)
    options = {letter: _text(item) for letter, item in pairs if item is not None}
    labels = {letter: _OWN_LABEL.match(text) for letter, text in options.items()}
    own = {letter: label.end() for letter, label in labels.items() if label and label[1].upper() == letter}
    return {letter: text[own[letter] :] for letter, text in options.items()} if len(own) == len(options) else options


def _text(option: Any) -> str:
    if isinstance(option, Mapping):
        raise ValueError(f"the option {option!r:.100} is not a text")
    return str(option).strip()


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)
