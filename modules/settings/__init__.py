"""The option groups under `model:`. Each field's docstring is its help text."""
