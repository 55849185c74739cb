"""Sends and receives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from everyrank._tools.conform.checks.collectives import finish
from everyrank._tools.conform.checks.running_case import RunningCase, WrongResult


def around_ring(t: RunningCase, send: Callable[[int], Any], receive: Callable[[int], Any]) -> list[Any]:
    """Sends to the next rank and receives from the one before. Both are given the peer's world rank.

    Only rank 0 sends first, so this ends even where a send waits for its receive.
    """
    steps = [(send, t.members[(t.rank + 1) % t.size]), (receive, t.members[t.rank - 1])]
    return [step(peer) for step, peer in (steps if t.rank == 0 else steps[::-1])]


def _pass_on(t: RunningCase, send: Any, receive: Any) -> list[Any]:
    values = t.draw()
    sent, received = t.give(values[t.rank]), t.take(values[t.rank - 1])
    return around_ring(t, lambda to: send(sent, to, t.group), lambda of: receive(received, of, t.group))


def send_recv(t: RunningCase) -> None:
    _pass_on(t, dist.send, dist.recv)


def isend_irecv(t: RunningCase) -> list[Any]:
    return _pass_on(t, dist.isend, dist.irecv)


def batch_isend_irecv(t: RunningCase) -> list[Any]:
    values = t.draw_pairs()
    batch = []
    for rank, peer in enumerate(t.members):
        if rank != t.rank:
            received = t.take(values[rank][t.rank], f"the message from rank {peer}")
            batch.append(dist.P2POp(dist.isend, t.give(values[t.rank][rank]), peer, t.group))
            batch.append(dist.P2POp(dist.irecv, received, peer, t.group))
    return dist.batch_isend_irecv(batch)


def send_recv_tags(t: RunningCase) -> None:
    """Three messages of one size, asked for in the opposite order."""
    tags = {tag: t.draw() for tag in (0, 7, 1000)}

    def send(peer: int) -> list[Any]:
        return [dist.isend(t.give(values[t.rank]), peer, t.group, tag) for tag, values in tags.items()]

    def receive(peer: int) -> list[Any]:
        return [
            dist.irecv(t.take(values[t.rank - 1], f"the message with tag {tag}"), peer, t.group, tag)
            for tag, values in reversed(tags.items())
        ]

    finish([work for works in around_ring(t, send, receive) for work in works])


def recv_from_any(t: RunningCase) -> None:
    values = t.draw()
    if t.rank != t.root:
        dist.send(t.give(values[t.rank]), t.world_root, t.group)
        return
    tensors = [t.place(values[t.root]) for _ in range(t.size - 1)]
    senders = [dist.recv(tensor, group=t.group) for tensor in tensors]
    peers = [peer for peer in t.members if peer != t.world_root]
    if sorted(senders) != peers:
        raise WrongResult(f"recv named the senders {senders}, expected {peers} in any order")
    for sender, tensor in zip(senders, tensors, strict=True):
        t.compare(tensor, values[t.members.index(sender)], f"the message from rank {sender}")
