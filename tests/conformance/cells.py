"""Which comparisons run for which model, and the manual's table of them: `python -m tests.conformance.cells`."""

import re

import pytest
import torch

from tests.helpers import ROOT
from tests.tiny import MODELS
from tests.tiny.model import CHECKS

PAGE = ROOT / "docs" / "families.md"
TABLE = re.compile(r"(?<=<!-- families -->\n).*(?=<!-- end of families -->)", re.DOTALL)
# `make test` runs these. All others are slow.
SAMPLE = {
    "forward": ("omni", "qwen3.5", "qwen3-omni", "gemma4", "llama"),
    "shared prompt": ("omni", "qwen3.5", "qwen3-omni", "gemma4", "llama"),
    "two ranks": ("qwen3.5-moe",),
    "split": ("qwen3.5-moe",),
    "vLLM": ("qwen2.5-omni",),
    "export": ("qwen3.5-moe",),
}


def media_of(kind, check):
    """The media of a model with which a check can be run."""
    gaps = MODELS[kind].gaps
    return [medium for medium in MODELS[kind].media if check not in gaps and f"{check}: {medium}" not in gaps]


def kinds_for(check):
    return [kind for kind in MODELS if media_of(kind, check)]


def models_for(check):
    """A test's parameter `kind`."""
    return [pytest.param(kind, marks=_marks(kind, check)) for kind in kinds_for(check)]


def cells_for(check):
    """A test's parameters `kind` and `medium`, with one model's cells together."""
    cells = ((kind, medium) for kind in MODELS for medium in media_of(kind, check))
    return [pytest.param(kind, medium, marks=_marks(kind, check)) for kind, medium in cells]


def _marks(kind, check):
    return [] if kind in SAMPLE[check] else [pytest.mark.slow]


def table():
    reasons = list(dict.fromkeys(reason for model in MODELS.values() for reason in model.gaps.values()))
    rows = [["Models", "Family", "Takes", *(check if check == "vLLM" else check.capitalize() for check in CHECKS)]]
    for kind, model in MODELS.items():
        cells = [_cell(kind, check, reasons) for check in CHECKS]
        rows.append([model.title, f"`{model.family}`", ", ".join(model.media), *cells])
    header, *lines = (f"| {' | '.join(row)} |" for row in rows)
    notes = [f"{number}. {reason}" for number, reason in enumerate(reasons, 1)]
    return "\n".join([header, "|---" * len(rows[0]) + "|", *lines, "", *notes, ""])


def _cell(kind, check, reasons):
    model = MODELS[kind]
    numbers = {gap: reasons.index(reason) + 1 for gap, reason in model.gaps.items()}
    if check in numbers:
        return f"not run ({numbers[check]})"
    passes = "in bf16" if check == "vLLM" and model.engine_dtype == torch.bfloat16 else "yes"
    missing = [medium for medium in model.media if medium not in media_of(kind, check)]
    return "; ".join([passes, *(f"{medium} not run ({numbers[f'{check}: {medium}']})" for medium in missing)])


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: table(), PAGE.read_text()))
