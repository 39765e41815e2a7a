"""The ways in which a run ends early: a signal, a deadline, a closed console or a failure."""
