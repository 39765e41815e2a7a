"""From a path or a hub name to rows."""
