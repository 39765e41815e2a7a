"""`omni eval`: how good a model is, and whether another is better."""
