"""Sampling, pruning and scheduling, as functions of the experiment's state. Imports neither torch nor Ray."""
