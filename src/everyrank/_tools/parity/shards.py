"""Reads this rank's part of a tensor, and saves it as a piece."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from everyrank._core.compat import torch_modules, torch_training
from everyrank._core.compat.torch_modules import ShardPlacement
from everyrank._rank.inspection.tensors import awaited, is_dtensor
from everyrank._tools.parity.pieces import Phase, Piece, Values

_STORED = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool, torch.int32, torch.int64)


class Shard(NamedTuple):
    tensor: torch.Tensor
    """Plain and detached. It shares the program's memory, and keeps none of its objects alive."""
    placement: ShardPlacement | None = None
    span: range | None = None
    """As `Piece.span`."""

    def copied(self) -> Shard:
        return self._replace(tensor=self.tensor.to("cpu", copy=True))


def shard_of(tensor: torch.Tensor | None) -> Shard | None:
    """None if this rank has no values that can be read."""
    if tensor is None or torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return None
    found = torch_modules.local_part(tensor) if is_dtensor(tensor) else (tensor, None)
    if found is None:
        return None
    local = awaited(found[0])
    if local.layout is not torch.strided and not local.is_nested:
        local = local.detach().to_dense()
    if torch_training.local_tensor(local) is None:
        return None
    return Shard(local.detach(), found[1])


def flat_shard(elements: torch.Tensor, shape: tuple[int, ...], first: int) -> Shard | None:
    """Of a tensor that is sharded as a row of numbers."""
    if (shard := shard_of(elements)) is None:
        return None
    if len(elements) == (count := math.prod(shape)):
        return Shard(shard.tensor.view(shape))
    return Shard(shard.tensor, ShardPlacement((count,), (range(first, first + len(elements)),)))


def addresses(tensor: torch.Tensor) -> range:
    return range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


class Saver:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._generators: dict[torch.device, torch.Tensor] = {}

    def piece(
        self, step: int, phase: Phase, module: str, part: str, shard: Shard | None, **notes: Any
    ) -> Piece | None:
        # An empty shard of a weight still shows that this rank runs the module.
        if shard is None or not (shard.tensor.numel() or phase is Phase.START):
            return None
        tensor, placement, span = shard.tensor.resolve_conj().resolve_neg(), shard.placement, shard.span
        if tensor.is_complex():
            tensor, placement = torch.view_as_real(tensor), None
        if tensor.dtype not in _STORED:
            real = tensor.is_floating_point()
            tensor = tensor.dequantize() if tensor.is_quantized else tensor.float() if real else tensor.long()
        if phase in (Phase.START, Phase.FORWARD, Phase.UPDATE):
            moved = [self._drew(device) for device in {torch.device("cpu"), tensor.device}]
            notes["after_draw"] = any(moved)
        values = Values.save(tensor, self.folder)
        return Piece(step, phase, module, part, values, placement, span=span, **notes)

    def _drew(self, device: torch.device) -> bool:
        """Whether the device's generator has moved since the last look."""
        if device.type == "cpu":
            state = torch.get_rng_state()
        elif read := getattr(torch.get_device_module(device), "get_rng_state", None):
            state = read(device)
        else:
            return False
        before, self._generators[device] = self._generators.get(device, state), state
        return not torch.equal(before, state)
