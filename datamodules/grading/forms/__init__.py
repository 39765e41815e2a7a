"""The ways to write a reward function: Omni's, TRL's and verl's. Workers import this, so nothing here loads torch."""
