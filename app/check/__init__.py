"""`omni check`: finds what would spoil a run, before the run has a GPU."""
