"""Whole tasks that are built on runs: parity, conformance, CI plans and watch."""
