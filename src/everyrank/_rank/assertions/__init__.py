"""Assertions that run inside ranks, for the bugs that never hang."""
