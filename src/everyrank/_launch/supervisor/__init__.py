"""Runs one job on its ranks, and decides the verdict."""
