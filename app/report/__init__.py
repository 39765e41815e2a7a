"""`omni report`: one HTML page about runs. Nothing in this package imports torch."""
