"""Calls in, findings out: no torch, no I/O and no clock."""

from everyrank._core.model.codes import CODES

__all__ = ["CODES"]
