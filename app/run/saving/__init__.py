"""When checkpoints are written, which are kept, and from which a run goes on."""
