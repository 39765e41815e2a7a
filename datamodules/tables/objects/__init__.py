"""Rows that a program hands over as a Python object, in place of a path."""
