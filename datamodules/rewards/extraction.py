"""Finding the answer that a reply states. All rewards, and the references too, are read by this one rule.

The first of these forms that the reply has decides, and of several in one form the last:
answer tags, a box, `#### N`, and "Answer: X" or "The answer is X".
"""

import re
from typing import Literal, NamedTuple

from omni.datamodules.rewards.markup import last_block, last_boxes, unwrapped

Form = Literal["tags", "box", "hashes", "label", "sentence"]

_MAX_NESTING = 4
_ANSWER_TAG = re.compile(r"<(/?)answer>|\[(/?)answer\]", re.IGNORECASE)
_JSON_FIELD = re.compile(r'(?:\{\s*+|\A[^{]*?)"answer": ?(?:"([^"\n]++)"|(-?[\d.]++))\s*+(?:\}|\Z)')
_HASHES = re.compile(r"(?<!#)####(?!#)(.*)")
_NUMBER_ALONE = re.compile(r"\W*+\d[\d\W]*+")
_ANNOUNCEMENT = re.compile(
    r"""
    (?P<sentence>
        \b(?:answer(?:\ (?:to|for)\ [^.:\n]{1,80}?)? | (?:correct|right|best)\ (?:option|choice))
        \**+\ (?:is|are|(?:would|should|must)\ be)\b(?:\ ?:)?
        | 答案[是为為]:? | 故[选選]
    )
    | (?:\banswers? | \bcorrect\ (?:option|choice) | 答案) \**+\ ?[:\N{FULLWIDTH COLON}]
    | ^\**+(?:final\ )?answer\**+\ -(?=\ [^\d\s])
    | ^[#*\ ]*+(?:final\ )?answer[*\ ]*+$  # a heading
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_FIRST_LINE = re.compile(r"(?:\\\[.*?\\\]|\$\$.*?\$\$)?[^\n]*", re.DOTALL)  # displayed maths may have several
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[.!?]\*\*)\s+|(?<=\N{IDEOGRAPHIC FULL STOP})|\n")
_JUSTIFICATION = re.compile(r"(?:,? \(?(?:because|since)|, (?:as|which))\b")
_SECOND_THOUGHT = re.compile(r"or(?: \S+){1,2}\Z|(?:(?:but )?wait|actually),? no\b", re.IGNORECASE)


class Statement(NamedTuple):
    """An answer that a text marks as its final one."""

    text: str
    form: Form  # the outermost, if several are nested
    following: str = ""  # the lines after an announcement

    def introduces_working(self) -> bool:
        """Whether numbers follow. "Answer:" may stand before the working, whose result is in its last line."""
        return re.search(r"\d", self.following) is not None

    def is_withdrawn(self) -> bool:
        """Whether the next sentence takes an announcement back, or offers another answer."""
        if self.form in ("tags", "box"):
            return False
        _, *later = sentences(f"{self.text}\n{self.following}")
        return bool(later and _SECOND_THOUGHT.match(later[0]))

    def readings(self) -> list[str]:
        """The text, and for an announcement also its beginning: nothing marks where that answer ends."""
        if self.form in ("tags", "box"):
            return [self.text]
        first = _JUSTIFICATION.split(sentences(self.text)[0])[0]
        return list(dict.fromkeys([self.text, bare(first) or self.text]))


def stated_answer(reply: str) -> Statement | None:
    """The answer in the first form that the reply has, without the forms nested in that one."""
    statement = _outermost(reply)
    return statement and statement._replace(text=innermost(statement.text))


def innermost(text: str) -> str:
    """The answer itself, from the inside of a form that may hold further ones."""
    for _ in range(_MAX_NESTING):
        if (statement := _outermost(text)) is None:
            break
        text = statement.text
    return bare(text)


def tagged_answer(reply: str, tag: str) -> str:
    """The answer in the last block with this tag. Empty if there is none."""
    return innermost(last_block(reply, tag) or "")


def without_sentences(reply: str) -> str:
    """The reply without the rest of each line from "answer is" on."""
    return "\n".join(_before_sentence(line) for line in reply.splitlines())


def bare(text: str) -> str:
    """The text without its wrappers and its full stop, whichever is inside the other."""
    for _ in range(2):
        text = unwrapped(text)
        if (
            len(text) > 1
            and text.endswith((".", "\N{IDEOGRAPHIC FULL STOP}"))
            and not text.endswith(("..", "\\right."))
        ):
            text = text[:-1]
    return unwrapped(text)


def sentences(text: str) -> list[str]:
    """The sentences and lines of a text, and at least one."""
    pieces = (piece.strip() for piece in _SENTENCE_END.split(text))
    return [piece for piece in pieces if piece] or [""]


def _before_sentence(line: str) -> str:
    return next((line[: match.start()] for match in _ANNOUNCEMENT.finditer(line) if match["sentence"]), line)


def _outermost(text: str) -> Statement | None:
    if block := (last_block(_ANSWER_TAG.sub(r"<\1\2answer>", text), "answer") or "").strip():
        return Statement(block, "tags")
    if boxes := [box.strip() for box in last_boxes(text) if box.strip()]:
        return Statement(", ".join(dict.fromkeys(boxes)), "box")
    return _after_hashes(text) or _announced(text) or _in_json(text)


def _in_json(text: str) -> Statement | None:
    """From {"answer": "B"}. With further fields, the whole object may be the answer."""
    fields = _JSON_FIELD.findall(text)
    return Statement("".join(fields[-1]), "label") if fields else None


def _after_hashes(text: str) -> Statement | None:
    """Markdown starts a heading in the same way, so what follows must be a number or end the text."""
    end = len(text.rstrip())
    for match in reversed(list(_HASHES.finditer(text))):
        if match[1].strip() and (match.end() >= end or _NUMBER_ALONE.fullmatch(match[1])):
            return Statement(match[1].strip(), "hashes")
    return None


def _announced(text: str) -> Statement | None:
    """The rest of the line after the last announcement, or the next line if that is empty."""
    matches = list(_ANNOUNCEMENT.finditer(text))
    if not matches:
        return None
    last = matches[-1]
    rest = text[last.end() :]
    is_in_bold = text[: last.end()].rpartition("\n")[2].count("**") % 2
    rest = (rest.replace("**", "", 1) if is_in_bold else rest).strip()
    line = match[0] if (match := _FIRST_LINE.match(rest)) else ""
    answer = line.strip().removesuffix("!") if last["sentence"] else line.strip()
    if not answer:
        return None
    return Statement(answer, "sentence" if last["sentence"] else "label", rest[len(line) :])
