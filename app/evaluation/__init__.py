"""`omni eval` and `omni accept`: how good a model is, and whether a run went as it should."""
