"""What ranks are, and how long they live: the `fork`, `spawn`, `pool` and `thread` engines."""
