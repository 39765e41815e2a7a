"""Tiny random checkpoints of the real classes, by family. tests/models.py has the parts that they share."""

from tests import models
from tests.tiny import gemma, general, moe, nemotron, qwen3_5, qwen_omni, qwen_vl

_BY_FAMILY = (nemotron, qwen3_5, qwen_omni, qwen_vl, gemma, moe, general)
MODELS = {kind: model for file in _BY_FAMILY for kind, model in file.MODELS.items()}
BUILDERS = models.BUILDERS | {kind: model.build for kind, model in MODELS.items()}
