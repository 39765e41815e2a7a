"""The metrics of a run, as `metrics.jsonl` and for TensorBoard."""
