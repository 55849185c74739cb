"""Makes descendant interpreters run ``_front/startup/sitecustomize.py`` as they start."""

from __future__ import annotations

import os
from collections.abc import Mapping

from everyrank._core.system.frames import PACKAGE

FOLDER = os.path.join(PACKAGE, "_front", "startup")


def variables(environ: Mapping[str, str]) -> dict[str, str]:
    """What to add to `environ`. The hook does nothing until other variables give it work."""
    others = [entry for entry in environ.get("PYTHONPATH", "").split(os.pathsep) if entry != FOLDER]
    return {
        # This reaches every interpreter, also one in which everyrank is not installed.
        "PYTHONPATH": os.pathsep.join([FOLDER, *others] if any(others) else [FOLDER]),
        # This is for everyrank.pth, which still finds the hook after a script has replaced PYTHONPATH.
        "EVERYRANK_START_HOOK": FOLDER,
    }
