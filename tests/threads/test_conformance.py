"""The in-memory backend has no gaps."""

from everyrank.conformance import suite

TestInMemory = suite(engine="thread", ranks=[3], timeout=120)
