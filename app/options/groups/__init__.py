"""The options under `model`, `data` and `trainer`, declared without the classes that take them, which need torch.

Each field's docstring is its help text. Tests compare the names and defaults with those classes' constructors.
"""
