"""The model being trained, and the micro-batches that it takes."""
