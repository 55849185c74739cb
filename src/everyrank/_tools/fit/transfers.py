"""Carries the small part of each call between the ranks that run, and answers for the others."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta

import torch

from everyrank._tools.fit.cast import Cast
from everyrank._virtual_gpu import hollow
from everyrank._virtual_gpu.hollow import Values
from everyrank._virtual_gpu.nccl.communicator import Communicator
from everyrank._virtual_gpu.nccl.plans import Message, Reduction, Region, TransferPlan

_SCRATCH = torch.zeros(2, dtype=torch.uint8, device="cpu")
"""A large call moves one byte of this, so that ranks wait for each other where they would."""


class Members:
    """A group's ranks. Those that run, and each one's twin, are by their places in the group."""

    def __init__(self, cast: Cast, ranks: Sequence[int], own: int) -> None:
        self.cast, self.ranks, self.own = cast, ranks, own
        places = {rank: place for place, rank in enumerate(ranks)}
        running = [rank for rank in cast.running if rank in places]
        self.twins = [places[cast.twin(rank, running)] for rank in ranks]
        self.running = sorted(places[rank] for rank in running)
        self.is_whole = len(running) == len(ranks)

    def runs(self, place: int) -> bool:
        return self.twins[place] == place

    def lack(self, plan: TransferPlan) -> tuple[Cast, str] | None:
        """The ranks that must run for this call, if they do not, and why."""
        own = self.ranks[self.own]
        sends, receives = ([m for m in side if not self.runs(m.peer)] for side in (plan.sends, plan.receives))
        if messages := [message for message in sends + receives if not message.collective]:
            # Around a ring, as in context parallelism, each rank gives what it gets.
            if _sizes(plan.sends) == _sizes(plan.receives) and all(_is_large(m.region) for m in messages):
                return None
            peer = self.ranks[messages[0].peer]
            wider = self.cast.with_message(own, peer, sorted(self.ranks))
            return wider, f"rank {own} exchanges messages with rank {peer}"
        if receives and not plan.sends and not _is_float(receives[0].region.dtype):
            root = self.ranks[receives[0].peer]
            return self.cast.with_ranks([root]), f"rank {own} needs integers or objects from rank {root}"
        return None

    def mark_results(self, plan: TransferPlan) -> None:
        inputs = plan.reads + plan.writes if plan.reductions else plan.reads
        worst = max(map(hollow.values_of, inputs), default=Values.COMPUTED)
        for tensor in inputs:
            hollow.make_readable(tensor)
        only_receives = not inputs or not all(message.collective for message in plan.receives)
        is_mirrored = not self.is_whole and (
            plan.reductions or not all(self.runs(m.peer) for m in plan.receives)
        )
        for tensor in plan.writes:
            values = max(min(worst, Values.GUESSED), Values.MIRRORED if is_mirrored else Values.COMPUTED)
            if hollow.is_large(tensor.dtype, tensor.numel()) or any(map(hollow.is_beyond, inputs)):
                values = Values.ABSENT
            elif only_receives and _is_float(tensor.dtype) and hollow.has_skipped():
                # The sender alone knows whether it has computed this.
                values = Values.GUESSED
            whole = tensor.nbytes == tensor.untyped_storage().nbytes()
            hollow.mark(tensor, values if whole else max(values, hollow.values_of(tensor)))


class HollowCommunicator(Communicator):
    def __init__(self, members: Members, ranks: Sequence[int], device: int, *, pair: bool) -> None:
        super().__init__(list(filter(members.runs, ranks)), members.own, device, pair=pair)
        self._members = members
        self.never_waits = len(self.ranks) == 1

    def carry(
        self, sends: list[Message], receives: list[Message], reductions: list[Reduction], timeout: timedelta
    ) -> None:
        runs = self._members.runs
        regions = [message.region for message in sends + receives] + [each.inputs[0] for each in reductions]
        if self.never_waits and all(map(_is_large, regions)):
            return
        super().carry(
            [_carried(message, 0) for message in sends if runs(message.peer)],
            [_carried(message, 1) for message in receives if runs(message.peer)],
            list(map(self._weighted, reductions)),
            timeout,
        )
        if not self._members.is_whole and sends and receives:
            self._answer(sends, receives)

    def message(self, name: str, tensors: list[torch.Tensor], peer: int) -> object:
        """Begins a send or a receive of the host's tensors, and returns gloo's own work."""
        return getattr(self._gloo, name)(tensors, self.ranks.index(peer), 0)

    def _weighted(self, reduction: Reduction) -> Reduction:
        """Each rank that runs counts once for each that it stands for."""
        inputs, _, _, op, factor = reduction
        dtype, twins = inputs[0].dtype, self._members.twins
        if hollow.is_large(dtype, sum(region.numel for region in inputs)):
            return Reduction([_token(1)], None, 0, "MAX", None)
        if self._members.is_whole or dtype == torch.bool or isinstance(factor, Region):
            return reduction
        weight = twins.count(self.rank)
        if op in ("SUM", "PREMUL_SUM"):
            return reduction._replace(factor=weight * (1 if factor is None else factor))
        if op == "AVG" and _is_float(dtype):
            return reduction._replace(op="SUM", factor=weight / len(twins))
        return reduction

    def _answer(self, sends: list[Message], receives: list[Message]) -> None:
        """In a gather a rank gives what its twin gives, and in an all-to-all it gives back what it gets."""
        twins = self._members.twins
        # Each tensor of a coalesced call has a message for each member.
        for start in range(0, len(receives) if receives[0].collective else 0, len(twins)):
            given, taken = (
                {message.peer: message.region for message in side[start : start + len(twins)]}
                for side in (sends, receives)
            )
            if any(map(_is_large, taken.values())) or _is_too_much(list(taken.values())):
                continue
            gathers = len(set(given.values())) == 1
            for peer, region in taken.items():
                source = taken.get(twins[peer]) if gathers else given.get(peer)
                if twins[peer] != peer and source is not None and region.numel and source.numel:
                    values = source.on_host().reshape(-1)
                    values = values.repeat(-(-region.numel // source.numel))[: region.numel]
                    region.on_host().copy_(values.view(region.shape))


def _is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _is_large(region: Region) -> bool:
    return hollow.is_large(region.dtype, region.numel)


def _is_too_much(pieces: list[Region]) -> bool:
    """Whether they are the parts of one tensor that is not computed."""
    joined = (
        len(pieces) > 1
        and pieces[1].address - pieces[0].address == pieces[0].numel * pieces[0].dtype.itemsize
    )
    return joined and hollow.is_large(pieces[0].dtype, sum(piece.numel for piece in pieces))


def _sizes(messages: list[Message]) -> list[int]:
    return sorted(message.region.numel for message in messages)


def _token(at: int) -> Region:
    return Region(_SCRATCH.data_ptr() + at, torch.uint8, (1,), (1,))


def _carried(message: Message, at: int) -> Message:
    return message._replace(region=_token(at)) if _is_large(message.region) else message
