"""The built-in rewards, and how they find and compare answers. Nothing here imports torch."""

from omni.datamodules.rewards.builtin import (
    bbox_giou,
    code_jaccard,
    exact_alnum,
    final_answer,
    first_match,
    format,
    geo3k,
    math_expr,
    math_verify,
    multiple_choice,
)

__all__ = [
    "bbox_giou",
    "code_jaccard",
    "exact_alnum",
    "final_answer",
    "first_match",
    "format",
    "geo3k",
    "math_expr",
    "math_verify",
    "multiple_choice",
]
