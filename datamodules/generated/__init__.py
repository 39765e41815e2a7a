"""The `builtin:` data sets, which are drawn on demand and need no download."""
