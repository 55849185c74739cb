"""``torch.cuda.CUDAGraph``. ``csrc/order_graph.cpp`` captures and replays."""

from __future__ import annotations

import ctypes
import importlib
import itertools
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from everyrank._virtual_gpu import kernels, native, races

_MODES = ("global", "thread_local", "relaxed")
_pools = itertools.count(1)
_captures: weakref.WeakSet[_Capture] = weakref.WeakSet()


def install() -> None:
    vars(torch._C).update(
        _CUDAGraph=_Graph,
        _graph_pool_handle=lambda: (0, next(_pools)),
        _cuda_isCurrentStreamCapturing=is_capturing,
    )
    # torch's module makes its class again, on our base.
    module = importlib.reload(torch.cuda.graphs)
    for name, value in vars(module).items():
        if getattr(value, "__module__", "") == module.__name__ and hasattr(torch.cuda, name):
            setattr(torch.cuda, name, value)


def is_capturing() -> bool:
    return bool(native.library().everyrank_is_capturing())


def at_each_replay(stream: torch.Stream, action: Callable[[torch.Stream], object]) -> bool:
    """Says whether `stream` is being captured. If so, `action` will get the stream that takes its place."""
    identity = {"device_index": stream.device_index, "device_type": stream.device_type}
    branch = torch.Stream(stream_id=races.FIRST_BRANCH + stream.stream_id, **identity)
    is_origin = any(each.stream == stream and not each.ended for each in _captures)

    def replay() -> None:
        action(torch.cuda.current_stream(stream.device) if is_origin else branch)

    with torch.cuda.stream(torch.cuda.Stream(stream_id=stream.stream_id, **identity)):
        if captured := is_capturing():
            kernels.launch("an event", replay, [], [])
    return captured


class _Capture:
    """Owns the compiled graph, and with that the bytes of every tensor that it uses."""

    def __init__(self, pool: tuple[int, int], mode: int) -> None:
        self.pool, self.stream, self.ended = pool, torch.cuda.current_stream(), False
        self.handle = ctypes.c_void_p(native.library().everyrank_begin_capture(sum(pool), mode))
        native.library().everyrank_count_graph(sum(pool), +1)
        _captures.add(self)
        weakref.finalize(self, _delete, self.handle, sum(pool)).atexit = False


def _delete(handle: ctypes.c_void_p, pool: int) -> None:
    native.library().everyrank_delete_graph(handle)
    native.library().everyrank_count_graph(pool, -1)


class _Graph:
    _capture: _Capture | None = None

    def __new__(cls, keep_graph: bool = False) -> Any:
        return super().__new__(cls)

    def __init__(self, keep_graph: bool = False) -> None:
        pass

    def capture_begin(self, pool: tuple[int, int] | None = None, capture_error_mode: str = "global") -> None:
        if capture_error_mode not in _MODES:
            raise RuntimeError(
                "Unknown capture error mode. Expected `global`, `thread_local`, or `relaxed`, "
                f"got {capture_error_mode}"
            )
        if self._capture:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. To capture a new graph, create a new "
                "instance."
            )
        if torch.cuda.current_stream() == torch.cuda.default_stream():
            raise RuntimeError(
                "CUDA graphs must be captured on a non-default stream. (However, after capture, it's ok to "
                "replay them on the default stream.)"
            )
        if is_capturing():
            raise RuntimeError(
                "CUDA error: the operation cannot be performed in the present state\n"
                "This stream is already being captured."
            )
        self._capture = _Capture(pool or (next(_pools), 0), _MODES.index(capture_error_mode))

    def capture_end(self) -> None:
        capture = self._capture
        if capture is None or capture.ended or capture.stream != torch.cuda.current_stream():
            raise RuntimeError("Capture must end on the same stream it began on.")
        self._capture, capture.ended = None, True
        if not native.library().everyrank_end_capture(capture.handle):
            warnings.warn(
                "The CUDA Graph is empty. This usually means that the graph was attempted to be captured on "
                "wrong device or stream.",
                stacklevel=2,
            )
        self._capture = capture

    # From torch 2.14 on, a capture ends in two steps.
    capture_end_pre = capture_end

    def capture_end_post(self) -> None:
        pass

    @property
    def _has_graph_exec(self) -> bool:
        return self._capture is not None and self._capture.ended

    def replay(self) -> None:
        capture = self._captured("replay")
        if is_capturing():
            raise RuntimeError("Cannot prepare for replay during capturing stage.")
        native.checker().replay(capture.handle.value)

    def instantiate(self) -> None:
        self._captured("instantiate")

    def pool(self) -> tuple[int, int]:
        return self._captured("pool").pool

    def pools(self) -> list[tuple[int, int]]:
        return [self._captured("pools").pool]

    def reset(self) -> None:
        self._capture = None

    def register_generator_state(self, generator: torch.Generator) -> None:
        """A capture finds the generators that it draws from."""

    def enable_debug_mode(self) -> None:
        """That only allows `debug_dump`."""

    @staticmethod
    def _refuse(*arguments: object) -> NoReturn:
        raise NotImplementedError(
            "Looking into a CUDA graph, or a conditional node, cannot run on a virtual GPU."
        )

    debug_dump = raw_cuda_graph = raw_cuda_graph_exec = get_currently_capturing_graph = _refuse
    begin_capture_to_if_node = begin_capture_to_while_node = end_capture_to_conditional_node = _refuse
    set_conditional_handle_for_current_node = _retain_pool = _refuse

    def _captured(self, method: str) -> _Capture:
        if self._capture is None or not self._capture.ended:
            raise RuntimeError(f"Called CUDAGraph::{method} without a preceding successful capture.")
        return self._capture
