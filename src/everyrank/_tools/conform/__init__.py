"""The conformance suite: runs every operation on a backend and compares it with a reference."""
