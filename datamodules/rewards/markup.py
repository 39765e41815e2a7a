"""The structure of a response: its thinking, tags, boxes and wrappers. Everything here takes linear time."""

import re

BOX = "\\boxed{"

_THINKING = "think|thinking|thought|reasoning|seed:think"
_OPENS_THINKING = re.compile(rf"<(?i:{_THINKING})>|\[THINK\]|◁think▷|<\|(?:begin_of_thought|START_THINKING)\|>")
_CLOSES_THINKING = re.compile(rf"</(?i:{_THINKING})>|\[/THINK\]|◁/think▷|<\|(?:end_of_thought|END_THINKING)\|>")
_CONTROL_TOKEN = re.compile(r"<\|\w+\|>")

_OPENS_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s*(?P<brace>\{)| +(?P<bare>[^\s${]+))")
_SPACING = r"[\s$}]|\\[()]|\\q?quad|\\text\{"
_BETWEEN_LISTED_BOXES = re.compile(rf"(?:{_SPACING})*+(?:[,;/]|and|or(?: [a-z]+)?)(?:{_SPACING}|and|or)*+(?:\w *= *)?")
_BRACE = re.compile("[{}]")

# The LaTeX commands that change only how their argument looks.
STYLES = "boxed|fbox|framebox|mbox|text(?:bf|it|rm|sf|tt|normal)?|math(?:bf|it|rm|sf|tt)|boldsymbol|bm|emph"
_OPENS_STYLE = re.compile(rf"\\(?:{STYLES})\s*\{{")
_DELIMITERS = {
    "$$": "$$",
    "$": "$",
    "\\(": "\\)",
    "\\[": "\\]",
    "***": "***",
    "**": "**",
    "*": "*",
    "__": "__",
    "_": "_",
    "```": "```",
    "`": "`",
    '"': '"',
    "'": "'",
    "\N{LEFT DOUBLE QUOTATION MARK}": "\N{RIGHT DOUBLE QUOTATION MARK}",
    "\N{LEFT SINGLE QUOTATION MARK}": "\N{RIGHT SINGLE QUOTATION MARK}",
}


def split_reasoning(response: str) -> tuple[str, str]:
    """The thinking and the reply, which follows the last closing tag. Thinking that never ends leaves no reply.

    A closing tag needs no opening one. If nothing follows it, the reply is what came before the thinking began.
    """
    *closed, rest = _CLOSES_THINKING.split(response)
    reply, *unfinished = _OPENS_THINKING.split(rest, maxsplit=1)
    if closed and not reply.strip() and not unfinished and (opening := _OPENS_THINKING.search(closed[0])):
        reply = closed[0][: opening.start()] + reply
        closed[0] = closed[0][opening.end() :]
    return _OPENS_THINKING.sub("", "".join(closed + unfinished)), reply


def with_usual_thinking(response: str, think_tag: str) -> str:
    """The response with <think> in the place of a recipe's own tag for thinking."""
    return response.replace(f"<{think_tag}>", "<think>").replace(f"</{think_tag}>", "</think>")


def reply_of(response: str) -> str:
    """What is graded: the reply, with GLM's box as a LaTeX one, and without other tokens of the form <|name|>."""
    reply = split_reasoning(response)[1]
    reply = reply.replace("<|begin_of_box|>", BOX).replace("<|end_of_box|>", "}")
    return _CONTROL_TOKEN.sub("", reply).strip()


def last_block(text: str, tag: str) -> str | None:
    """The inside of the last complete <tag>...</tag>."""
    opening = f"<{tag}>"
    closing = f"</{tag}>"
    start = text.rfind(opening, 0, max(text.rfind(closing), 0))
    return None if start < 0 else text[start + len(opening) : text.index(closing, start)]


def last_box(text: str) -> str | None:
    """The inside of the last \\boxed{...}, or None if it is not closed."""
    boxes = last_boxes(text)
    return boxes[-1] if boxes else None


def last_boxes(text: str) -> list[str]:
    """The inside of the last box, after those that are listed with it, as in `\\boxed{1} or \\boxed{2}`."""
    openings = list(_OPENS_BOX.finditer(text))
    partners = closing_braces(text) if openings else {}
    boxes: list[str] = []
    next_start = 0
    for opening in reversed(openings):
        if opening["bare"]:
            inside = slice(*opening.span("bare"))
            end = opening.end()
        elif (closing := partners.get(opening.start("brace"))) is not None:
            inside = slice(opening.end(), closing)
            end = closing + 1
        else:
            break
        if boxes and (end > next_start or not _BETWEEN_LISTED_BOXES.fullmatch(text, end, next_start)):
            break
        boxes.append(text[inside])
        next_start = opening.start()
    return boxes[::-1]


def unwrapped(text: str) -> str:
    """The text without what encloses all of it: \\boxed{}, \\text{} and their kind, $...$, **...** and quotes."""
    partners = closing_braces(text)
    start = 0
    end = len(text)
    removed: set[str] = set()  # a delimiter cannot hold itself
    while True:
        while start < end and text[start].isspace():
            start += 1
        while start < end and text[end - 1].isspace():
            end -= 1
        style = _OPENS_STYLE.match(text, start, end)
        if style and partners.get(style.end() - 1) == end - 1:
            start = style.end()
            end -= 1
            continue
        opening = next((mark for mark in _DELIMITERS if text.startswith(mark, start, end)), None)
        if opening is None or opening in removed:
            return text[start:end]
        closing = _DELIMITERS[opening]
        inside = start + len(opening)
        if not inside < text.find(closing, inside, end) == end - len(closing):
            return text[start:end]
        removed.add(opening)
        start = inside
        end -= len(closing)


def closing_braces(text: str) -> dict[int, int]:
    """From the position of each opening brace to that of its partner, if it has one."""
    partners = {}
    opened = []
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            opened.append(brace.start())
        elif opened:
            partners[opened.pop()] = brace.start()
    return partners
