"""Reading and writing the small text files that users keep in their repository."""

from __future__ import annotations

import codecs
import json
import os
from pathlib import Path
from typing import Any

from everyrank._core.model.errors import UsageError


def read_text(path: Path) -> str:
    """UTF-8, or what Windows tools write behind a byte order mark, with every line ending as ``\\n``."""
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_json(path: Path, fix: str) -> Any:
    text = read_text(path)
    if not text.strip():
        raise UsageError(f"{path} is empty. {fix}")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}. {fix}") from None


def check_version(path: Path, found: object, known: int) -> None:
    if found != known:
        raise UsageError(
            f"{path} has format version {found!r}, and this everyrank reads version {known}. "
            "Upgrade everyrank, or make the file again."
        )


def replace_text(path: Path, text: str) -> None:
    """Readers see the old text or the new one, even if we are killed."""
    path = path.resolve()
    draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        draft.write_text(text, encoding="utf-8", newline="\n")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
