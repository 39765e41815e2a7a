"""Rectangles, as grounding tasks write them."""

import math
import re

Rectangle = tuple[float, float, float, float]


def read_rectangle(text: str) -> Rectangle | None:
    """x1, y1, x2, y2, or None unless these are four finite numbers with the corners in order."""
    try:
        left, top, right, bottom = map(float, re.sub(r"[\[\]]", "", text).split(","))
    except ValueError:
        return None
    is_valid = left <= right and top <= bottom and math.isfinite((right - left) * (bottom - top))
    return (left, top, right, bottom) if is_valid else None


def reference_rectangle(answer: str) -> Rectangle | None:
    """The rectangle of a data file, which may quote each number. None unless it has an area."""
    rectangle = read_rectangle(re.sub("['\"]", "", answer))
    return rectangle if rectangle and area(rectangle) else None


def area(rectangle: Rectangle) -> float:
    left, top, right, bottom = rectangle
    return max(right - left, 0) * max(bottom - top, 0)
