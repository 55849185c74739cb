"""Captures a training run in each rank, and finds where it first differs from a run in one process."""
