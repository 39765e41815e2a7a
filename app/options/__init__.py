"""From recipes and flags to the options of a command."""
