"""Starts ranks, and supervises them to a verdict."""
