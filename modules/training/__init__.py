"""The forward passes of a step, and the guards that watch them."""
