"""Finding the answer in a response, and comparing it."""

import re

_BOX = "\\boxed{"
_WORD = re.compile(r"[^\W\d_]{3,}")
# Letters and digits, and the marks that change a number: a sign or point before it, anything between two digits.
_SIGNIFICANT = re.compile(r"[^\W_]|(?<=\d)[\W_]+(?=\d)")
_OPERATOR = re.compile(r"[+<>/^]|-(?=[\s$({]*\d)|(?<=\d)-")
_LEADING = re.compile(r"[\W_]*?(-(?=\.?[^\W_]))?((?<!\.)\.(?=\d))?(?=[^\W_])")


def last_block(text: str, tag: str) -> str | None:
    """The inside of the last complete <tag>...</tag>."""
    opening, closing = f"<{tag}>", f"</{tag}>"
    start = text.rfind(opening, 0, max(text.rfind(closing), 0))
    return None if start < 0 else text[start + len(opening) : text.index(closing, start)]


def last_box(text: str) -> str | None:
    """The inside of the last \\boxed{...}, or None if it is not closed."""
    _, found, rest = text.rpartition(_BOX)
    if not found:
        return None
    depth = 1
    for index, character in enumerate(rest):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if depth == 0:
            return rest[:index]
    return None


def same_text(given: str, expected: str) -> bool:
    """Equal but for case, spacing and punctuation that does not change a number."""
    left, right = _essence(given), _essence(expected)
    return left == right if left or right else given.strip() == expected.strip()


def same_operators(given: str, expected: str) -> bool:
    """What `same_text` overlooks in a formula: `x = -3` is not `x = 3`. A hyphen within words does not count."""
    left, right = (_OPERATOR.findall(text.replace("\N{MINUS SIGN}", "-")) for text in (given, expected))
    return left == right


def same_math(given: str, expected: str) -> bool:
    """Equal as mathematics, both read as LaTeX."""
    from math_verify import parse, verify  # sympy takes a second to import

    given, expected = given.strip(), expected.strip()
    if _WORD.fullmatch(given) and _WORD.fullmatch(expected):  # as products of letters, "tea" equals "eat"
        return given.lower() == expected.lower()
    return verify(parse(f"{_BOX}{expected}}}"), parse(f"{_BOX}{given}}}"), raise_on_error=True)


def _essence(text: str) -> str:
    text = text.lower().replace("\N{MINUS SIGN}", "-")
    leading = _LEADING.match(text)
    pieces = ["".join(piece.split()) or " " for piece in _SIGNIFICANT.findall(text)]
    return "".join([*(leading.groups("") if leading else ()), *pieces])
