"""What the installed torch was built for, read without importing it."""

from __future__ import annotations

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path


@cache
def _facts() -> dict[str, object]:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'torch'", name="torch")
    facts: dict[str, object] = {}
    exec(Path(spec.origin).with_name("version.py").read_text(encoding="utf-8"), facts)
    return facts


def fact(name: str) -> str | None:
    """An attribute of ``torch.version``: ``__version__``, ``cuda``, ``hip`` or ``xpu``."""
    value = _facts().get(name)
    return str(value) if value else None


def release() -> tuple[int, ...]:
    """torch's major and minor version."""
    return tuple(int(part) for part in re.findall(r"\d+", fact("__version__") or "")[:2])


def built_without(what: str) -> str:
    return f"torch {fact('__version__')} was built without {what}"
