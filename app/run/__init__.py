"""A training run: its folder, what it writes there, and how it stops."""
