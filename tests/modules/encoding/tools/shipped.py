"""A text-only family around any chat template, with a byte-level tokenizer that has the template's tags as tokens."""

import re
from types import SimpleNamespace

import transformers

from omni.modules import PolicySettings
from omni.modules.encoding.encoder import Encoder
from omni.modules.families.family import Family
from tests import models
from tests.templates import FOLDER

SHIPPED = sorted(file.stem for file in FOLDER.glob("*.jinja") if "_training" not in file.stem)

_TAG = re.compile(r"""<[|\uff5c][^<>\s'"]+>|<\w+\|>|</?\w+>|\[/?[A-Z_]+\]""")
_SPECIAL = re.compile(r"[|\uff5c\[]|_of_")
# A model stops at those of these that its template names.
_ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>"),
    *("<|END_OF_TURN_TOKEN|>", "<\uff5cend▁of▁sentence\uff5c>", "<|content_model_end_sampling|>", "</assistant>"),
    *("<end_of_turn>", "<end_of_utterance>", "<|observation|>"),
)
_READS_ONLY_PARTS = ("idefics", "smolvlm", "llava")


class _Templated(Family):
    def __init__(self, name, template, ends, tokenizer=None, **settings):
        self._tokenizer = tokenizer
        self._template = template
        self._ends = [end for end in _ENDS if end in template] if ends is None else ends
        super().__init__(name, transformers.LlamaConfig(**models.TEXT), PolicySettings(**settings))

    def load_tokenizer(self):
        if self._tokenizer is not None:
            return self._tokenizer
        tags = dict.fromkeys(_TAG.findall(self._template))
        words = models.tokenizer("<s>", *filter(_SPECIAL.search, tags), *self._ends, end="</s>")
        words.add_tokens([tag for tag in tags if not _SPECIAL.search(tag)])
        words.bos_token = "<s>"
        words.chat_template = self._template
        return words

    def generation_config(self):
        return transformers.GenerationConfig(eos_token_id=self.tokenizer.convert_tokens_to_ids(self._ends) or None)

    def content(self, message):
        text = super().content(message)
        return [{"type": "text", "text": text}] if self.path.startswith(_READS_ONLY_PARTS) else text


def text_encoder(template, name="made-up", ends=None, **settings):
    """An encoder without a model. `ends` are the stop tokens that the checkpoint declares."""
    family = _Templated(name, template, ends, **settings)
    policy = SimpleNamespace(family=family, settings=family.settings, trains_towers=False, model=None)
    return Encoder(policy, 4096, 16)
