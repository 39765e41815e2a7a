"""One reader per on-disk layout of a data set."""
