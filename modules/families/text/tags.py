"""What the spelling of a tag says about it, and how channels are rewritten as the tags that rewards read."""

import re
from collections.abc import Iterator

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|◁[^◁▷\s]+▷")
_NAMED_TAG = re.compile(r"<[|/]*[\w:]+\|?>|\[/?[A-Z_]+\]|◁/?\w+▷")  # not a link, a path or a tag with a value
_WORD = re.compile(r"[^\W\d_]+")
_OPENING_WORDS = {"begin", "start", "open"}
_CLOSING_WORDS = {"end", "close"}

_THINKING = re.compile(r"think|thought|reason|analysis|scratch", re.IGNORECASE)
_ANSWER = re.compile(r"answer|solution|box", re.IGNORECASE)
# The words of tokens that say who speaks, that end or pad a text, or that enclose media.
_CONTROL_WORDS = {
    *("system", "developer", "user", "human", "assistant", "ai", "bot", "chatbot", "model", "observation"),
    *("turn", "im", "sep", "header", "id", "role", "utterance", "sentence", "endoftext", "startoftext"),
    *("bos", "eos", "eot", "eom", "unk", "image", "img", "vision", "video", "audio"),
}
_FILLER_WORDS = {"reserved", "unused", "special", "extra", "placeholder", "place", "holder", "dummy", "token", "id"}

# gpt-oss and its like write a series of messages, each with a header that names its channel or whom it is for.
HARMONY_TOKENS = ("<|channel|>", "<|message|>", "<|start|>", "<|end|>")
_RECIPIENT = r" to=[^<\s]+(?=<)"
_CHANNEL = r"<\|channel\|>[^<]*(?:<\|constrain\|>[^<]*)?"
_HARMONY_HEADER = re.compile(
    rf"(?:<\|end\|>)?(?:<\|start\|>assistant)?((?:{_RECIPIENT})?{_CHANNEL}|{_RECIPIENT})(?:<\|message\|>|\Z)"
)
_HARMONY_REPLY = re.compile(r"<\|channel\|>final| to=user\b")
_HARMONY_CALL = re.compile(r" to=(?!user\b|self\b)")
_HARMONY_DELIMITER = re.compile(r"<\|start\|>(?:assistant)?|<\|(?:channel|message|end)\|>")
# Gemma 4 has one channel, for thinking.
THOUGHT_CHANNEL_TOKENS = ("<|channel>", "<channel|>")
_OPENS_THOUGHT_CHANNEL = re.compile(r"<\|channel>(?:thought\b)?")
_OPENED_CHANNEL = re.compile(r"(?:<\|channel\|>analysis<\|message\|>|<\|channel>(?:thought)?)\Z")

_CLOSES_THINKING = re.compile(r"(?:</think>|<channel\|>)\s*")  # the tags at which templates cut a reply
_LONGEST_TAG = 80


def is_tag(text: str) -> bool:
    """Whether a text is a name in brackets, as an added token that is a word or a run of spaces is not."""
    return _TAG.fullmatch(text) is not None


def marks_thinking_or_answer(tag: str) -> bool:
    """Whether a tag opens or closes the thinking or the answer, as [THINK], </seed:think> and <|end_of_box|> do."""
    return tag in THOUGHT_CHANNEL_TOKENS or bool(_THINKING.search(tag) or _ANSWER.search(tag))


def all_tags(text: str) -> list[str]:
    return _TAG.findall(text)


def thinking_tags(text: str, start: int, end: int) -> Iterator[re.Match[str]]:
    """The tags in a stretch of a text that open or close thinking."""
    return (tag for tag in _NAMED_TAG.finditer(text, start, end) if _THINKING.search(tag[0]))


def thinking_pair_at_end(prompt: str) -> tuple[str, str] | None:
    """The opening and the closing tag, if `prompt` ends with either of a pair such as <think> and </think>."""
    ending = prompt.rstrip()[-_LONGEST_TAG:]
    tag = next((tag[0] for tag in thinking_tags(ending, 0, len(ending)) if tag.end() == len(ending)), None)
    if tag is None or "|" in tag:
        return None
    opening = tag.replace("/", "")
    return opening, f"{opening[0]}/{opening[1:]}"


def thinking_at_start(reply: str) -> str:
    """A reply up to where its answer begins, if it closes its thinking. Else nothing."""
    closing = _CLOSES_THINKING.search(reply)
    return reply[: closing.end()] if closing else ""


def drops_thinking(written: str, reply: str) -> bool:
    """Whether a template that has `written` a reply has left out its thinking."""
    thinking = thinking_at_start(reply)
    thought = _TAG.sub("", channels_as_thinking(thinking)).strip()
    answer = reply.removeprefix(thinking)
    return bool(thought) and not thinking_at_start(written) and written.count(thought) <= answer.count(thought)


def ends_in_thinking(text: str) -> bool:
    """Whether the last of a text's tags for thinking opens it."""
    found = list(thinking_tags(text, 0, len(text)))
    return bool(found) and not is_closing(found[-1][0])


def names_control(tag: str) -> bool:
    """Whether a tag is named after a role, the bounds of a turn, padding or media."""
    words = subject(tag)
    bounds_text = words == ("text",) and "of" in _words(tag)
    return bounds_text or "pad" in words or (bool(words) and _CONTROL_WORDS.issuperset(words))


def is_unnamed(tag: str) -> bool:
    """Whether a tag only holds a place in the vocabulary, as <SPECIAL_3> and <unused7> do."""
    return all(word in _FILLER_WORDS or (len(word) == 1 and word.isascii()) for word in _words(tag))


def subject(tag: str) -> tuple[str, ...]:
    """What an opening tag has in common with its closing one."""
    return tuple(word for word in _words(tag) if word not in {*_OPENING_WORDS, *_CLOSING_WORDS, "of"})


def is_closing(tag: str) -> bool:
    return "/" in tag or not _CLOSING_WORDS.isdisjoint(_words(tag)) or (tag.endswith("|>") and tag[1] != "|")


def opened_tag(prompt: str, response: str = "") -> str:
    """A tag that ends the prompt and that the response is meant to close, such as <think>. It counts as part of it.

    A tag that is not named after thinking or an answer counts only if `response` does close it.
    """
    ending = prompt.rstrip()[-_LONGEST_TAG:]
    if _OPENED_CHANNEL.search(ending):
        return "<think>"
    tag = next((match[0] for match in _TAG.finditer(ending) if match.end() == len(ending)), "")
    if not tag or is_closing(tag) or names_control(tag):
        return ""
    is_closed = any(is_closing(other) and subject(other) == subject(tag) for other in _TAG.findall(response))
    # Some templates name the assistant's role <|answer|>.
    opens_answer = _ANSWER.search(tag) and ("|" not in tag or _OPENING_WORDS.intersection(_words(tag)))
    return tag if is_closed or opens_answer or _THINKING.search(tag) else ""


def channels_as_thinking(response: str) -> str:
    """A response in channels as `<think>analysis</think>reply`. The call of a tool stays as it was written."""
    response = _OPENS_THOUGHT_CHANNEL.sub("<think>", response).replace("<channel|>", "</think>")
    first, *rest = _HARMONY_HEADER.split(response)
    pieces = [_HARMONY_DELIMITER.sub("", first)]
    is_thinking = first.startswith("<think>") and "</think>" not in first
    for header, body in zip(rest[::2], rest[1::2], strict=True):
        is_call = _HARMONY_CALL.search(header)
        thinks = not is_call and not _HARMONY_REPLY.match(header)
        if thinks:
            pieces.append("\n" if is_thinking else "<think>")
        elif is_thinking:
            pieces.append("</think>")
        if is_call:
            pieces.append(f"{header.lstrip()}<|message|>")
        pieces.append(_HARMONY_DELIMITER.sub("", body))
        is_thinking = thinks
    return "".join(pieces)


def _words(tag: str) -> list[str]:
    return _WORD.findall(tag.lower())
