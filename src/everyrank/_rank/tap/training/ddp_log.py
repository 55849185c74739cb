"""Follows each DistributedDataParallel: whose parameters it has, and how forwards went through it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from everyrank._core.compat import torch_training
from everyrank._rank.tap.training import user_lines
from everyrank._rank.tap.training.log import Log, Observer
from everyrank._rules.advice.observations import Place, UnusedParameters
from everyrank._rules.checker.calls import UNCHECKED
from everyrank._rules.checker.state import BUFFER, Fact

_alive: Any = WeakIdKeyDictionary()
"""Each with the ids of its frozen parameters. A pooled rank may have made one in an earlier test."""


def made(ddp: DistributedDataParallel, reduced: Sequence[torch.Tensor]) -> None:
    others = set(map(id, torch_training.parameters_in(ddp))).difference(map(id, reduced))
    _alive[ddp] = others - torch_training.ignored_by(ddp)
    user_lines.note(ddp, "made")


class _Forward(NamedTuple):
    serial: int
    reduced: bool
    place: Place


class DdpLog(Log):
    subject = "DistributedDataParallel"

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._recorder = observer.recorder
        self._shapes: dict[str, torch.Size] = {}
        self._serials = itertools.count(1)
        self._last: dict[int, _Forward] = {}
        self._told: set[UnusedParameters] = set()

    def wrapping(self, module: object) -> None:
        if isinstance(module, nn.Module):
            self._note_buffers(module)

    def _note_buffers(self, module: nn.Module) -> None:
        """DDP broadcasts them as one tensor, so a mismatch would not tell which one differs."""
        shapes = {name: buffer.shape for name, buffer in torch_training.broadcast_buffers(module)}
        if changed := [name for name, shape in shapes.items() if self._shapes.get(name) != shape]:
            self._shapes |= shapes
            facts = {
                (BUFFER, name): Fact(f"the buffer {name} has the shape {list(shapes[name])}")
                for name in changed
            }
            self._recorder.queue.append(("learned", facts))

    def forward(self, ddp: DistributedDataParallel) -> None:
        if vars(ddp).get("broadcast_buffers") is not False:
            self._note_buffers(ddp.module)
        if torch.is_grad_enabled():
            reduced = ddp.require_backward_grad_sync
            self._last[id(ddp)] = _Forward(
                next(self._serials), reduced, None if reduced else user_lines.here()
            )

    def refused(self, error: RuntimeError, ddp: DistributedDataParallel) -> None:
        self._tell_unused(ddp, torch_training.unused_in(ddp, error), raised=True)

    def counts(self) -> dict[int, int]:
        return {key: forward.serial for key, forward in self._last.items()}

    def reducing(self) -> Iterator[tuple[DistributedDataParallel, int]]:
        """Each live one whose last forward was not under `no_sync`, with the number of that."""
        for ddp in list(_alive):
            if (last := self._last.get(id(ddp))) and last.reduced:
                yield ddp, last.serial

    def owners(self) -> Iterator[tuple[DistributedDataParallel, tuple[int, ...]]]:
        """Each live one, with the ranks over which it reduces."""
        for ddp in list(_alive):
            yield ddp, self.ranks_of(ddp)

    def ranks_of(self, ddp: DistributedDataParallel) -> tuple[int, ...]:
        group, _ = self._recorder.defaults.identify(ddp.process_group, ddp.device)
        return (self._recorder.rank,) if group.epoch == UNCHECKED else group.members

    def routes(
        self, before: Mapping[int, int], tensors: Sequence[torch.Tensor]
    ) -> dict[int, tuple[Any, Place]]:
        """For the parameters that DDP has: how the last forward went, if there was one since `before`."""
        routes: dict[int, tuple[Any, Place]] = {}
        wanted = set(map(id, tensors))
        # A parameter that was unfrozen may have a later wrapper too, which then counts.
        for ddp in list(_alive):
            own = [tensor for tensor in torch_training.parameters_in(ddp) if id(tensor) in wanted]
            last = self._last.get(id(ddp))
            route: tuple[str, Place] = "reduced", None
            if last is None or last.serial == before.get(id(ddp)):
                route = "bypassed", None
            elif not last.reduced:
                route = "no_sync", user_lines.of(ddp).get("no_sync", last.place)
            elif len({tensor.grad is None for tensor in own if tensor.requires_grad}) > 1:
                # torch would say so only at the next forward, which a short test never makes.
                self._tell_unused(ddp, torch_training.unused_now(ddp), raised=False)
            routes.update(dict.fromkeys(map(id, own), route))
            routes.update(dict.fromkeys(_alive[ddp] & wanted, ("frozen", None)))
        return routes

    def _tell_unused(self, ddp: DistributedDataParallel, names: Sequence[str], *, raised: bool) -> None:
        unused = UnusedParameters(tuple(names), user_lines.of(ddp).get("made"), raised)
        if names and unused not in self._told:
            self._told.add(unused)
            self.observer.emit(unused)
