"""`omni slurm`: a run as a job that requeues itself."""

from omni.modules.common.moves import names_of_split

__getattr__ = names_of_split(__name__)
