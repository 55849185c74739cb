"""Python runs this as it starts, in descendants that get virtual GPUs or whose ranks a monitor follows.

See `_core.system.start_hook`. The interpreter may be another one, in which everyrank is not installed.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
# Read now, because a pytest in this process may put the address of its own monitor there.
_MONITOR = os.environ.get("EVERYRANK_MONITOR")


def _load(name: str, *path: str, register: bool = False) -> Any:
    spec = importlib.util.spec_from_file_location(name, os.path.join(_PACKAGE, *path))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    if register:
        sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def _after_torch(torch: object) -> None:
    if "everyrank" not in sys.modules and importlib.util.find_spec("everyrank") is None:
        # By its path, since the folder that holds it has other packages, which are not this interpreter's.
        _load("everyrank", "__init__.py", register=True)
    if os.environ.get("EVERYRANK_VIRTUAL_GPUS"):
        # An error comes out of the import, since the program must not go on without its GPUs.
        from everyrank import _virtual_gpu

        _virtual_gpu.install_from_environment()
    if _MONITOR:
        try:
            from everyrank._launch.fast_spawn import follower

            follower.install(_MONITOR)
        except Exception as error:
            reason = f"ranks cannot be followed in {sys.executable} ({type(error).__name__}: {error})"
            _load("proxy", "_launch", "fast_spawn", "proxy.py").report_unfollowed(_MONITOR, reason)


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    _load("patching", "_core", "system", "patching.py").when_imported("torch", _after_torch)

    # Only one module of this name is imported, so the one that this hides takes its place.
    hidden = importlib.machinery.PathFinder.find_spec(__name__)
    if hidden and hidden.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(module)
    if _MONITOR:
        _load("proxy", "_launch", "fast_spawn", "proxy.py").hand_over(_MONITOR)


_start()
