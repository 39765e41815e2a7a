"""`omni serve`: a vLLM server for a run's rollouts."""

from omni.modules.common.moves import names_of_split

__getattr__ = names_of_split(__name__)
