"""The processes of a run, and how they exchange results. Nothing here knows a model."""
