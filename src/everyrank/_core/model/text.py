"""Rules about report text that ranks and the supervisor share."""

from __future__ import annotations


def clip(text: str, longest: int) -> str:
    """Keeps the head and the tail."""
    if len(text) <= longest:
        return text
    half = longest // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half:,} characters left out ...]\n{text[-half:]}"
