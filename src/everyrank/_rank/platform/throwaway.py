"""Calls a function in a process of its own, so that nothing it touches or breaks is left in ours."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn

from everyrank._rank.platform.runtimes import initialised

TIMEOUT = 120.0
_MARK = "\neveryrank-answer:"
_BOOT = (
    "import json, sys; sys.path[:], module, function, argument = json.loads(sys.argv[1]);"
    "from importlib import import_module; from everyrank._rank.platform.throwaway import _answer;"
    "_answer(getattr(import_module(module), function), argument)"
)


class NoAnswer(Exception):
    """The function raised, or its process died or hung. The message says which."""


def ask(function: Callable[[str], Any], argument: str, env: Mapping[str, str]) -> Any:
    """The result, which must be JSON, of a module-level function, with `env` added to the environment."""
    import psutil

    from everyrank._core.system.process_trees import kill_tree

    # A fork is a hundred times quicker than a new interpreter, and knows what was registered with torch.
    import_module("torch.distributed")
    with tempfile.TemporaryFile() as output:
        if sys.platform == "linux" and initialised() is None:
            child = psutil.Process(_fork(function, argument, env, output.fileno()))
        else:
            call = json.dumps([list(map(str, sys.path)), function.__module__, function.__name__, argument])
            child = psutil.Popen(
                [sys.executable, "-c", _BOOT, call],
                env={**os.environ, **env},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            status = child.wait(TIMEOUT)
        except BaseException as error:
            kill_tree(child.pid)
            with suppress(psutil.Error):
                child.wait(5)
            if isinstance(error, psutil.TimeoutExpired):
                raise NoAnswer(f"its probe gave no answer in {TIMEOUT:g} s") from None
            raise
        output.seek(0)
        _, marked, answer = output.read().decode(errors="replace").rpartition(_MARK)
    if not marked:
        last_words = "".join(f": {line}" for line in answer.strip().splitlines()[-1:])
        raise NoAnswer(f"its probe {_ending(status)}{last_words}")
    reply = json.loads(answer.splitlines()[0])
    if "error" in reply:
        raise NoAnswer(reply["error"])
    return reply["result"]


def _ending(status: int | None) -> str:
    if status is not None and status < 0:
        with suppress(ValueError):
            return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}"


def _fork(function: Callable[[str], Any], argument: str, env: Mapping[str, str], output: int) -> int:
    with warnings.catch_warnings():
        # Python 3.12 warns of any other thread, and importing torch always starts one.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid:
        return pid
    try:
        import faulthandler

        faulthandler.disable()  # pytest's handler would write a crash of ours to the user's terminal.
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.environ.update(env)
        _answer(function, argument)
    finally:
        os._exit(1)


def _answer(function: Callable[[str], Any], argument: str) -> NoReturn:
    warnings.simplefilter("ignore")  # The user's filters might turn a vendor's warning into an error.
    try:
        reply = json.dumps({"result": function(argument)})
    except Exception as error:
        reply = json.dumps({"error": f"{type(error).__name__}: {error}"})
    os.write(1, f"{_MARK}{reply}\n".encode())
    os._exit(0)
