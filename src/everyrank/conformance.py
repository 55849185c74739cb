"""The cases of ``everyrank conform``, for a backend's own tests."""

from everyrank._front.api.conformance import repeat, suite

__all__ = ["repeat", "suite"]
