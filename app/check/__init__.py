"""`omni check` and `omni prepare`: what would spoil a run, found before it has a GPU."""
