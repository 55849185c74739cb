"""Says what data each `c10d` operator moves, and refuses what no backend could carry out.

Each function has its operator's name, and takes its arguments with a `Place` for the group and a name for the
reduce op.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from everyrank._launch.engines.thread.data_movement import COMBINE, Share


class Place(NamedTuple):
    rank: int
    size: int


class Request(NamedTuple):
    shares: Sequence[Share] = ()
    peer: int | None = None
    """The root or the other end, as numbered in the group."""


READERS: dict[str, Callable[..., Request]] = {}


def _reads(function: Callable[..., Request]) -> Callable[..., Request]:
    READERS[function.__name__] = function
    return function


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise RuntimeError(f"The in-memory backend refuses this call: {problem}.")


def _one(values: Sequence[Any]) -> Any:
    _require(len(values) == 1, f"it takes one tensor for each rank, not {len(values)}")
    return values[0]


def _alike(tensors: list[Tensor]) -> list[Tensor]:
    """Where a rank passes several, each takes part as if it were a rank."""
    _require(len({(tensor.dtype, tensor.shape) for tensor in tensors}) == 1, "it needs tensors of one kind")
    return tensors


def _member(rank: int, place: Place) -> int:
    _require(0 <= rank < place.size, f"invalid rank {rank} in a group of {place.size}")
    return rank


def _check_reduction(name: str, tensors: Sequence[Tensor]) -> None:
    _require(name in COMBINE, f"it has no ReduceOp.{name}")
    for tensor in tensors:
        exact = not (tensor.is_floating_point() or tensor.is_complex())
        _require(exact or name[0] != "B", f"cannot use ReduceOp.{name} with {tensor.dtype}")
        _require(not exact or name != "AVG", f"cannot use ReduceOp.AVG with {tensor.dtype}")
        _require(not tensor.is_sparse or name == "SUM", "sparse tensors can only be summed")


def _pieces(pieces: Sequence[Tensor], like: Tensor, place: Place) -> Sequence[Tensor]:
    _require(len(pieces) == place.size, f"the list needs {place.size} tensors, not {len(pieces)}")
    dtype, count = like.dtype, like.numel()
    fits = all(piece.dtype == dtype and piece.numel() == count for piece in pieces)
    _require(fits, "every tensor in the list needs the dtype and the size of the rank's own")
    return pieces


def _whole(whole: Tensor, like: Tensor, place: Place) -> Sequence[Tensor]:
    _require(whole.dtype == like.dtype, f"the tensors are {whole.dtype} and {like.dtype}")
    wanted = like.numel() * place.size
    _require(whole.numel() == wanted, f"the larger tensor needs {wanted} elements, not {whole.numel()}")
    return [whole]


@_reads
def broadcast_(tensors: list[Tensor], place: Place, root: int, which: int, *_: object) -> Request:
    _require(0 <= which < len(tensors), f"invalid root tensor {which}")
    given = [_alike(tensors)[which]] if _member(root, place) == place.rank else []
    shares = [Share(given, () if given and at == which else [tensor]) for at, tensor in enumerate(tensors)]
    return Request(shares, root)


@_reads
def allreduce_(tensors: list[Tensor], place: Place, op: str, *_: object) -> Request:
    shares = [Share(tensors, [tensor]) for tensor in _alike(tensors)]
    _check_reduction(op, tensors)
    return Request(shares)


@_reads
def allreduce_coalesced_(tensors: list[Tensor], place: Place, op: str, *_: object) -> Request:
    shares = [Share([tensor], [tensor]) for tensor in tensors]
    _check_reduction(op, tensors)
    return Request(shares)


@_reads
def reduce_(tensors: list[Tensor], place: Place, op: str, root: int, *_: object) -> Request:
    share = Share([_one(tensors)], tensors if _member(root, place) == place.rank else ())
    _check_reduction(op, tensors)
    return Request([share], root)


@_reads
def allgather_(outputs: list[list[Tensor]], inputs: list[Tensor], place: Place, *_: object) -> Request:
    _require(len(outputs) == len(_alike(inputs)), "each input needs a list of outputs")
    everyone = place._replace(size=place.size * len(inputs))
    return Request([Share(inputs, _pieces(each, inputs[0], everyone)) for each in outputs])


@_reads
def _allgather_base_(output: Tensor, own: Tensor, place: Place, *_: object) -> Request:
    return allgather_into_tensor_coalesced_([output], [own], place)


@_reads
def allgather_into_tensor_coalesced_(
    outputs: list[Tensor], inputs: list[Tensor], place: Place, *_: object
) -> Request:
    shares = [Share([own], _whole(whole, own, place)) for whole, own in zip(outputs, inputs, strict=True)]
    return Request(shares)


@_reads
def allgather_coalesced_(
    lists: list[list[Tensor]], inputs: list[Tensor], place: Place, *_: object
) -> Request:
    _require(all(len(each) == len(inputs) for each in lists), "each list needs a tensor for each input")
    shares = [
        Share([own], _pieces([each[at] for each in lists], own, place)) for at, own in enumerate(inputs)
    ]
    return Request(shares)


@_reads
def gather_(
    outputs: list[list[Tensor]], inputs: list[Tensor], place: Place, root: int, *_: object
) -> Request:
    taken = _pieces(_one(outputs), _one(inputs), place) if _member(root, place) == place.rank else ()
    return Request([Share(inputs, taken)], root)


@_reads
def gather_into_tensor_(output: Tensor, own: Tensor, place: Place, root: int, *_: object) -> Request:
    taken = _whole(output, own, place) if _member(root, place) == place.rank else ()
    return Request([Share([own], taken)], root)


@_reads
def scatter_(
    outputs: list[Tensor], inputs: list[list[Tensor]], place: Place, root: int, *_: object
) -> Request:
    given = _pieces(_one(inputs), _one(outputs), place) if _member(root, place) == place.rank else ()
    return Request([Share(given, outputs)], root)


@_reads
def reduce_scatter_(
    outputs: list[Tensor], inputs: list[list[Tensor]], place: Place, op: str, *_: object
) -> Request:
    share = Share(_pieces(_one(inputs), _one(outputs), place), outputs)
    _check_reduction(op, outputs)
    return Request([share])


@_reads
def _reduce_scatter_base_(own: Tensor, whole: Tensor, place: Place, op: str, *_: object) -> Request:
    return reduce_scatter_tensor_coalesced_([own], [whole], place, op)


@_reads
def reduce_scatter_tensor_coalesced_(
    outputs: list[Tensor], inputs: list[Tensor], place: Place, op: str, *_: object
) -> Request:
    shares = [Share(_whole(whole, own, place), [own]) for own, whole in zip(outputs, inputs, strict=True)]
    _check_reduction(op, outputs)
    return Request(shares)


@_reads
def alltoall_(outputs: list[Tensor], inputs: list[Tensor], place: Place, *_: object) -> Request:
    _require(len(outputs) == len(inputs) == place.size, f"each list needs {place.size} tensors")
    _require(len({tensor.dtype for tensor in (*outputs, *inputs)}) == 1, "the tensors need one dtype")
    return Request([Share(inputs, outputs)])


@_reads
def alltoall_base_(
    output: Tensor, given: Tensor, place: Place, output_splits: list[int], input_splits: list[int], *_: object
) -> Request:
    return alltoall_(_split(output, output_splits, place), _split(given, input_splits, place), place)


def _split(tensor: Tensor, lengths: list[int], place: Place) -> list[Tensor]:
    rows = tensor.size(0) if tensor.dim() else -1
    _require(lengths or rows % place.size == 0, f"{rows} rows do not divide equally among {place.size} ranks")
    lengths = lengths or [rows // place.size] * place.size
    _require(
        sum(lengths) == rows, f"the split sizes add up to {sum(lengths)}, not to the tensor's {rows} rows"
    )
    return list(tensor.detach().split_with_sizes(lengths))


@_reads
def barrier(tensor: Tensor, place: Place, *_: object) -> Request:
    return Request()


@_reads
def monitored_barrier_(tensor: Tensor, place: Place, *_: object) -> Request:
    return Request()


@_reads
def send(tensors: list[Tensor], place: Place, peer: int, tag: int) -> Request:
    return Request([Share(inputs=[_one(tensors)])], _member(peer, place))


@_reads
def recv_(tensors: list[Tensor], place: Place, peer: int, tag: int) -> Request:
    return recv_any_source_(tensors, place, tag)._replace(peer=_member(peer, place))


@_reads
def recv_any_source_(tensors: list[Tensor], place: Place, tag: int) -> Request:
    return Request([Share(outputs=[_one(tensors)])])
