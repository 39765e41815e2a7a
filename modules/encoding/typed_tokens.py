"""Keeps special tokens that are typed in a row as text, so that a row can neither end its turn nor pose as media.

Such a token is broken by a mark after its first character. The chat template passes the mark on like any text, and the
tokenizer no longer recognises the token. It then drops the mark, and encodes the characters as it does all others.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from omni.modules.errors import require
from omni.modules.families.family import Family
from omni.modules.families.text import tags
from omni.modules.families.text.special_tokens import tag_tokens
from omni.modules.types.prompts import MediaPart, Message, ToolCall

# Digits pass unchanged through whatever a template does with a text: JSON, `repr`, upper case.
_MARK = "80461937520846173950281746"
_SURROGATE = re.compile("[\ud800-\udfff]")


class TypedTokens:
    """Marks the special tokens in a row's texts, and tokenizes what the chat template has made of those."""

    def __init__(self, family: Family) -> None:
        self._family = family
        tokens = family.special_tokens
        # A token without an embedding could not be read at all.
        size = getattr(family.config.get_text_config(), "vocab_size", None)
        unreadable = {token for token in family.tokenizer.added_tokens_decoder if size and token >= size}
        # The assistant may be taught every token that reaches a grader.
        self._in_replies = self._finder(tokens.control | unreadable)
        self._in_prompts = self._finder(tokens.control | unreadable | (tokens.special - tokens.markup))
        # A tool's text may hold no tag at all: it could close its own frame, or pose as thinking or as a call.
        self._in_results = self._finder(tokens.control | unreadable | tokens.special | tokens.tags)
        # So it is with what an environment says, but that a game may ask for thinking or an answer in their tags.
        spellings = tag_tokens(family.tokenizer).items()
        asked_for = {token for token, text in spellings if tags.marks_thinking_or_answer(text)} & tokens.markup
        self._in_observations = self._finder(tokens.control | unreadable | ((tokens.special | tokens.tags) - asked_for))
        self._spellable: set[str] = set()

    def marked(self, message: Message, is_result: bool = False) -> Message:
        """The message with its special tokens broken. A token may begin in one part and end in the next.

        A `tool` message is a result in any case. A `user` message is one if it comes from an environment.
        """
        is_result = is_result or message.role == "tool"
        if is_result:
            message = self._mended(message)
        if message.calls:
            message = replace(message, calls=tuple(self._marked_call(call, self._in_replies) for call in message.calls))
        of_user = self._in_observations if is_result else self._in_prompts
        finder = {"assistant": self._in_replies, "tool": self._in_results}.get(message.role, of_user)
        text = "".join(part for part in message.parts if isinstance(part, str))
        places = self._places(text, finder)
        if not places and is_result and any(finder.occurrences(self._normalized(text))):
            places = [len(text) - len(text.lstrip()) + 1]  # any mark calls the speller, which takes no look-alikes
        if not places:
            return message
        parts: list[str | MediaPart] = []
        start = 0
        for part in message.parts:
            if isinstance(part, str):
                parts.append(_broken(part, [place - start for place in places if 0 < place - start <= len(part)]))
                start += len(part)
            else:
                parts.append(part)
        return replace(message, parts=tuple(parts))

    def marked_value(self, value: Any) -> Any:
        """The same for an argument of the chat template, with all texts that it holds."""
        return self._marked_value(value, self._in_prompts)

    def marked_echo(self, call: ToolCall, with_arguments: bool) -> ToolCall:
        """A call of the model's, for a template that repeats its name or its arguments beside the result."""
        name = _SURROGATE.sub("\ufffd", call.name) or "unknown"
        return self._marked_call(ToolCall(name, call.arguments if with_arguments else {}), self._in_results)

    def _mended(self, message: Message) -> Message:
        """The message without halves of characters, which no tokenizer takes. A tool may have cut its text anywhere."""
        parts = (_SURROGATE.sub("\ufffd", part) if isinstance(part, str) else part for part in message.parts)
        return replace(message, parts=tuple(parts))

    def tokenize(self, text: str) -> list[int]:
        if _MARK not in text:
            return self._family.tokenize(text)
        if self._speller is None:
            return [token for piece in text.split(_MARK) for token in self._family.tokenize(piece)]
        return self._speller.encode(text, add_special_tokens=False).ids

    def _normalized(self, text: str) -> str:
        """As the tokenizer may see it before it looks for its tokens, say with wide brackets made narrow."""
        normalizer = getattr(getattr(self._family.tokenizer, "backend_tokenizer", None), "normalizer", None)
        return "" if normalizer is None else normalizer.normalize_str(text)

    def _marked_call(self, call: ToolCall, finder: "_Finder") -> ToolCall:
        return ToolCall(self._marked_value(call.name, self._in_results), self._marked_value(call.arguments, finder))

    def _marked_value(self, value: Any, finder: "_Finder") -> Any:
        if isinstance(value, str):
            return _broken(value, self._places(value, finder))
        if isinstance(value, Mapping):
            return {self._marked_value(key, finder): self._marked_value(item, finder) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._marked_value(item, finder) for item in value]
        return value

    @cached_property
    def _speller(self) -> Tokenizer | None:
        """A copy of the tokenizer that drops marks once it has picked out its own tokens. None for one in Python."""
        backend = getattr(self._family.tokenizer, "backend_tokenizer", None)
        if backend is None:
            return None
        fields = json.loads(backend.to_str())
        for token in fields["added_tokens"]:
            if token["content"] in self._in_results.tokens:
                token["normalized"] = False  # or it would be looked for after the marks are gone
        drop_marks = {"type": "Replace", "pattern": {"String": _MARK}, "content": ""}
        normalizer = {"type": "Sequence", "normalizers": [drop_marks, *filter(None, [fields["normalizer"]])]}
        return Tokenizer.from_str(json.dumps(fields | {"normalizer": normalizer, "truncation": None, "padding": None}))

    def _finder(self, ids: Collection[int]) -> "_Finder":
        family = self._family
        placeholders = (family.image_placeholder, family.video_placeholder, family.audio_placeholder)
        texts = (*family.tokenizer.convert_ids_to_tokens(list(ids)), *placeholders)
        return _Finder({text for text in texts if text and text.strip()})

    def _places(self, text: str, finder: "_Finder") -> list[int]:
        """Where in `text` marks belong."""
        places = []
        for start, token in finder.occurrences(text):
            self._check_spellable(token)
            places.append(start + 1)
        return places

    def _check_spellable(self, token: str) -> None:
        if token in self._spellable:
            return
        tokenizer = self._family.tokenizer
        ids = self.tokenize(_broken(token, [start + 1 for start, _ in self._in_results.occurrences(token)]))
        require(
            ids and self._in_results.tokens.isdisjoint(tokenizer.convert_ids_to_tokens(ids)),
            f"its text contains {token}, a special token that the tokenizer of {self._family.path} cannot spell as "
            "text. Remove it from the row.",
        )
        self._spellable.add(token)


def unmarked(text: str) -> str:
    """A rendered conversation as people read it."""
    return text.replace(_MARK, "")


class _Finder:
    """Finds any of thousands of tokens in a text, also where they overlap. Most of them begin alike."""

    def __init__(self, tokens: set[str]) -> None:
        self.tokens = tokens
        self._lengths = sorted({len(token) for token in tokens})
        starts = {f"{re.escape(token[0])}(?={re.escape(token[1:4])})" for token in tokens}
        self._starts = re.compile("|".join(sorted(starts)) or "(?!)")

    def occurrences(self, text: str) -> Iterator[tuple[int, str]]:
        """Each token in `text`, after its index."""
        for match in self._starts.finditer(text):
            candidates = (text[match.start() : match.start() + length] for length in self._lengths)
            if token := next((candidate for candidate in candidates if candidate in self.tokens), None):
                yield match.start(), token


def _broken(text: str, places: list[int]) -> str:
    return _MARK.join(text[start:end] for start, end in zip([0, *places], [*places, len(text)], strict=True))
