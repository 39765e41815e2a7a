"""The tools that come with Omni."""
