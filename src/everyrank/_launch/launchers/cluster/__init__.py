"""Ranks on the other nodes of a torchrun launch, which the supervisor holds as it holds its own."""
