"""Which of a tokenizer's own tokens control a conversation, and which belong to what is said in it."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any

from omni.modules.families.text import tags


class SpecialTokens:
    """Sorts the tokens that are no ordinary text. A tokenizer's `special` flag alone does not tell them apart.

    Attributes:
        control: Those that start, end or pad a text or a turn, name a role, stand for media, or have no meaning yet.
            They are no part of a response. Any other token is, whatever its spelling.
        markup: Those of the others that a prompt may name: tags for thinking, answers and calls, and any pair.
        special: Those that the tokenizer marks as special.
        tags: All that are special, or added and spelt like a tag.
    """

    def __init__(self, tokenizer: Any, frame: Collection[int], reserved: Collection[int]) -> None:
        """`frame` is what the chat template writes around the turns, and `reserved` the stop and media tokens."""
        self._tokenizer = tokenizer
        self._vocabulary = frozenset(tokenizer.get_vocab().values())
        self.special = special_ids(tokenizer)
        spellings = tag_tokens(tokenizer)
        self.tags = set(spellings)
        closed = {tags.subject(text) for text in spellings.values() if tags.is_closing(text)}
        opened = {tags.subject(text) for text in spellings.values() if not tags.is_closing(text)}
        pairs = (closed & opened) - {(), ("s",)}  # <s> and </s> bound a text

        named = (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id)
        self.control = {token for token in (*named, *reserved) if token is not None}
        self.markup = set()
        for token, text in spellings.items():
            if token in self.control:
                continue
            if tags.marks_thinking_or_answer(text) or "call" in tags.subject(text):  # a template may ask for these
                self.markup.add(token)
            elif token in frame or (token in self.special and tags.names_control(text)):
                self.control.add(token)
            elif tags.subject(text) in pairs:
                self.markup.add(token)
            elif token in self.special and tags.is_unnamed(text):
                self.control.add(token)

        ids = {text: token for token, text in spellings.items()}
        has_harmony = "<|message|>" in ids
        self._has_channels = has_harmony or "<|channel>" in ids
        delimiters = {ids[text] for text in tags.HARMONY_TOKENS if has_harmony and text in ids}
        self._hidden = self.control - delimiters

    def is_known(self, token: int) -> bool:
        """Whether the tokenizer has this row of the model's head."""
        return token in self._vocabulary

    def written_text(self, ids: Iterable[int]) -> str:
        """A stretch of a response as the model wrote it, with all its special tokens. Stop strings are found in it."""
        lead, length = self._lead
        known = [*lead, *filter(self._vocabulary.__contains__, ids)]
        return self._tokenizer.decode(known, clean_up_tokenization_spaces=False)[length:]

    def response_text(self, ids: Sequence[int], prompt: str = "") -> str:
        """A response as graders read it. A model's head may have more rows than its tokenizer has tokens."""
        text = self._tokenizer.decode(
            [token for token in ids if token in self._vocabulary and token not in self._hidden]
        )
        text = tags.opened_tag(prompt, text) + text
        return tags.channels_as_thinking(text) if self._has_channels else text

    @cached_property
    def _lead(self) -> tuple[list[int], int]:
        """A word's tokens and length. Some tokenizers drop the space that a text begins with, but not after this."""
        ids = self._tokenizer.encode("a", add_special_tokens=False)
        return ids, len(self._tokenizer.decode(ids))


def special_ids(tokenizer: Any) -> set[int]:
    """The tokens that the tokenizer marks as special, in either of its two ways."""
    marked = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    return marked | set(tokenizer.all_special_ids)


def tag_tokens(tokenizer: Any) -> dict[int, str]:
    """The tokens that are no ordinary text, by id: the special ones, and added ones that are spelt like a tag."""
    added = {token: entry.content for token, entry in tokenizer.added_tokens_decoder.items()}
    ids = special_ids(tokenizer) | {token for token, text in added.items() if tags.is_tag(text)}
    spellings = {token: added.get(token) or tokenizer.convert_ids_to_tokens(token) for token in ids}
    return {token: text for token, text in spellings.items() if text and text.strip()}
