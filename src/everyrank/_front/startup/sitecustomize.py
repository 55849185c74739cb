"""Python runs this as it starts, in descendants that get GPUs from us or whose ranks a monitor follows.

See `_core.system.start_hook`. The interpreter may be another one, in which everyrank is not installed. It may
be as old as 2.7, so this file has no newer syntax.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any  # noqa: F401

_SUPPORTED = sys.version_info >= (3, 10)
_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_PROXY = "_launch/fast_spawn/proxy.py"
# Read now, because a pytest in this process may put the address of its own monitor there.
_MONITOR = os.environ.get("EVERYRANK_MONITOR")


def _load(name, path, register=False):
    # type: (str, str, bool) -> Any
    import importlib.util

    spec = importlib.util.spec_from_file_location(name, os.path.join(_PACKAGE, path))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    if register:
        sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def _after_torch(torch):
    # type: (object) -> None
    import importlib.util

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
            reason = "ranks cannot be followed in %s (%s: %s)" % (sys.executable, type(error).__name__, error)  # noqa: UP031
            proxy = _load("proxy", _PROXY)
            proxy.tell(_MONITOR, proxy.UNFOLLOWED, reason)


def _run_hidden():
    # type: () -> None
    """Only one module of this name is imported, so the one that this hides takes its place."""
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


def _keep_shared_gpus():
    # type: () -> None
    """A script may have replaced LD_PRELOAD, and this process would then use the machine's real cards."""
    library, preloaded = os.environ.get("EVERYRANK_SHARED_LIBRARY", ""), os.environ.get("LD_PRELOAD", "")
    if library not in preloaded and os.environ.get("EVERYRANK_SHARED_GPUS"):
        os.environ["LD_PRELOAD"] = library + " " + preloaded
        os.execv(sys.executable, sys.orig_argv)


def _start():
    # type: () -> None
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if not _SUPPORTED:
        _run_hidden()
        return
    _keep_shared_gpus()
    patching = _load("patching", "_core/system/patching.py")
    patching.when_imported("torch", _after_torch)
    if os.environ.get("EVERYRANK_VIRTUAL_GPUS"):
        # NVML is served with the rest, also to a program that would not import torch.
        patching.when_imported("pynvml", lambda pynvml: __import__("torch"))
    _run_hidden()
    if _MONITOR:
        proxy = _load("proxy", _PROXY)
        proxy.hand_over(_MONITOR)
        proxy.watch_signals(patching.wrap, lambda *sent: proxy.tell(_MONITOR, proxy.SIGNAL, sent))


_start()
