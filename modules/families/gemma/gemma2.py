"""Gemma 2. Its caps need nothing here, since the policy's attention and head follow any model's."""

from collections.abc import Mapping
from typing import Any

from omni.modules.families.family import Family


class Gemma2(Family):
    """vLLM's class for it has no head, and computes the logits from the embeddings."""

    tested_model_types = ("gemma2",)

    @classmethod
    def matches(cls, fields: Mapping[str, Any]) -> bool:
        return fields.get("model_type") == "gemma2"

    def engine_name(self, name: str) -> str:
        return "" if name == "lm_head.weight" and self.config.tie_word_embeddings else name
