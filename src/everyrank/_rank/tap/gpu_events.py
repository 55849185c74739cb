"""Passes on what the virtual GPUs find, when their NCCL calls really run, and where the host waits."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Sequence
from functools import partial

from everyrank import _virtual_gpu
from everyrank._core.compat import torch_tensors
from everyrank._core.model.findings import Finding
from everyrank._core.system import frames
from everyrank._rank.tap.recorder import Active, Recorder
from everyrank._virtual_gpu import nccl, reporting

_Claim = tuple[Recorder, int] | None
"""A call's number in the record of the test that made it. None for one that the tap did not see."""


def attach(supervised: bool) -> None:
    _virtual_gpu.set_reporter(partial(_report, supervised))
    nccl.set_observer(_NcclEvents())


def _report(supervised: bool, finding: Finding) -> None:
    recorder = Active.recorder
    if recorder is None or not recorder.connected or (finding.grade == "error" and not supervised):
        reporting.report_here(finding)
    else:
        # Each rank makes the same mistake on a device of its own.
        recorder.send(("found", finding, re.sub(r"(?i)(cuda:|rank |stream )\d+", "", str(finding))))


def _numbers(claims: Sequence[_Claim]) -> list[int]:
    return [claim[1] for claim in claims if claim is not None and claim[0] is Active.recorder]


class _NcclEvents:
    """Follows `nccl.queue.QueueObserver`."""

    def connecting(self, ranks: Sequence[int], pair: bool) -> None:
        if (recorder := Active.recorder) and (number := recorder.thread.issuing):
            recorder.send(("connecting", number, tuple(ranks), pair))

    def claim(self, pair: bool) -> _Claim:
        if (recorder := Active.recorder) and (number := recorder.thread.issuing):
            recorder.thread.issuing = 0
            recorder.queue.append(("enqueued", number, pair))
            return recorder, number
        return None

    def started(self, claims: list[_Claim]) -> None:
        if (recorder := Active.recorder) and (numbers := _numbers(claims)):
            recorder.send(("started", numbers))

    def ended(self, claims: list[_Claim], failed: bool) -> None:
        if (recorder := Active.recorder) and (numbers := _numbers(claims)):
            recorder.send(("ran", numbers, failed))

    def blocked(self, claims: list[_Claim], seconds: float | None) -> None:
        if recorder := Active.recorder:
            numbers, line = _numbers(claims), frames.user_line()
            recorder.send(
                *[
                    ("host_waits", thread, numbers, seconds, frame, line)
                    for thread, frame in _held_up(recorder).items()
                ]
            )

    def resumed(self, failed: list[_Claim]) -> None:
        if recorder := Active.recorder:
            recorder.queue += [("resumed", thread) for thread in _held_up(recorder)]
            if numbers := _numbers(failed):
                recorder.dirty = True
                recorder.queue.append(("broke", numbers, time.time()))
            recorder.send()


def _held_up(recorder: Recorder) -> dict[int, str]:
    """The threads that wait while this one does, each with its innermost function."""
    threads = {threading.get_ident(): threading.Condition.wait.__name__}
    if torch_tensors.backward_pass() is not None:
        # Backward runs on a thread of autograd's while its caller waits.
        threads.setdefault(recorder.main_thread, torch_tensors.BACKWARD_FRAME)
    return threads
