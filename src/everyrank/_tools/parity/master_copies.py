"""Tells which parameters an optimizer's tensor is the copy of, as in mixed precision or a flat optimizer."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from everyrank._tools.parity.held_weights import Master
from everyrank._tools.parity.pieces import Values
from everyrank._tools.parity.shards import addresses, overlap

_Pairs = Iterator[tuple[Any, Master]]


def pair_masters(
    copies: Sequence[torch.Tensor], starts: Mapping[Any, Values], folder: str
) -> dict[int, Master]:
    """By a parameter's id. `starts` has the first values of those that no optimizer holds itself."""
    loose = [copy for copy in copies if type(copy) in (torch.Tensor, torch.nn.Parameter) and copy.numel()]
    found: dict[int, Master] = {}
    for search in (_by_attribute, _by_memory, _by_values, _by_place_in_a_row):
        used = {id(master.tensor) for master in found.values()}
        loose = [copy for copy in loose if id(copy) not in used]
        starts = {parameter: start for parameter, start in starts.items() if id(parameter) not in found}
        if loose and starts:
            found |= {id(parameter): master for parameter, master in search(loose, starts, folder)}
    return found


def _by_attribute(copies: Sequence[torch.Tensor], starts: Mapping[Any, Values], folder: str) -> _Pairs:
    """As Megatron keeps them."""
    ids = set(map(id, copies))
    for parameter in starts:
        for value in vars(parameter).values():
            if id(value) in ids and value.numel() == parameter.numel():
                yield parameter, Master(value, 0, range(value.numel()))


def _by_memory(copies: Sequence[torch.Tensor], starts: Mapping[Any, Values], folder: str) -> _Pairs:
    """One is a view of the other."""
    places = [(copy, addresses(copy)) for copy in copies]
    for parameter in starts:
        own, size = addresses(parameter), parameter.itemsize
        for copy, place in places:
            if shared := overlap(own, place):
                span = range((shared.start - own.start) // size, (shared.stop - own.start) // size)
                yield parameter, Master(copy, (shared.start - place.start) // size, span)


def _by_values(copies: Sequence[torch.Tensor], starts: Mapping[Any, Values], folder: str) -> _Pairs:
    parameters, alike = defaultdict(list), defaultdict(list)
    for parameter, start in starts.items():
        parameters[start.path, start.dtype].append(parameter)
    for dtype, copy in itertools.product({start.dtype for start in starts.values()}, copies):
        alike[Values.save(copy.detach().to(dtype), folder).path, dtype].append(copy)
    for key, equal in parameters.items():
        # Those that start equal, as norms do, are in the same order if all of them are there.
        if len(alike[key]) == len(equal):
            for parameter, copy in zip(equal, alike[key], strict=True):
                yield parameter, Master(copy, 0, range(copy.numel()))


def _by_place_in_a_row(copies: Sequence[torch.Tensor], starts: Mapping[Any, Values], folder: str) -> _Pairs:
    """The copy is a stretch of the parameters laid end to end, perhaps padded with zeros."""
    for dtype in {start.dtype for start in starts.values()}:
        parameters = [own for own, start in starts.items() if start.dtype == dtype and own.numel()]
        row, size = b"".join(starts[own].content() for own in parameters), dtype.itemsize
        for copy in copies:
            content = Values.save(copy.detach().to(dtype), folder).content()
            telling = content.rstrip(b"\0")
            begin = row.find(telling)
            if not telling or begin < 0 or begin % size or begin != row.rfind(telling):
                continue
            held, first = range(begin // size, (begin + len(content)) // size), 0
            for parameter in parameters:
                if shared := overlap(held, range(first, first + parameter.numel())):
                    span = range(shared.start - first, shared.stop - first)
                    yield parameter, Master(copy, shared.start - held.start, span)
                first += parameter.numel()
