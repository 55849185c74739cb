"""Rules about report text that ranks and the supervisor share."""

from __future__ import annotations

import os

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_HARNESS_FOLDERS = tuple(f"{os.sep}{name}{os.sep}" for name in ("_pytest", "pluggy", "execnet", "xdist"))
_HARNESS_FILES = (
    "<frozen runpy>",
    "<string>",
    "<remote exec>",
    *(
        os.sep + os.path.join(*name.split("/"))
        for name in ("runpy.py", "bin/pytest", "pytest/__main__.py", "unittest/case.py", "contextlib.py")
    ),
)


def is_harness_file(path: str) -> bool:
    """Whether frames of this file say nothing about the user's program."""
    return (
        path.startswith(_PACKAGE)
        or path.endswith(_HARNESS_FILES)
        or any(folder in path for folder in _HARNESS_FOLDERS)
    )


def clip(text: str, longest: int) -> str:
    """Keeps the head and the tail."""
    if len(text) <= longest:
        return text
    half = longest // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half:,} characters left out ...]\n{text[-half:]}"
