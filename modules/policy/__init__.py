"""The model being trained, behind one interface for every model family."""
