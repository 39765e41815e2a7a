"""Shipped recipes: `omni fit --config NAME.yaml` finds them from any folder."""
