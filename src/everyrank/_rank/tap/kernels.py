"""Sits in the dispatcher, where it sees calls from Python, from C++ and from compiled graphs alike."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from everyrank._core.compat import torch_dispatcher, torch_tensors
from everyrank._rank.tap import arguments, call_sites, keep_alive, waits
from everyrank._rank.tap.arguments import Operator, flatten
from everyrank._rank.tap.recorder import Active, DefinedCall, PendingCall, Recorder

__tracebackhide__ = True


def install() -> None:
    found = {name: torch_dispatcher.operator("c10d", name) for name in arguments.OPERATORS}
    if missing := [name for name, op in found.items() if op is None]:
        raise LookupError(f"there is no operator c10d::{missing[0]}")
    # Build them all first, so that an unfamiliar torch is left untouched.
    kernels = {name: _kernel(arguments.OPERATORS[name], op) for name, op in found.items()}
    for name, kernel in kernels.items():
        torch_dispatcher.intercept("c10d", name, kernel)


def _kernel(operator: Operator, op: Any) -> Callable[..., Any]:
    names = torch_dispatcher.argument_names(op)
    onward, past_tap = torch_dispatcher.onward(op), torch_dispatcher.past_tap
    unbox_group, unbox_work = torch_dispatcher.unboxers()
    group_at = names.index("process_group")
    pieces_at = names.index(operator.pieces) if operator.pieces else None
    others_at = names.index(operator.others) if operator.others else None
    reduce_at = names.index("reduce_op") if "reduce_op" in names else None
    scalars_at = [at for at, name in enumerate(names) if name in arguments.SCALARS]
    splits_at = [at for at, name in enumerate(names) if name in arguments.SPLITS]
    strided = torch.strided

    def look_up(
        recorder: Recorder, args: tuple[Any, ...], pieces: list[Any], others: list[Any], caller: Any
    ) -> DefinedCall:
        """A loop repeats its calls, so the work of describing one is done once for each fingerprint."""
        group = unbox_group(args[group_at])
        token = recorder.group_tokens.get(group) or recorder.group_tokens.setdefault(group, object())
        frames = call_sites.frames_from(caller)
        handling = recorder.handling()
        # Plain loops, as each comprehension would be a call of its own before Python 3.12.
        parts = [kernel, token, handling, call_sites.fingerprint(frames)]
        for t in pieces + others:
            parts += t.dtype, t.shape, t.device, t.layout is strided and t.stride()
        for at in scalars_at:
            # The dispatcher leaves out trailing arguments that have their default values.
            parts.append(args[at] if at < len(args) else None)
        for at in splits_at:
            parts.append(tuple(args[at]))
        if reduce_at is not None:
            given = torch_dispatcher.reduce_op_as_given(caller)
            parts.append(
                torch_dispatcher.reduce_op_number(args[reduce_at], caller) if given is None else given
            )
        key = tuple(parts)
        defined = recorder.defined.get(key)
        if defined is None:
            reduce = None if reduce_at is None else torch_dispatcher.reduce_op_number(args[reduce_at], caller)
            named = dict(zip(names, args, strict=False), reduce_op=reduce)
            origin = call_sites.origin(frames, handling, recorder.root)
            identity, timeout = recorder.defaults.identify(group, (pieces or others)[0].device)
            call = arguments.describe(operator, named, identity, timeout, origin.site)
            blocks = origin.public and (
                not named.get("async_op", True) or origin.site.api in ("send", "recv")
            )
            on_a_card = identity.nccl_like and not recorder.virtual_gpus
            guarded = (
                origin.direct and not blocks and (on_a_card or arguments.guarded(operator, call, pieces))
            )
            defined = recorder.defined[key] = recorder.define(
                call._replace(blocks=blocks), origin, guarded=guarded
            )
        return defined

    def kernel(keyset: Any, *args: Any) -> Any:
        recorder = Active.recorder
        if recorder is None:
            return onward(past_tap(keyset), *args)
        recorder.thread.newest = None
        pieces = [] if pieces_at is None else flatten(args[pieces_at])
        others = [] if others_at is None else flatten(args[others_at])
        defined: DefinedCall | None
        try:
            with torch_tensors.plain_tensors():
                defined = look_up(recorder, args, pieces, others, sys._getframe().f_back)
        except Exception as error:
            defined, blind = None, _blindness(recorder, operator, error)
        if defined is None:
            result = onward(past_tap(keyset), *args)
            recorder.send(blind)
            return result
        for listener in recorder.listeners:
            listener(defined.call)
        if operator.op == "monitored_barrier":  # It has no work: the call itself waits.
            return waits.wait_for(
                recorder.issue(defined, accepted=True), None, onward, past_tap(keyset), *args
            )

        pending = recorder.issue(defined)
        recorder.thread.issuing = pending.number, defined
        try:
            result = _in_backend(onward, past_tap(keyset), args)
        except BaseException as error:
            recorder.refused(pending, error)
            raise
        recorder.queue.append(("accepted", pending.number))
        if defined.guarded:
            try:
                _count_writes(pending, pieces, others)
            except Exception as error:
                recorder.send(_blindness(recorder, operator, error))
        if defined.origin.waiter == "python":
            _track_work(pending, unbox_work(result[-1] if type(result) is tuple else result))
        else:
            _track_native_wait(pending, pieces + others)
        return result

    return kernel


def _blindness(recorder: Recorder, operator: Operator, error: Exception) -> tuple[str, str]:
    """Arguments that we cannot read must not fail the user's call, nor leave a gap in the record."""
    recorder.dirty = True
    return "went_blind", f"the tap cannot read a call of {operator.op} ({type(error).__name__}: {error})"


def _in_backend(onward: Callable[..., Any], keyset: Any, args: tuple[Any, ...]) -> Any:
    """A stack that holds this frame shows that the operator has not returned."""
    return onward(keyset, *args)


def _count_writes(pending: PendingCall, pieces: list[torch.Tensor], others: list[torch.Tensor]) -> None:
    """NCCL has queued all that it will write once its operator returns. Other backends fill outputs later."""
    on_a_card = pending.defined.communicator is not None and not pending.recorder.virtual_gpus
    pending.tensors = pieces + others
    with torch_tensors.plain_tensors():
        pending.writes = list(map(torch_tensors.write_count, pending.tensors if on_a_card else pieces))


def _track_work(pending: PendingCall, work: Any) -> None:
    recorder = pending.recorder
    if work is None:  # NCCL has ordered it on the caller's stream, and there is nothing to wait for.
        waits.cover(pending)
        pending.end()
    elif type(work) is not dist.Work and waits.is_foreign(work):
        pending.awaited = True  # No wait for it will be seen.
        pending.abandon()
    else:
        recorder.thread.newest = (work, pending)
        if pending.defined.call.blocks:
            pending.awaited = True
            return  # The wait follows at once, and one write tells of both.
        recorder.handles[work] = pending
        if pending.defined.communicator is not None and pending.defined.origin.direct:
            recorder.nccl.add(pending.defined.communicator, pending)
            if not recorder.virtual_gpus:
                waits.see_device_waits()
    recorder.send()


def _track_native_wait(pending: PendingCall, tensors: list[torch.Tensor]) -> None:
    recorder, waiter = pending.recorder, pending.defined.origin.waiter
    if waiter in ("helper", "reducer") and pending.defined.call.group.backend == "gloo":
        keep_alive.keep(tensors)
    if waiter == "helper" and (calls := recorder.thread.helper) is not None:
        calls.append(pending)
        recorder.waits(threading.get_ident(), calls, waits.HELPER_FRAME)
        return
    if waiter == "reducer":
        waits.until_backward_ends(pending, own=True)
    elif waiter == "wait_tensor":
        # The input of an all-gather may also be the result of an earlier call, which it must not displace.
        with torch_tensors.plain_tensors():
            count = len(pending.defined.call.shapes)
            results = (
                tensors[count:]
                if pending.defined.call.op in ("all_gather", "all_to_all")
                else tensors[:count]
            )
            recorder.expect_wait_on(results, pending)
        if recorder.thread.messages is not None:
            recorder.thread.messages.append(pending)
    recorder.send()
