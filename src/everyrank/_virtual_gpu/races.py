"""Words the races that the stream checker (``csrc/order.cpp``) finds."""

from __future__ import annotations

import linecache
import os
import re
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

from everyrank._core.system import frames
from everyrank._virtual_gpu import native, reporting

_PLUMBING, _LIBRARY, _USER = range(3)
_BETWEEN_STREAMS, _REUSE, _EARLY_WRITE, _WITH_HOST, _FREED_UNDER_GRAPH, _UNWRITTEN = range(6)
_TORCHS_LIBRARIES = re.compile(
    r"/torch/(distributed/(?!distributed_c10d|c10d_logger|_functional_coll)|nn/parallel/|optim/|cuda/graphs)"
)
"""The parts of torch whose lines say something, since they work on tensors of their own."""
_TORCHS_HOOKS = "/torch/distributed/algorithms/ddp_comm_hooks/"
_DCPS_STAGER = "/torch/distributed/checkpoint/_state_dict_stager.py"
_DDPS_FIRST_BROADCAST = "/torch/distributed/utils.py:_sync_params_and_buffers"

FIRST_NCCL_STREAM = 1 << 20
"""Each communicator has a stream, whose id is far above those that torch hands out."""
FIRST_BRANCH = 1 << 40
"""And those of a graph's branches are above all of them."""

Place = tuple[CodeType, int] | None
Site = tuple[Place, Place, bool]
"""The user's line, the innermost line of a library below it, and whether backward came between the two."""

_name_at: Callable[[int], str] | None = None
_told_unwritten: set[tuple[Site, str]] = set()


class Party(NamedTuple):
    operator: str
    writes: bool
    device: int
    stream: int
    site: Site

    @property
    def is_nccl(self) -> bool:
        return FIRST_NCCL_STREAM <= self.stream < FIRST_BRANCH

    @property
    def place(self) -> str:
        if self.stream >= FIRST_BRANCH:
            stream = "a graph's branch"
        elif self.is_nccl:
            stream = "NCCL's stream"
        else:
            stream = f"stream {self.stream}" if self.stream else "the default stream"
        return f"{stream} of cuda:{self.device}"

    @property
    def name(self) -> str:
        return self.operator.removeprefix("aten::").replace("_local_scalar_dense", "item()")

    def lines(self, when: str, what: str = "it") -> list[str]:
        return _at(
            f"{when}, {self.name} {'writes' if self.writes else 'reads'} {what} on {self.place}", self.site
        )


def set_namer(namer: Callable[[int], str]) -> None:
    """`namer` says what the tensor at an address is called, or nothing."""
    global _name_at
    _name_at = namer


def install(queue: object) -> None:
    """`queue` is the one of ``nccl/queue.py``."""
    native.checker().watch(_report, queue, _kind_of)


def reset() -> None:
    native.checker().forget()
    _told_unwritten.clear()


def _kind_of(file: str) -> int:
    kind = frames.kinds[file]
    if kind == frames.LIBRARY or (kind == frames.TORCH and _TORCHS_LIBRARIES.search(file)):
        return _LIBRARY
    return _USER if frames.is_users_file(file) else _PLUMBING


def _report(
    kind: int, earlier: tuple[Any, ...], later: tuple[Any, ...], freed: Site, read: int, allocated: int
) -> None:
    first, second = Party(*earlier), Party(*later)
    library = first.site[1]
    source = f"{library[0].co_filename}:{library[0].co_name}" if library else ""
    # PowerSGD's last callback frees a tensor that its stream still reads, and no user can fix that.
    if kind == _REUSE and _TORCHS_HOOKS in source:
        return
    # Lightning makes DDP on a side stream and never waits for it, so each of its users would be told.
    if kind == _BETWEEN_STREAMS and source.endswith(_DDPS_FIRST_BROADCAST):
        return
    # Nor does the stream of DCP's stager wait for the work before it. Work after it must wait for the copies.
    if kind == _BETWEEN_STREAMS and second.site[1] and second.site[1][0].co_filename.endswith(_DCPS_STAGER):
        return
    if kind == _UNWRITTEN:
        return _report_unwritten(first, second, read, allocated)
    wordings = {
        _BETWEEN_STREAMS: lambda: _between_streams(first, second),
        _REUSE: lambda: _reuse(first, freed, second),
        _EARLY_WRITE: lambda: _early_write(first, second),
        _WITH_HOST: lambda: _with_host(first, second),
        _FREED_UNDER_GRAPH: lambda: _freed_under_graph(first, freed, second),
    }
    reporting.report(*wordings[kind]())


def _between_streams(first: Party, second: Party) -> tuple[str, str, list[str]]:
    fix = (
        "Call wait() on the first call's work before the second, with the second's stream current."
        if first.is_nccl
        else "Before the second, make its stream wait for the first's, with wait_stream or an event."
    )
    return (
        "stream-race",
        "two streams use the same memory, and neither waits for the other.",
        [
            *first.lines("First"),
            *second.lines("Then"),
            f"On a GPU they may run in either order, or together. {fix}",
        ],
    )


def _reuse(use: Party, freed: Site, reuse: Party) -> tuple[str, str, list[str]]:
    return (
        "freed-in-use",
        "a tensor is freed while another stream may still use it, and its memory can be handed out again.",
        [
            *use.lines("First"),
            *_at("Then it is freed", freed),
            *reuse.lines("Then", "a new tensor"),
            "The allocator may give the new tensor the same memory, since both were allocated on one stream.",
            "Call record_stream on the first with the stream that uses it, or wait for that stream.",
        ],
    )


def _early_write(use: Party, write: Party) -> tuple[str, str, list[str]]:
    return (
        "freed-in-use",
        "a new tensor is written on another stream, while work on its memory's last owner may be pending.",
        [
            *use.lines("First", "a tensor that is then freed"),
            *write.lines("Then", "the tensor that got its memory"),
            "The allocator hands out memory at once, since work on the stream that allocates comes in order.",
            "After allocating, make the other stream wait for that one. Or allocate on the other stream.",
        ],
    )


def _freed_under_graph(use: Party, freed: Site, replay: Party) -> tuple[str, str, list[str]]:
    return (
        "freed-in-use",
        "a CUDA graph is replayed after one of its tensors has been freed.",
        [
            *_at(f"First, {use.name} is captured with it", use.site),
            *_at("Then it is freed", freed),
            *_at("Then the graph is replayed", replay.site),
            "A graph keeps only addresses. Keep its inputs alive, and copy_ new values into them.",
        ],
    )


def _report_unwritten(origin: Party, reader: Party, read: int, allocated: int) -> None:
    name = (_name_at(read) or _name_at(allocated)) if _name_at else ""
    # Libraries compute with their own padding, and learn shapes from empty tensors. No user can mend that.
    library = (origin if any(origin.site) else reader).site[1]
    if (library and not name) or (origin.site, name) in _told_unwritten:
        return
    _told_unwritten.update({(origin.site, name), (origin.site, "")})
    if origin.operator != "nccl":
        source = _at("It is allocated", origin.site)
    elif any(origin.site):
        source = _at("It has come through NCCL. This rank last copied such memory from", origin.site)
    else:
        source = ["It has come from another rank."]
    details = [
        *source,
        *_at(f"Then {reader.name} reads it", reader.site),
        "On a GPU it holds whatever was there before. Initialise or load everything that empty or "
        "to_empty makes, and replay a graph before using its results.",
        'If it is meant, silence this with ignore="uninitialised", or a command\'s --ignore.',
    ]
    summary = f"{name or 'a tensor'} is read before anything has written it."
    reporting.report("uninitialised", summary, details)


def _with_host(copy: Party, host: Party) -> tuple[str, str, list[str]]:
    summary, deed = (
        ("the host uses the result of a non_blocking copy before the copy is known to be complete.", "uses")
        if copy.writes
        else ("the host overwrites pinned memory that a non_blocking copy may not have read yet.", "writes")
    )
    return (
        "unfinished-copy",
        summary,
        [
            *copy.lines("First", "pinned memory"),
            *_at(
                "It has changed by this wait" if host.name == "wait" else f"Then the host {deed} it",
                host.site,
            ),
            "In between, synchronize the stream, or an event recorded after the copy.",
        ],
    )


def _at(heading: str, site: Site) -> list[str]:
    user, library, backward = site
    lines = [f"    {_line(place)}" for place in (user, library) if place]
    return [f"{heading}{', during backward' if backward else ''}{':' if lines else '.'}", *lines]


def _line(place: tuple[CodeType, int]) -> str:
    code, instruction = place
    number = next(
        (line for start, end, line in code.co_lines() if start <= instruction < end and line),
        code.co_firstlineno,
    )
    file = code.co_filename.removeprefix(os.getcwd() + os.sep).rpartition("-packages" + os.sep)[2]
    return f"{file}:{number}  {linecache.getline(code.co_filename, number).strip()}".rstrip()
