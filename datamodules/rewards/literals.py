"""Reading the lists and mappings that data files hold as texts."""

import ast
import json
import re
import warnings
from typing import Any

# A quoted text, with what numpy puts in the place of a comma after it, or the call that numpy wraps a list in.
_PIECE = re.compile(
    r"""(?P<text>"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?)(?P<gap>\s+(?=["']))?|\barray(?=\()|,\s*dtype=[\w<']+"""
)


def read_literal(text: str) -> Any:
    """The value that JSON, Python or numpy writes as this text. Raises ValueError if there is none."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        source = _PIECE.sub(lambda piece: (piece["text"] or "") + ("," if piece["gap"] else ""), text.strip())
    try:
        with warnings.catch_warnings(action="ignore"):  # about LaTeX's backslashes
            return ast.literal_eval(source)
    except (SyntaxError, TypeError, ValueError, MemoryError, RecursionError) as error:
        raise ValueError(f"{text!r:.100} is neither JSON nor a Python literal") from error
