"""Notices when a test looks at the status of a process that failed, which means that it expects that."""

from __future__ import annotations

import ast
import asyncio.subprocess
import linecache
import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

from everyrank._core.system import patching

_MOST_RUNS = 1000
_RAISE_ON_FAILURE = ("check_call", "check_output")
_RETURN_THE_STATUS = ("returncode", "wait", "poll", "call", "getstatusoutput")
# They collect a status for an object whose own readers we see.
_COLLECTORS = ("subprocess", "asyncio", "multiprocessing")


class StatusWatcher:
    def __init__(self, looked_at: Callable[[int], None]) -> None:
        """`looked_at` gets the id of the process that failed."""
        self._looked_at = looked_at
        self._failed_runs: deque[tuple[object, int, bool]] = deque(maxlen=_MOST_RUNS)
        """The arguments and the id of each, since the result of `subprocess.run` has only the former.

        And whether its errors went to its standard output.
        """

    def install(self) -> Callable[[], None]:
        undo = ExitStack()
        for owner, name, on_read in (
            (subprocess.Popen, "returncode", self._popen_read),
            (subprocess.CompletedProcess, "returncode", self._result_read),
            (subprocess.CompletedProcess, "stderr", self._result_read),
            (subprocess.CompletedProcess, "stdout", partial(self._result_read, if_merged=True)),
        ):
            undo.callback(patching.replace(owner, name, _watched_attribute(name, on_read)))
        for kind, name in ((BaseProcess, "exitcode"), (asyncio.subprocess.Process, "returncode")):
            undo.callback(patching.replace(kind, name, self._watched_property(vars(kind)[name], name)))
        undo.callback(patching.wrap(asyncio.subprocess.Process, "wait", self._watched_wait))
        for name in ("system", "wait", "waitpid"):
            undo.callback(patching.wrap(os, name, self._watched_call))
            # So that it can still be pickled, as the target of a Process.
            getattr(os, name).__module__ = "os"
        return undo.close

    def _popen_read(self, popen: subprocess.Popen[Any], frame: FrameType) -> None:
        if not vars(popen)["returncode"]:
            return
        entry, merged = "returncode", False
        while frame.f_globals is vars(subprocess) and frame.f_back is not None:
            entry = frame.f_code.co_name
            if entry in _RAISE_ON_FAILURE or (entry == "run" and frame.f_locals["check"]):
                self._looked_at(popen.pid)
            if entry == "run":
                merged = frame.f_locals["kwargs"].get("stderr") == subprocess.STDOUT
            frame = frame.f_back
        if entry == "run":
            self._failed_runs.append((popen.args, popen.pid, merged))
        elif entry in _RETURN_THE_STATUS and _is_used(entry, frame):
            self._looked_at(popen.pid)

    def _result_read(
        self, result: subprocess.CompletedProcess[Any], frame: FrameType, if_merged: bool = False
    ) -> None:
        if vars(result).get("returncode"):
            for arguments, pid, merged in list(self._failed_runs):
                if arguments is result.args and (merged or not if_merged):
                    self._looked_at(pid)

    def _watched_property(self, original: property, name: str) -> property:
        def read(process: Any) -> object:
            code = original.__get__(process)
            if code and _is_used(name, sys._getframe(1)):
                self._looked_at(process.pid)
            return code

        return property(read, doc=original.__doc__)

    def _watched_wait(self, original: Callable[..., Any]) -> Callable[..., Any]:
        async def wait(process: Any) -> object:
            code = await original(process)
            if code and _is_used("wait", sys._getframe(1)):
                self._looked_at(process.pid)
            return code

        return wait

    def _watched_call(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*positional: Any, **named: Any) -> object:
            __tracebackhide__ = True
            result, frame = original(*positional, **named), sys._getframe(1)
            # `os.system` does not say which process it ran, so its status stands for all of ours.
            pid, status = result if isinstance(result, tuple) else (os.getpid(), result)
            collects = str(frame.f_globals.get("__name__")).partition(".")[0] in _COLLECTORS
            if status and not collects and _is_used(original.__name__, frame):
                self._looked_at(pid)
            return result

        return call


def _watched_attribute(name: str, on_read: Callable[[Any, FrameType], None]) -> property:
    """The value stays in the instance, where it is found once the property has gone."""

    def read(instance: object) -> object:
        if name not in vars(instance):
            raise AttributeError(name)
        on_read(instance, sys._getframe(1))
        return vars(instance)[name]

    return property(
        read,
        lambda instance, value: vars(instance).update({name: value}),
        lambda instance: vars(instance).pop(name),
    )


def _is_used(name: str, frame: FrameType) -> bool:
    """False if the frame's line drops what `name` gives it, or only asks whether that is None."""
    return _is_used_at(
        name, "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)), frame.f_lineno
    )


@lru_cache(maxsize=4)
def _parents(source: str) -> dict[ast.AST, ast.AST]:
    with suppress(SyntaxError, ValueError):
        return {child: node for node in ast.walk(ast.parse(source)) for child in ast.iter_child_nodes(node)}
    return {}


# torch's harness asks many times for each skip, and its file takes as long to parse as a test to run.
@lru_cache
def _is_used_at(name: str, source: str, line: int) -> bool:
    parents = _parents(source)

    def is_dropped(node: ast.AST) -> bool:
        match parent := parents[node]:
            case ast.Expr() | ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                return True
            case ast.Call():
                return parent.func is node and is_dropped(parent)
            case ast.Await() | ast.ListComp() | ast.Tuple():
                return is_dropped(parent)
        return False

    def is_running(node: ast.AST) -> bool:
        whole: Any = parents[node] if isinstance(parents[node], ast.Call) else node
        return bool(whole.lineno <= line <= whole.end_lineno)

    named = [node for node in parents if name in (getattr(node, "attr", None), getattr(node, "id", None))]
    uses = list(filter(is_running, named))
    return not uses or not all(map(is_dropped, uses))
