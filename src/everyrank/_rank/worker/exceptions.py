"""An exception's way from a rank to the supervisor."""

from __future__ import annotations

import builtins
import os
import pickle
import re
import traceback
from collections.abc import Iterator
from contextlib import suppress
from unittest import SkipTest

from everyrank._core.model.messages import PackedError
from everyrank._core.model.outcomes import Outcome, Stage, Status
from everyrank._core.model.text import clip
from everyrank._core.system import pickling
from everyrank._core.system.frames import is_harness_file

_LONGEST_SUMMARY = 400
_LONGEST_DETAILS = 64 * 1024

# How gloo, NCCL and the store word it when the other side has gone.
_TRANSPORT = re.compile(r"gloo|nccl|c10d|TCPStore|tensorpipe", re.IGNORECASE)
_GONE = re.compile(
    r"closed by (remote )?peer|reset by peer|broken pipe|connection refused|socket closed|pair closure"
    r"|remote process exited|Connection was likely closed|\beof(: end of file| \(this error)",
    re.IGNORECASE,
)


class Stopped(BaseException):
    """Raised in a rank's main thread when the test is over because of another rank."""


def describe(error: BaseException, rank: int, stage: Stage, details: str | None = None) -> Outcome:
    if isinstance(error, Stopped):
        return Outcome(rank, Status.STOPPED, stage, "was stopped")
    # By name, since pytest may not be imported; XFailed is `pytest.xfail()`, which merges like a skip.
    if isinstance(error, SkipTest) or {("builtins", "Skipped"), _XFAILED} & set(_lineage(type(error))):
        return Outcome(rank, Status.SKIPPED, stage, _message(error), origin=_origin(error))
    details = clip(render(error) if details is None else details, _LONGEST_DETAILS)
    if isinstance(error, SystemExit):
        code = 0 if error.code is None else error.code
        if not isinstance(code, int):
            code = 1
        summary = f"called sys.exit({error.code!r})"
        return Outcome(rank, Status.CRASHED, stage, summary, details, exit_code=code, origin=_origin(error))
    first_line = next(iter(_message(error).strip().splitlines()), "")[:_LONGEST_SUMMARY]
    summary = f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
    return Outcome(rank, Status.FAILED, stage, summary, details, origin=_origin(error))


_XFAILED = ("_pytest.outcomes", "XFailed")


def lost_peer(error: BaseException) -> bool:
    """Whether this says no more than that another rank has gone."""
    seen: BaseException | None = error
    for _ in range(10):
        if seen is None:
            break
        text = f"{type(seen).__module__} {_message(seen)}".replace("torch.distributed", "c10d")
        if isinstance(seen, RuntimeError) and _TRANSPORT.search(text) and _GONE.search(text):
            return True
        seen = seen.__cause__
    return False


def render(error: BaseException) -> str:
    """Python's own traceback, without the harness's frames."""
    described = traceback.TracebackException.from_exception(error)
    described.stack[:] = [frame for frame in described.stack if not is_harness_file(frame.filename)]
    return "".join(described.format()).rstrip()


def pack(error: BaseException) -> PackedError:
    kind = type(error)
    pickled = None
    # pytest's outcomes claim to be builtins; cloudpickle would send a copy of their class.
    if kind.__module__ != "builtins" or hasattr(builtins, kind.__name__):
        with suppress(Exception):
            pickled = pickling.dumps(error)
    return PackedError(pickled, _lineage(kind), _message(error))


def unpack(packed: PackedError) -> BaseException:
    """The exception itself, or a stand-in with its name and message and the closest class known here."""
    with suppress(Exception):
        error = pickle.loads(packed.pickled or b"")
        if isinstance(error, BaseException):
            return error
    known = {(kind.__module__, kind.__qualname__): kind for kind in _family(BaseException)}
    body = {"__str__": lambda _: packed.message, "__module__": __name__, "msg": packed.message}
    for base in (known[name] for name in packed.lineage if name in known):
        with suppress(Exception):
            stand_in = type(packed.lineage[0][1].rpartition(".")[2], (base,), body)
            made: BaseException = base.__new__(stand_in)
            made.args = (packed.message,)
            return made
    return Exception(packed.message)


def _family(kind: type[BaseException]) -> Iterator[type[BaseException]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)


def _lineage(kind: type[BaseException]) -> tuple[tuple[str, str], ...]:
    return tuple((base.__module__, base.__qualname__) for base in kind.__mro__)


def _message(error: BaseException) -> str:
    try:
        return clip(str(error), _LONGEST_DETAILS)
    except Exception:
        return "<its str() failed>"


def _origin(error: BaseException) -> str:
    """Every line of the user's on the way to the error: a shared helper alone does not make two the same."""
    places = (
        f"{os.path.abspath(frame.f_code.co_filename)}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not is_harness_file(frame.f_code.co_filename)
    )
    return "\n".join((type(error).__qualname__, *places))
