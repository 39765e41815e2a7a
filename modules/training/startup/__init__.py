"""Comparisons of the fast paths with the plain ones, made on the hardware at hand before the first update."""
