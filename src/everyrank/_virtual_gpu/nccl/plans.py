"""What each NCCL call accepts, and which bytes it sends where.

The errors are those of torch's ``ProcessGroupNCCL.cpp``, so that code that expects one gets it.
"""

from __future__ import annotations

import ctypes
import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

__tracebackhide__ = True

MULTIPLE_DEVICES = (
    "Expecting one tensor only but got multiple. You are probably using multiple devices under one thread."
)
_DTYPES = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
)


class Region(NamedTuple):
    """A tensor's bytes without the tensor, which may be freed or resized before the call runs."""

    address: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> Region:
        return cls(tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tensor.stride())

    @classmethod
    def flat(cls, tensor: Tensor, start: int = 0, count: int | None = None) -> Region:
        """NCCL is given an address and a count, so it takes the elements in the order of memory."""
        if not _is_dense(tensor):
            raise ValueError("Tensors must be non-overlapping and dense")
        address = tensor.data_ptr() + start * tensor.element_size()
        return cls(address, tensor.dtype, (tensor.numel() if count is None else count,), (1,))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def on_host(self) -> Tensor:
        if not self.numel:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        memory = (ctypes.c_char * (span * self.dtype.itemsize)).from_address(self.address)
        return torch.frombuffer(memory, dtype=self.dtype).as_strided(self.shape, self.strides)


class Message(NamedTuple):
    peer: int
    region: Region
    collective: bool = True
    """A part of a collective never pairs with a send or a receive."""


class Reduction(NamedTuple):
    """Reduces the inputs, laid end to end, over all ranks. This rank keeps the part from `start` on."""

    inputs: Sequence[Region]
    output: Region | None
    start: int
    op: str
    factor: float | Region | None


@dataclass
class TransferPlan:
    reads: list[Tensor] = field(default_factory=list)
    writes: list[Tensor] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)
    sends: list[Message] = field(default_factory=list)
    receives: list[Message] = field(default_factory=list)
    reductions: list[Reduction] = field(default_factory=list)

    def extend(self, other: TransferPlan) -> None:
        for name, items in vars(other).items():
            getattr(self, name).extend(items)

    def device(self) -> int:
        tensors = self.reads + self.writes
        if not tensors:
            raise ValueError("Tensor list must be nonempty")
        for tensor in tensors:
            if not tensor.is_cuda:
                raise ValueError("Tensors must be CUDA and dense")
            _check_dtype(tensor)
            if tensor.device != tensors[0].device:
                raise ValueError("Expected list of tensors on the same device")
        return tensors[0].get_device()


class Planner:
    """Has a method for each call, named as torch's profiler names it."""

    def __init__(self, rank: int, size: int):
        self.rank = rank
        self.size = size

    def broadcast(self, options: Any, tensors: list[Tensor]) -> TransferPlan:
        tensor, root = _contiguous(_only(tensors)), self._peer(options.rootRank)
        region = Region.flat(tensor)
        if root != self.rank:
            return TransferPlan([], [tensor], [tensor], receives=[Message(root, region)])
        others = [Message(peer, region) for peer in range(self.size) if peer != root]
        return TransferPlan([tensor], [], [tensor], sends=others)

    def all_reduce(self, options: Any, tensors: list[Tensor]) -> TransferPlan:
        return self.allreduce_coalesced(options, [_contiguous(_only(tensors))])

    def all_reduce_sparse(self, options: Any, tensors: list[Tensor]) -> TransferPlan:
        raise RuntimeError(
            "NCCL does not support all_reduce with sparse tensors. Please use dense tensors instead."
        )

    def allreduce_coalesced(self, options: Any, tensors: list[Tensor]) -> TransferPlan:
        plan = TransferPlan([], list(tensors), list(tensors))
        for tensor in tensors:
            if tensor.dtype != tensors[0].dtype:
                raise TypeError("Tensors must have identical type")
            region = Region.flat(_strided(tensor))
            _add_reduction(plan, options, [region], region)
        return plan

    def reduce(self, options: Any, tensors: list[Tensor]) -> TransferPlan:
        tensor = _contiguous(_only(tensors))
        region, keeps = Region.flat(tensor), self._peer(options.rootRank) == self.rank
        plan = TransferPlan([], [tensor], [tensor]) if keeps else TransferPlan([tensor], [], [tensor])
        _add_reduction(plan, options, [region], region if keeps else None)
        return plan

    def all_gather(self, options: Any, outputs: list[list[Tensor]], inputs: list[Tensor]) -> TransferPlan:
        own, pieces = _contiguous(_only(inputs)), self._one_each(_only(outputs), "output")
        region = _even_or_flat(own, pieces, self.rank, "_broadcast_oop")
        sends = _with_each([region(own)] * self.size)
        return TransferPlan([own], pieces, list(pieces), sends, _with_each(map(region, pieces)))

    def all_gather_into_tensor_coalesced(
        self, options: Any, outputs: list[Tensor], inputs: list[Tensor]
    ) -> TransferPlan:
        plan = TransferPlan(list(inputs), list(outputs), list(outputs))
        for whole, own in zip(outputs, inputs, strict=True):
            if whole.dtype != own.dtype:
                raise TypeError("output tensor must have the same type as input tensor")
            if whole.numel() != own.numel() * self.size:
                raise ValueError("output tensor size must be equal to world_size times input tensor size")
            plan.sends += _with_each([Region.flat(_strided(own))] * self.size)
            plan.receives += _with_each(_parts(whole, [own.numel()] * self.size))
        return plan

    def _all_gather_base(self, options: Any, outputs: list[Tensor], inputs: list[Tensor]) -> TransferPlan:
        return self.all_gather_into_tensor_coalesced(options, [_contiguous(*outputs)], [_contiguous(*inputs)])

    def gather(self, options: Any, outputs: list[list[Tensor]], inputs: list[Tensor]) -> TransferPlan:
        own = _contiguous(_only(inputs))
        pieces = self._at_root("gather", "output", options.rootRank, outputs, own)
        sends = [Message(options.rootRank, Region.flat(own))]
        return TransferPlan([own], pieces, list(pieces), sends, _with_each(map(Region.flat, pieces)))

    def gather_single(self, options: Any, outputs: list[Tensor], inputs: list[Tensor]) -> TransferPlan:
        own, root = _contiguous(*inputs), self._peer(options.rootRank)
        plan = self._all_gather_base(options, outputs, inputs) if root == self.rank else TransferPlan([own])
        plan.sends = [Message(root, Region.flat(own))]
        return plan

    def scatter(self, options: Any, outputs: list[Tensor], inputs: list[list[Tensor]]) -> TransferPlan:
        own = _strided(_only(outputs))
        pieces = self._at_root("scatter", "input", options.rootRank, inputs, own)
        receives = [Message(options.rootRank, Region.flat(own))]
        return TransferPlan(pieces, [own], [own], _with_each(map(Region.flat, pieces)), receives)

    def reduce_scatter(self, options: Any, outputs: list[Tensor], inputs: list[list[Tensor]]) -> TransferPlan:
        own, pieces = _contiguous(_only(outputs)), self._one_each(_only(inputs), "input")
        region = _even_or_flat(own, pieces, self.rank, "_reduce_oop")
        plan, start = TransferPlan(pieces, [own], [own]), sum(piece.numel() for piece in pieces[: self.rank])
        _add_reduction(plan, options, list(map(region, pieces)), region(own), start)
        return plan

    def reduce_scatter_tensor_coalesced(
        self, options: Any, outputs: list[Tensor], inputs: list[Tensor]
    ) -> TransferPlan:
        plan = TransferPlan(list(inputs), list(outputs), list(outputs))
        for own, whole in zip(outputs, inputs, strict=True):
            if whole.dtype != own.dtype:
                raise TypeError("input tensor must be the same type as the output tensor.")
            if whole.numel() != own.numel() * self.size:
                raise ValueError("input tensor must be the same size as output size times world size")
            regions = [Region.flat(_strided(whole))]
            _add_reduction(plan, options, regions, Region.flat(_strided(own)), self.rank * own.numel())
        return plan

    _reduce_scatter_base = reduce_scatter_tensor_coalesced

    def all_to_all_single(
        self, options: Any, output: Tensor, input: Tensor, output_splits: list[int], input_splits: list[int]
    ) -> TransferPlan:
        even = not output_splits and not input_splits
        sends = _parts(input, self._counts(_contiguous(input), input_splits, even))
        receives = _parts(output, self._counts(_contiguous(output), output_splits, even))
        return TransferPlan([input], [output], [output], _with_each(sends), _with_each(receives))

    def all_to_all(self, options: Any, outputs: list[Tensor], inputs: list[Tensor]) -> TransferPlan:
        sends = [Region.flat(_contiguous(tensor)) for tensor in self._one_each(inputs, "input")]
        receives = [Region.flat(_contiguous(tensor)) for tensor in self._one_each(outputs, "output")]
        return TransferPlan(
            list(inputs), list(outputs), list(outputs), _with_each(sends), _with_each(receives)
        )

    def send(self, tensors: list[Tensor], peer: int) -> TransferPlan:
        return TransferPlan(list(tensors), [], list(tensors), sends=[self._message(tensors, peer)])

    def recv(self, tensors: list[Tensor], peer: int) -> TransferPlan:
        return TransferPlan([], list(tensors), list(tensors), receives=[self._message(tensors, peer)])

    def _message(self, tensors: list[Tensor], peer: int) -> Message:
        tensor = _strided(_only(tensors))
        if not _is_dense(tensor):
            raise ValueError("Tensors for P2P must be non-overlapping and dense")
        if not _is_contiguous(tensor):
            warnings.warn(
                "Detected non-contiguous tensor in P2P operations. It is user responsibility to guarantee "
                "that source and destination tensors have the same contiguity format.",
                stacklevel=1,
            )
        return Message(self._peer(peer), Region.flat(tensor), collective=False)

    def _peer(self, rank: int) -> int:
        if not 0 <= rank < self.size:
            raise torch.distributed.DistBackendError(
                f"NCCL error: invalid argument. Rank {rank} is not in a group of {self.size}."
            )
        return rank

    def _one_each(self, tensors: list[Tensor], role: str) -> list[Tensor]:
        if len(tensors) != self.size:
            raise ValueError(
                f"Incorrect {role} list size {len(tensors)}. {role.title()} list size should be {self.size}, "
                "same as size of the process group."
            )
        return [_strided(tensor) for tensor in tensors]

    def _at_root(
        self, name: str, role: str, root: int, lists: list[list[Tensor]], own: Tensor
    ) -> list[Tensor]:
        try:
            if not 0 <= root < self.size:
                raise ValueError(f"invalid root rank: {root}")
            if root != self.rank:
                if lists:
                    raise ValueError(f"requires empty {role} on non-root")
                return []
            if len(lists) != 1:
                raise ValueError(
                    f"requires a single-element {role} list containing a list with {self.size} tensors."
                )
            for at, piece in enumerate(self._one_each(lists[0], role)):
                if piece.dtype != own.dtype:
                    raise ValueError(
                        f"invalid tensor type at index {at} (expected {own.dtype}, got {piece.dtype})"
                    )
                if piece.shape != own.shape:
                    expected, got = tuple(own.shape), tuple(piece.shape)
                    raise ValueError(f"invalid tensor size at index {at} (expected {expected}, got {got})")
        except ValueError as error:
            raise ValueError(f"ProcessGroupNCCL::{name}: {error}") from None
        return list(lists[0])

    def _counts(self, tensor: Tensor, splits: list[int], even: bool) -> list[int]:
        if not splits:
            if (tensor.numel() if even else len(tensor)) % self.size:
                raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
            return [tensor.numel() // self.size] * self.size
        if len(splits) != self.size:
            raise RuntimeError("Number of tensor splits not equal to group size")
        if min(splits) < 0:
            raise RuntimeError("Split sizes must be non-negative")
        if sum(splits) != len(tensor):
            raise RuntimeError("Split sizes doesn't match total dim 0 size")
        return [split * math.prod(tensor.shape[1:]) for split in splits]


def _add_reduction(
    plan: TransferPlan, options: Any, inputs: list[Region], output: Region | None, start: int = 0
) -> None:
    op, dtype = options.reduceOp.op.name, inputs[0].dtype
    factor = options.reduceOp.__getstate__()[1] if op == "PREMUL_SUM" else None
    if op in ("BAND", "BOR", "BXOR"):
        raise ValueError(f"Cannot use ReduceOp.{op} with NCCL")
    if op == "AVG" and dtype == torch.bool:
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
    if _is_small_float(dtype):
        raise RuntimeError("Unsupported Float8 type for NCCL reduction")
    if dtype.is_complex and op not in ("SUM", "AVG", "PREMUL_SUM"):
        raise RuntimeError(f"A reduction with {op} is not supported on complex tensors")
    if op == "PREMUL_SUM" and not dtype.to_real().is_floating_point:
        raise TypeError("PreMulSum Data type must be half, float, bfloat16 or double")
    if isinstance(factor, Tensor):
        if factor.dtype != dtype.to_real():
            raise RuntimeError(
                f"The factor of PreMulSum must be of {dtype.to_real()}, but it is of {factor.dtype}"
            )
        plan.reads.append(_strided(factor))
        factor = Region.flat(factor)
    plan.reductions.append(Reduction(inputs, output, start, op, factor))


def _even_or_flat(own: Tensor, pieces: list[Tensor], rank: int, uneven_name: str) -> Any:
    """torch copies pieces of one shape through a buffer, so any strides do. Others go to NCCL as they are."""
    if own.numel() != pieces[rank].numel():
        raise ValueError(f"Tensor input and output of {uneven_name} must have the same number of elements ")
    if any(piece.dtype != own.dtype for piece in pieces):
        raise TypeError("Tensors must have identical type")
    return Region.of if all(piece.shape == pieces[0].shape for piece in pieces) else Region.flat


def _with_each(regions: Iterable[Region]) -> list[Message]:
    return [Message(peer, region) for peer, region in enumerate(regions)]


def _parts(tensor: Tensor, counts: list[int]) -> list[Region]:
    starts = accumulate(counts, initial=0)
    return [Region.flat(_strided(tensor), start, count) for start, count in zip(starts, counts, strict=False)]


def _only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise RuntimeError(MULTIPLE_DEVICES)
    return items[0]


def _strided(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        raise ValueError("Tensors must be CUDA and dense")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RuntimeError("The tensor has a non-zero number of elements, but its data is not allocated yet.")
    return tensor


def _contiguous(tensor: Tensor) -> Tensor:
    if not _is_contiguous(_strided(tensor)):
        raise ValueError("Tensors must be contiguous")
    return tensor


def _is_contiguous(tensor: Tensor) -> bool:
    return (
        tensor.is_contiguous()
        or tensor.is_contiguous(memory_format=torch.channels_last)
        or tensor.is_contiguous(memory_format=torch.channels_last_3d)
    )


def _is_dense(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def _is_small_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def _check_dtype(tensor: Tensor) -> None:
    dtype = tensor.dtype
    if dtype not in _DTYPES and not dtype.is_complex and not _is_small_float(dtype):
        name = "Short" if dtype == torch.int16 else str(dtype).replace("torch.uint", "UInt")
        raise TypeError(f"Input tensor data type is not supported for NCCL process group: {name}")
