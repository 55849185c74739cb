"""Finds the user's line behind a call, and what lies between the two."""

from __future__ import annotations

import os
import re
import sys
import threading
import traceback
from types import CodeType, FrameType
from typing import Literal, NamedTuple

import torch

from everyrank._core.compat import torch_tensors
from everyrank._core.system.frames import GENERATED, HARNESS, INSTRUMENTATION, LIBRARY, PACKAGE, TORCH, USER
from everyrank._core.system.frames import kinds as _kinds
from everyrank._rules.checker.calls import Line, Site

_VIRTUAL_GPU = PACKAGE + "_virtual_gpu"
"""Its wrappers of send and recv only pass the call on."""
_CALLERS = 2
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_API_FILES = ("distributed_c10d.py", "_functional_collectives.py")
_RESUMED = re.compile(r"^torch_dynamo_resume_in_|_at_\d+$")
_PASS_THROUGH = re.compile(
    r"(nn/modules/|_dynamo/|_functorch/|_inductor/|_library/|fx/|utils/_|_ops|_compile|_higher_)"
)
"""Parts of torch that only pass a call on."""

Waiter = Literal["python", "wait_tensor", "reducer", "helper"]
"""Who will wait for the call: Python code with its handle, or one of torch's ways in C++."""


class Origin(NamedTuple):
    site: Site
    waiter: Waiter
    public: bool
    """It came through a function of `torch.distributed`."""
    direct: bool
    """The user's code called that function itself, and so answers for the handle and the tensors."""
    codes: tuple[CodeType, ...]
    """Kept alive, so that the ids in the fingerprint stay theirs."""


def frames_from(frame: FrameType | None) -> list[FrameType]:
    """The frames that decide a call's site: out to the user's line and its nearest callers."""
    frames = []
    kind = INSTRUMENTATION
    while frame is not None:
        kind = _kinds[frame.f_code.co_filename]
        if kind >= USER:
            break
        frames.append(frame)
        frame = frame.f_back
    if kind == USER:
        for _ in range(1 + _CALLERS):
            if frame is None or _kinds[frame.f_code.co_filename] != USER:
                break
            frames.append(frame)
            frame = frame.f_back
    elif frame is None and torch_tensors.backward_pass() is not None:
        # On an accelerator, backward runs on a thread of autograd's while its caller waits.
        main = threading.main_thread().ident
        if main != threading.get_ident() and not any(each.f_code.co_name == "_bootstrap" for each in frames):
            outer = sys._current_frames().get(main or 0)
            while outer is not None and _kinds[outer.f_code.co_filename] < HARNESS:
                frames.append(outer)
                if _kinds[outer.f_code.co_filename] == USER:
                    break
                outer = outer.f_back
    return frames


def fingerprint(frames: list[FrameType]) -> tuple[int, ...]:
    """Equal for equal sites, and much cheaper than line numbers are."""
    parts: list[int] = []
    for frame in frames:
        parts += id(frame.f_code), frame.f_lasti
    return tuple(parts)


def origin(frames: list[FrameType], handling: str, root: str) -> Origin:
    kinds = [_kinds[frame.f_code.co_filename] for frame in frames]
    # A test that is itself installed in site-packages has only library frames.
    own = USER if USER in kinds else LIBRARY
    first = kinds.index(own) if own in kinds else len(frames)
    lines = [
        line_of(frame, root)
        for frame in frames[first : first + 1 + _CALLERS]
        if own == USER or frame is frames[first]
    ]
    inner = [frame for frame, kind in zip(frames[:first], kinds, strict=False) if kind != INSTRUMENTATION]

    api, api_file, above = "", "", 0
    for at, frame in enumerate(inner):
        code = frame.f_code
        if code.co_filename.endswith(_API_FILES):
            above = at + 1
            if not code.co_name.startswith(("_", "<")) and code.co_name != "wrapper":
                api, api_file = code.co_name, code.co_filename
    via = next((_qualified(frame) for frame in reversed(inner[above:]) if _is_informative(frame)), "")
    if GENERATED in kinds[:first] and not api:
        via = "a compiled graph"

    innermost = frames[0].f_code if frames else None
    waiter: Waiter = "python"
    if innermost is None or innermost.co_name == torch_tensors.BACKWARD_FRAME:
        waiter = "reducer"
    elif kinds[0] == INSTRUMENTATION and not innermost.co_filename.startswith(_VIRTUAL_GPU):
        waiter = "wait_tensor" if innermost.co_name == "functional_send" else "helper"
    elif not api_file.endswith(_API_FILES[0]) and innermost.co_filename.endswith("_ops.py"):
        waiter = "wait_tensor"
    public = api_file.endswith(_API_FILES[0])
    direct = public and not via and bool(lines)
    return Origin(
        Site(tuple(lines), api, via, handling), waiter, public, direct, tuple(f.f_code for f in frames)
    )


def raised_at(error: BaseException, root: str) -> str:
    """The innermost line of the user's in its traceback, or else the innermost of all."""
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    file, line = next((place for place in reversed(places) if _kinds[place[0]] == USER), places[-1])
    return f"{file.removeprefix(root)}:{line}"


def _is_informative(frame: FrameType) -> bool:
    code = frame.f_code
    kind = _kinds[code.co_filename]
    if kind == TORCH and _PASS_THROUGH.match(code.co_filename[len(_TORCH_FOLDER) :].replace(os.sep, "/")):
        return False
    name = _qualified(frame)
    wrapper = "<" in name or "wrapper" in code.co_name or code.co_name in ("inner", "decorate_context")
    return kind in (TORCH, LIBRARY) and not wrapper


def _qualified(frame: FrameType) -> str:
    code = frame.f_code
    if name := getattr(code, "co_qualname", ""):
        return str(name)
    if code.co_varnames[:1] == ("self",) and "self" in frame.f_locals:  # Python 3.10
        return f"{type(frame.f_locals['self']).__name__}.{code.co_name}"
    return code.co_name


def line_of(frame: FrameType, root: str) -> Line:
    file = frame.f_code.co_filename
    function = _RESUMED.sub("", frame.f_code.co_name)
    return Line(file.removeprefix(root), frame.f_lineno or frame.f_code.co_firstlineno, function)
