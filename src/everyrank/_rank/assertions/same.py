"""`assert_same`: every rank holds the same value.

Each step is decided by what all ranks have just been sent, so they make the same calls whatever they hold.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from hashlib import blake2b
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from everyrank._core.model.errors import UsageError
from everyrank._core.model.names import name_ranks
from everyrank._rank.assertions.distance import Tolerance, difference, show
from everyrank._rank.assertions.in_rank import own_calls, require_rank
from everyrank._rank.assertions.leaves import PIECE, Leaf, computable, flatten, pieces
from everyrank._rank.worker.rank_locals import here

T = TypeVar("T")

_MOST_PARTIES = 6


class _Fingerprint(NamedTuple):
    """What the ranks exchange in place of a leaf's value."""

    kind: str
    part: tuple[int, ...] | None
    digest: bytes


class _FirstMessage(NamedTuple):
    """What each rank tells the others first. Where all agree, nothing follows."""

    summary: bytes
    error_text: str
    bounds: tuple[float | None, float | None]
    addresses: dict[int, str]


def assert_same(
    value: object,
    group: dist.ProcessGroup | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Fails on every rank of `group` unless they all hold the same value. All of them must call it.

    Takes tensors, DTensors, modules, optimizers, containers and plain objects. Values must be equal,
    unless `rtol` and `atol` are given. NaN in the same place is the same, and dict order, strides and
    devices are ignored.
    """
    __tracebackhide__ = True
    require_rank("assert_same")
    if rtol is None and atol is None:
        rtol = atol = 0
    tolerance = Tolerance(rtol, atol, equal_nan=True)
    ranks = _members(group)
    with own_calls():
        failure = _SameCheck(value, group, ranks, tolerance).failure()
    if failure is not None:
        raise failure


def _members(group: object) -> list[int]:
    if not dist.is_initialized():
        raise UsageError("assert_same() needs a process group. Call init_process_group() first.")
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise UsageError("This rank is not in the group given to assert_same(). Call it on the members only.")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise UsageError(
            f"The second argument of assert_same() is a process group, not a {type(group).__name__}. "
            "It compares one value between ranks: put several in a list. For a mesh, pass its get_group()."
        )
    return list(dist.get_process_group_ranks(group or dist.group.WORLD))


class _SameCheck:
    def __init__(self, value: object, group: Any, ranks: list[int], tolerance: Tolerance) -> None:
        self._group, self._ranks, self._tolerance = group, ranks, tolerance
        self._leaves: dict[str, Leaf] = {}
        self._fingerprints: dict[str, _Fingerprint] = {}
        self._error_text = ""
        try:
            self._leaves = {leaf.path: leaf for leaf in flatten(value, "value", whole=False)}
            self._fingerprints = {
                at: _Fingerprint(leaf.kind, leaf.part, leaf.digest()) for at, leaf in self._leaves.items()
            }
        except Exception as error:
            self._error_text = (
                str(error) if isinstance(error, UsageError) else f"Reading it raised {error!r}."
            )

    def _gather(self, value: T) -> dict[int, T]:
        values: list[Any] = [None] * len(self._ranks)
        dist.all_gather_object(values, value, self._group)
        return dict(zip(self._ranks, values, strict=True))

    def _broadcast(self, value: object, source: int) -> Any:
        box = [value]
        dist.broadcast_object_list(box, source, self._group)
        return box[0]

    def failure(self) -> Exception | None:
        summary = blake2b(ascii(sorted(self._fingerprints.items())).encode(), digest_size=16).digest()
        bounds = self._tolerance.rtol, self._tolerance.atol
        heard = self._gather(_FirstMessage(summary, self._error_text, bounds, self._addresses()))
        if strays := [rank for rank, each in heard.items() if not isinstance(each, _FirstMessage)]:
            return AssertionError(
                f"{name_ranks(strays).capitalize()} made calls that {name_ranks(heard.keys() - strays)} "
                "did not: assert_same() met another all_gather_object. "
                "Every rank of a group must make the same calls in the same order."
            )
        if errors := {rank: each.error_text for rank, each in heard.items() if each.error_text}:
            first = next(iter(errors.values()))
            return UsageError(f"assert_same() cannot compare the value of {name_ranks(errors)}. {first}")
        if len({each.bounds for each in heard.values()}) > 1:
            return UsageError("The ranks gave assert_same() different tolerances. Give all of them the same.")
        holders = Counter(address for each in heard.values() for address in each.addresses)
        shared = (path for each in heard.values() for at, path in each.addresses.items() if holders[at] > 1)
        if (path := next(shared, None)) is not None:
            return UsageError(
                f"{path} is the very same tensor on several ranks, so comparing it proves nothing. "
                "On the thread engine the ranks share whatever was made at import: make it in the test."
            )
        if len({each.summary for each in heard.values()}) == 1:
            return None
        suspects = list(_disagreements(self._gather(self._fingerprints)))
        for at, (path, parties) in enumerate(suspects):
            if lines := self._explain(path, parties):
                later = list(dict.fromkeys(other for other, _ in suspects[at:] if other != path))
                if later and not self._tolerance.rtol and not self._tolerance.atol:
                    more = f" and {len(later) - 1} more" if len(later) > 1 else ""
                    lines.append(f"Also different: {later[0]}{more}")
                return AssertionError("\n".join(lines))
        return None

    def _addresses(self) -> dict[int, str]:
        """Where each tensor lies, if the ranks are threads of one process."""
        leaves = () if here.locals is None or self._error_text else self._leaves.values()
        tensors = (leaf for leaf in leaves if isinstance(leaf.value, torch.Tensor) and leaf.value.numel())
        return {leaf.value.data_ptr(): leaf.path for leaf in tensors}

    def _fetch(self, path: str, source: int, *, needed: bool) -> Leaf | None:
        """The leaf of `source`. A large tensor travels in pieces, and is kept only where it is `needed`."""
        own = self._leaves.get(path) if dist.get_rank() == source else None
        if own is not None and isinstance(own.value, torch.Tensor) and own.value.numel() > PIECE:
            self._broadcast((replace(own, value=None), own.value.shape, own.value.dtype), source)
            for piece in pieces(own.value):
                self._broadcast(computable(piece).to("cpu", copy=True), source)
            return own
        heard: tuple[Leaf | None, Any, Any] = self._broadcast((own and own.copied(), None, None), source)
        leaf, shape, dtype = heard
        if leaf is None or shape is None:
            return leaf
        whole = torch.empty(shape if needed else (), dtype=dtype, device="cpu").expand(shape)
        for piece in pieces(whole):
            sent = self._broadcast(None, source)
            if needed:
                piece.copy_(sent)
        return replace(leaf, value=whole)

    def _explain(self, path: str, parties: list[list[int]]) -> list[str]:
        """One rank of each party compares its value with the largest party's. No lines if all are close."""
        compares = any(party[0] == dist.get_rank() for party in parties[1:])
        wanted = self._fetch(path, parties[0][0], needed=compares)
        own = difference(self._leaves.get(path), wanted, self._tolerance) if compares else None
        phrases = self._gather(own)
        agreeing, rows = list(parties[0]), []
        for party in parties[1:]:
            if (phrase := phrases[party[0]]) is None:
                agreeing += party
            else:
                rows.append((party, phrase))
        if not rows:
            return []
        odd = [rank for party, _ in rows for rank in party]
        table = [
            (name_ranks(agreeing), _reference(wanted)),
            *((name_ranks(c), p) for c, p in rows[:_MOST_PARTIES]),
        ]
        width = max(len(who) for who, _ in table)
        return [
            f"{path} is not the same on {name_ranks(odd)} as on {name_ranks(agreeing)}.",
            *(f"  {who:{width}}  {what}" for who, what in table),
            *([f"  ... and {len(rows) - _MOST_PARTIES} more values"] if len(rows) > _MOST_PARTIES else []),
        ]


def _reference(leaf: Leaf | None) -> str:
    if leaf is not None and isinstance(leaf.value, torch.Tensor) and leaf.value.numel() == 1:
        return f"{leaf.value.item():.6g}, a {leaf.kind}"
    return show(leaf)


def _disagreements(fingerprints: dict[int, dict[str, _Fingerprint]]) -> Iterator[tuple[str, list[list[int]]]]:
    """Each path at which digests differ, with the parties of ranks that agree, the largest first."""
    for path in dict.fromkeys(path for own in fingerprints.values() for path in own):
        parts: dict[object, dict[_Fingerprint | None, list[int]]] = {}
        for rank, own in fingerprints.items():
            fingerprint = own.get(path)
            parts.setdefault(fingerprint.part if fingerprint else (), {}).setdefault(fingerprint, []).append(
                rank
            )
        for part, parties in parts.items():
            if part is not None and len(parties) > 1:
                yield path, sorted(parties.values(), key=len, reverse=True)
