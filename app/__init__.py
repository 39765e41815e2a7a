"""The `omni` command and the run folder. Importing this package loads nothing heavy."""
