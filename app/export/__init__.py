"""`omni export` and `omni average`: from checkpoints to a Hugging Face folder."""

from omni.modules.common.moves import names_of_split

__getattr__ = names_of_split(__name__)
