"""Tells which parameter an optimizer's tensor is the master copy of, as in mixed precision."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from everyrank._tools.parity.pieces import Values


def pair_masters(
    copies: Sequence[torch.Tensor], starts: Mapping[Any, Values], folder: str
) -> Iterator[tuple[Any, torch.Tensor]]:
    """`starts` has the first values of the parameters that the optimizer does not hold itself."""
    loose = {id(copy): copy for copy in copies if type(copy) in (torch.Tensor, torch.nn.Parameter)}
    by_memory = {copy.data_ptr(): copy for copy in loose.values()}
    unpaired = defaultdict(list)
    for parameter, start in starts.items():
        # Megatron keeps the copy in an attribute. A sharded optimizer holds a view.
        named = [loose[id(value)] for value in vars(parameter).values() if id(value) in loose]
        copy = named[0] if named else by_memory.get(parameter.data_ptr()) if loose else None
        if copy is None:
            unpaired[start.path].append(parameter)
        elif loose.pop(id(copy), None) is not None and copy.numel() == parameter.numel():
            yield parameter, copy
    alike = defaultdict(list)
    for dtype in {start.dtype for start in starts.values()} if unpaired else ():
        for copy in loose.values():
            alike[Values.save(copy.detach().to(dtype), folder).path].append(copy)
    for path, parameters in unpaired.items():
        # Those that start equal, as norms do, are in the same order if all of them are there.
        if len(alike[path]) == len(parameters):
            yield from zip(parameters, alike[path], strict=True)
