"""`omni chat`: talking to a model or a run in the terminal."""
