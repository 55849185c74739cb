"""Predicts whether a run fits in memory, by running it without computing its large tensors."""
