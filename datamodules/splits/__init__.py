"""A run's training and validation rows: reading them once, dividing them, and describing them."""
