"""How much memory a run needs, worked out before any weight is downloaded."""
