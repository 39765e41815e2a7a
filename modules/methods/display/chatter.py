"""Hides the libraries' adverts, and those of their notices on which a user of Omni cannot act. All else still shows."""

import logging
import re
import warnings

import torch

_WARNINGS = (
    "LeafSpec",
    "Total length of `list`",
    "`srun` command is available",
    "torch.distributed.reduce_op",
    "is smaller than the logging interval",  # every step is logged
)
_LIGHTNING = re.compile(
    "💡 Tip|[GT]PU available|LOCAL_RANK|Using bfloat16|You are using a CUDA device|`Trainer.fit` stopped: `max_"
)
_LIGHTNING_LOGGERS = (
    "lightning.pytorch.utilities.rank_zero",
    "lightning.fabric.utilities.rank_zero",
    "lightning.pytorch.accelerators.cuda",
)


def silence_chatter() -> None:
    """It is safe to call this again, as after something has reset Python's warning filters."""
    warnings.filterwarnings("ignore", message=f".*({'|'.join(_WARNINGS)})")
    for name in _LIGHTNING_LOGGERS:
        logging.getLogger(name).addFilter(_is_no_advert)
    logging.getLogger("transformers.configuration_utils").addFilter(_is_not_about_a_published_config)
    logging.getLogger("transformers.integrations.hub_kernels").addFilter(_is_no_advice_for_a_missing_gpu)


def _is_no_advert(record: logging.LogRecord) -> bool:
    return not _LIGHTNING.match(record.getMessage())


def _is_not_about_a_published_config(record: logging.LogRecord) -> bool:
    return not any(words in record.getMessage() for words in ("torch_dtype", "pad_token_id must be"))


def _is_no_advice_for_a_missing_gpu(record: logging.LogRecord) -> bool:
    """transformers recommends CUDA kernels on any machine."""
    return record.levelno >= logging.ERROR or torch.cuda.is_available()
