"""Words the races that the stream checker (``csrc/order.cpp``) finds."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import linecache
import os
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch

from everyrank._core.system import frames
from everyrank._virtual_gpu import native, reporting

_PLUMBING, _LIBRARY = range(2)
_BETWEEN_STREAMS, _REUSE, _WITH_HOST = range(3)
_TORCHS_HOOKS = "/torch/distributed/algorithms/ddp_comm_hooks/"
_DDPS_FIRST_BROADCAST = "/torch/distributed/utils.py:_sync_params_and_buffers"

FIRST_NCCL_STREAM = 1 << 20
"""Each communicator has a stream, whose id is far above those that torch hands out."""

Place = tuple[CodeType, int] | None
Site = tuple[Place, Place, bool]
"""The user's line, the innermost line of a library below it, and whether backward came between the two."""


class Party(NamedTuple):
    operator: str
    writes: bool
    device: int
    stream: int
    site: Site

    @property
    def is_nccl(self) -> bool:
        return self.stream >= FIRST_NCCL_STREAM

    @property
    def place(self) -> str:
        stream = (
            "NCCL's stream"
            if self.is_nccl
            else f"stream {self.stream}"
            if self.stream
            else "the default stream"
        )
        return f"{stream} of cuda:{self.device}"

    def lines(self, when: str, what: str = "it") -> list[str]:
        operator = self.operator.removeprefix("aten::").replace("_local_scalar_dense", "item()")
        return _at(
            f"{when}, {operator} {'writes' if self.writes else 'reads'} {what} on {self.place}", self.site
        )


@functools.cache
def checker() -> Any:
    """The compiled module of ``csrc/nccl.cpp``."""
    loader = importlib.machinery.ExtensionFileLoader("_order", native.library()._name)
    spec = importlib.machinery.ModuleSpec(loader.name, loader, origin=loader.path)
    module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def install(wait: Callable[[list[int], float], None]) -> None:
    """`wait` blocks until the NCCL calls with these numbers have ended."""
    own, torchs, pythons = frames.PACKAGE, os.path.dirname(torch.__file__) + os.sep, frames.STANDARD_LIBRARY
    passing = ("distributed_c10d.py", "c10d_logger.py", "_functional_collectives.py")
    files = [
        (own, _PLUMBING),
        *[(f"{torchs}distributed/{name}", _PLUMBING) for name in passing],
        *[(f"{torchs}{folder}/", _LIBRARY) for folder in ("distributed", "nn/parallel", "optim", "testing")],
        (torchs, _PLUMBING),
        *[(f"-packages/{name}/", _PLUMBING) for name in ("_pytest", "pluggy")],
        ("-packages/", _LIBRARY),
        *[(text, _PLUMBING) for text in (pythons, "<frozen ", "<string>", "<eval_with_key")],
    ]
    checker().watch(_report, wait, files)


def reset() -> None:
    checker().forget()


def _report(kind: int, earlier: tuple[Any, ...], later: tuple[Any, ...], freed: Site) -> None:
    first, second = Party(*earlier), Party(*later)
    library = first.site[1]
    source = f"{library[0].co_filename}:{library[0].co_name}" if library else ""
    # PowerSGD's last callback frees a tensor that its stream still reads, and no user can fix that.
    if kind == _REUSE and _TORCHS_HOOKS in source:
        return
    # Lightning makes DDP on a side stream and never waits for it, so each of its users would be told.
    if kind == _BETWEEN_STREAMS and source.endswith(_DDPS_FIRST_BROADCAST):
        return
    code, summary, details = (
        _between_streams(first, second)
        if kind == _BETWEEN_STREAMS
        else _reuse(first, freed, second)
        if kind == _REUSE
        else _with_host(first, second)
    )
    reporting.report(code, summary, details)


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
            *_at(f"Then the host {deed} it", host.site),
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
