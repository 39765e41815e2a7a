"""The values that a run works out for itself: its folder, its precision, and the size of its teams."""
