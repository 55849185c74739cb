"""Turns verdicts into text. Nothing here decides anything."""
