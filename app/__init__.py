"""The `omni` command and the run folder. Importing this package loads nothing heavy."""

import omni.modules.common.moves  # noqa: F401 (keeps the released module paths importable)
