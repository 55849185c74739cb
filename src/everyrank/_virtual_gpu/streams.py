"""``torch.cuda.Stream`` and ``Event``, on torch's classes for any device, which call our guard."""

from __future__ import annotations

import dis
import functools
import importlib
import sys
import time
from types import CodeType, FrameType
from typing import Any

import torch

from everyrank._virtual_gpu import graphs, kernels, native

_CUDA = 1
"""Its number among torch's device types."""


class _StreamBase(torch.Stream):
    def __new__(cls, priority: int = 0, stream_ptr: int | None = None, **identity: int) -> Any:
        if stream_ptr is not None:
            identity = {"stream_id": stream_ptr, "device_index": torch.cuda.current_device()}
        if identity:
            return super().__new__(cls, **{"device_type": _CUDA, **identity})
        return super().__new__(cls, torch.device("cuda", torch.cuda.current_device()), priority=priority)

    def __init__(self, *arguments: object, **keywords: object):
        pass

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    @property
    def priority(self) -> int:
        return -(self.stream_id % 4)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def query(self) -> bool:
        return _answer_is_read() and super().query()


class _EventBase(torch.Event):
    # torch.Event times only events of exactly its own class.
    _timed: bool
    _interprocess: bool
    _external: bool
    """A graph then records it, or waits for it, at each replay. It is no edge of the graph."""
    _recorded: float | None = None
    _device: torch.device | None = None

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> Any:
        event = super().__new__(cls, "cuda", blocking=blocking)
        event._timed, event._interprocess, event._external = enable_timing, interprocess, external
        return event

    def __init__(self, *arguments: object, **keywords: object):
        pass

    def record(self, stream: torch.Stream | None = None) -> None:
        if self._timed and self._interprocess:
            raise RuntimeError(
                "CUDA error: invalid argument\nAn event cannot be both timed and interprocess."
            )
        stream = stream or torch.cuda.current_stream()
        if not (self._external and graphs.at_each_replay(stream, self._record)):
            self._record(stream)

    def _record(self, stream: torch.Stream) -> None:
        super().record(stream)
        self._recorded, self._device = time.perf_counter(), stream.device

    def wait(self, stream: torch.Stream | None = None) -> None:
        stream = stream or torch.cuda.current_stream()
        if not (self._external and graphs.at_each_replay(stream, super().wait)):
            super().wait(stream)

    def query(self) -> bool:
        return _answer_is_read() and super().query()

    def elapsed_time(self, other: Any) -> float:
        """By the host's clock."""
        if not (self._timed and other._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded is None or other._recorded is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not (torch.Event.query(self) and torch.Event.query(other)):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return float(1000 * (other._recorded - self._recorded))

    @property
    def device(self) -> torch.device | None:  # type: ignore[override]
        return self._device

    @property
    def cuda_event(self) -> int:
        return self.event_id

    @classmethod
    def ipc_handle(cls, *arguments: object) -> Any:
        raise NotImplementedError("An event of a virtual GPU cannot be shared with another process.")

    from_ipc_handle = ipc_handle  # type: ignore[assignment]


def install() -> None:
    vars(torch._C).update(
        _CudaStreamBase=_StreamBase,
        _CudaEventBase=_EventBase,
        _cuda_getCurrentStream=lambda index: (_current(index), index, _CUDA),
        _cuda_getCurrentRawStream=_current,
        _cuda_getDefaultStream=lambda index: (0, index, _CUDA),
        _cuda_getStreamFromExternal=lambda pointer, index: (pointer, index, _CUDA),
        _cuda_setStream=_set_stream,
        _cuda_sleep=lambda cycles: kernels.launch("_sleep", lambda: None, [], []),
    )
    # A class cannot change to a base of another layout, so torch's module makes its classes again.
    module = importlib.reload(torch.cuda.streams)
    vars(torch.cuda).update(Stream=module.Stream, ExternalStream=module.ExternalStream, Event=module.Event)


def _answer_is_read() -> bool:
    """Whether the caller of ``query`` does anything with the answer. If not, it has learnt nothing."""
    frame: FrameType | None = sys._getframe(2)
    while frame and (following := _instruction_after(frame.f_code, frame.f_lasti)) == "RETURN_VALUE":
        # A function that C called, such as a predicate, may be returning to that.
        frame = frame.f_back if frame.f_code.co_name == "query" else None
    return frame is None or following != "POP_TOP"


@functools.cache
def _instruction_after(code: CodeType, offset: int) -> str:
    return next((each.opname for each in dis.get_instructions(code) if each.offset > offset), "")


def _current(index: int) -> int:
    return int(native.library().everyrank_get_stream(index))


def _set_stream(stream_id: int, device_index: int, device_type: int) -> None:
    native.library().everyrank_set_stream(device_index, stream_id)
