"""The thinker within a checkpoint of the whole model."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import PreTrainedModel

# Patterns for the weights that make speech.
_SPEECH = (r"^talker\.", r"^token2wav\.", r"^code2wav\.")


class WithoutTalker:
    """Loads the whole model's class with nothing in it but the thinker. It stands in the place of an Auto class.

    The weights then have the names that the files, vLLM and an adapter of the whole model have for them.
    """

    def __init__(self, whole_class: Any) -> None:
        self._whole_class = whole_class

    def whole_config(self, thinker_config: Any) -> Any:
        thinker_config = copy.deepcopy(thinker_config)
        for part in (thinker_config, *(getattr(thinker_config, name) for name in thinker_config.sub_configs)):
            part.dtype = None  # parts so deep down would keep the files' dtype, whichever the caller asks for
        with no_warnings_of_talker():
            return self._whole_class.config_class(thinker_config=thinker_config, enable_audio_output=False)

    def from_config(self, config: Any, dtype: Any, trust_remote_code: bool) -> Any:
        model = self._whole_class._from_config(self.whole_config(config), dtype=dtype)
        model._keys_to_ignore_on_load_unexpected.update(_SPEECH)
        return model

    def from_pretrained(self, path: str, config: Any, **options: Any) -> Any:
        whole_class = self._whole_class
        # Not Qwen2.5-Omni's own method, which fails without the file of the talker's voices.
        load = vars(PreTrainedModel)["from_pretrained"].__func__
        ignored = whole_class._keys_to_ignore_on_load_unexpected
        whole_class._keys_to_ignore_on_load_unexpected = [*(ignored or ()), *_SPEECH]  # or each would be warned of
        try:
            return load(whole_class, path, config=self.whole_config(config), **options)
        finally:
            whole_class._keys_to_ignore_on_load_unexpected = ignored


@contextmanager
def no_warnings_of_talker() -> Iterator[None]:
    """The talker's config has ids of text tokens beside a vocabulary of sounds, and transformers warns of each."""
    logger = logging.getLogger("transformers.configuration_utils")

    def is_of_use(record: logging.LogRecord) -> bool:
        return "within the vocabulary" not in str(record.msg)

    logger.addFilter(is_of_use)
    try:
        yield
    finally:
        logger.removeFilter(is_of_use)


def thinker_of(model: Any) -> Any:
    """The thinker of a whole model, or the model itself if its checkpoint holds no more than that."""
    return getattr(model, "thinker", model)
