"""Seeds that are the same in every run and every interpreter."""

from __future__ import annotations

from hashlib import blake2b


def derive_seed(*parts: object) -> int:
    """Fits 32 bits, as numpy and PYTHONHASHSEED need."""
    return int.from_bytes(blake2b(ascii(parts).encode(), digest_size=4).digest(), "big")
