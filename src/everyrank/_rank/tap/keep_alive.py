"""Keeps the tensors that DDP makes in C++ until gloo's threads have let go of them.

Seeing such a tensor gives it a Python object, so whoever drops it last needs the GIL. That can be a worker
of gloo's, just as the main thread frees the group and joins that worker with the GIL held: a deadlock that
the program would not have without us.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

from everyrank._core.compat import torch_tensors

_OUR_REFERENCES = 2

_kept: dict[int, tuple[torch.Tensor, object]] = {}


def keep(tensors: Iterable[torch.Tensor]) -> None:
    new = [tensor for tensor in tensors if id(tensor) not in _kept]
    if new:
        release_unused()
    for tensor in new:
        # A Python reference is not enough: newer torch takes the GIL when only that one is left.
        _kept[id(tensor)] = tensor, torch_tensors.native_reference(tensor)


def release_unused() -> None:
    with torch_tensors.plain_tensors():
        for key, (tensor, _) in list(_kept.items()):
            if torch_tensors.reference_count(tensor) <= _OUR_REFERENCES:
                _kept.pop(key, None)
