"""Passes on what the virtual GPUs find, when their NCCL calls really run, and where the host waits."""

from __future__ import annotations

import re
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial

import torch

from everyrank import _virtual_gpu
from everyrank._core.compat import torch_modules, torch_tensors, torch_training
from everyrank._core.model.findings import Finding
from everyrank._core.system import frames, oscalls
from everyrank._rank.inspection import modules
from everyrank._rank.tap.recorder import Active, DefinedCall, Recorder
from everyrank._rank.tap.training.observer import TrainingObserver
from everyrank._virtual_gpu import native, nccl, races, reporting

_Claim = tuple[Recorder, int] | None
"""A call's number in the record of the test that made it. None for one that the tap did not see."""


def attach(supervised: bool) -> None:
    _virtual_gpu.set_reporter(partial(_report, supervised))
    nccl.set_observer(_NcclEvents())
    races.set_namer(_name_at)


def _name_at(address: int) -> str:
    """The smallest tensor of any model that has this byte."""
    found = []
    with torch_tensors.plain_tensors():
        for root in modules.LiveModules().roots():
            for path, module in modules.named_modules(root):
                # During a forward pass, FSDP makes parameters plain attributes.
                parameters = vars(module) | torch_modules.parameters(module)
                for kind, held in (("parameter", parameters), ("buffer", torch_modules.buffers(module))):
                    for name, tensor in held.items():
                        plain = (
                            torch_training.local_tensor(tensor) if isinstance(tensor, torch.Tensor) else None
                        )
                        if plain is not None and 0 <= address - plain.data_ptr() < plain.nbytes:
                            label = f"the {kind} {modules.joined(path, name)} ({type(module).__name__})"
                            found.append((plain.nbytes, label))
    return min(found)[1] if found else ""


def _report(supervised: bool, finding: Finding) -> None:
    recorder = Active.recorder
    if recorder is None or not recorder.connected or (finding.grade == "error" and not supervised):
        reporting.report_here(finding)
    else:
        # Each rank makes the same mistake on a device of its own.
        # Only some may hold the shard that was left unwritten, and the others get it from those.
        text = finding.summary + finding.details[-3] if finding.code == "uninitialised" else str(finding)
        recorder.send(("found", finding, re.sub(r"(?i)(cuda:|rank |stream )\d+", "", text)))


def _numbers(claims: Sequence[_Claim]) -> list[int]:
    return [claim[1] for claim in claims if claim is not None and claim[0] is Active.recorder]


class _NcclEvents:
    """Follows `nccl.queue.QueueObserver`."""

    def connecting(self, ranks: Sequence[int], pair: bool) -> None:
        if (recorder := Active.recorder) and (issuing := recorder.thread.issuing):
            recorder.send(("connecting", issuing[0], tuple(ranks), pair))

    def claim(self, pair: bool) -> _Claim:
        if (recorder := Active.recorder) and (issuing := recorder.thread.issuing):
            recorder.thread.issuing = None
            recorder.queue.append(("enqueued", issuing[0], pair))
            return recorder, issuing[0]
        return None

    def set_aside(self) -> DefinedCall | None:
        if (recorder := Active.recorder) and (issuing := recorder.thread.issuing):
            recorder.thread.issuing = None
            # A call that is enqueued and never starts meets no other.
            recorder.queue += [("enqueued", issuing[0], False), ("ran", [issuing[0]], False)]
            return issuing[1]
        return None

    def claim_again(self, captured: DefinedCall | None, pair: bool) -> _Claim:
        if captured is None or (recorder := Active.recorder) is None:
            return None
        pending = recorder.issue(recorder.define(captured.call, captured.origin))
        recorder.queue.append(("enqueued", pending.number, pair))
        pending.end()
        return recorder, pending.number

    def started(self, claims: list[_Claim]) -> None:
        if (recorder := Active.recorder) and (numbers := _numbers(claims)):
            recorder.send(("started", numbers))

    def ended(self, claims: list[_Claim], failed: bool) -> None:
        if (recorder := Active.recorder) and (numbers := _numbers(claims)):
            recorder.send(("ran", numbers, failed))

    def blocked(self, claims: list[_Claim], seconds: float | None) -> Callable[[], bool] | None:
        if (recorder := Active.recorder) is None:
            return None
        numbers, line, threads = _numbers(claims), frames.user_line(), _held_up(recorder)
        gives_up = None
        if any(frame.f_code is TrainingObserver.safely.__code__ for frame, _ in traceback.walk_stack(None)):
            # The wait is our own, and must not cause a deadlock. The supervisor asks for the stacks when it
            # suspects one. It convicts no thread that is elsewhere than it said, and we stop looking.
            threads = dict.fromkeys(threads, "looking")
            asked = partial(native.library().everyrank_count_signals, oscalls.STACKS_SIGNAL)
            gives_up = partial(lambda before: asked() > before, asked())
        recorder.send(
            *[("host_waits", thread, numbers, seconds, frame, line) for thread, frame in threads.items()]
        )
        return gives_up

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
