"""Plans CI jobs from pytest's collection, and sorts its results. Knows nothing of ranks' internals."""
