"""Whether two calls that met can work together."""

from __future__ import annotations

from everyrank._core.model.codes import CODES
from everyrank._rules.checker.calls import Call

CODE_OF = {
    "operation": "collective-mismatch",
    "root": "argument-mismatch",
    "dtype": "argument-mismatch",
    "size": "argument-mismatch",
    "split sizes": "argument-mismatch",
    "reduce op": "argument-mismatch",
    "shape": "shape-differs",
    "length": "shape-differs",
    "strides": "strided-tensor",
    "tag": "tags-ignored",
}
"""Each aspect in which calls can differ, the most serious first."""


def collectives(one: Call, other: Call) -> list[str]:
    """The aspects in which two members' calls differ, apart from the splits of ``all_to_all``."""
    if one.op != other.op:
        return ["operation"]
    found = []
    if one.peer != other.peer:
        found.append("root")
    if one.dtype != other.dtype:
        found.append("dtype")
    if one.counts != other.counts:
        found.append("size")
    if one.reduce != other.reduce and one.reduce and other.reduce:
        found.append("reduce op")
    return found or _layouts(one, other)


def messages(send: Call, receive: Call) -> list[str]:
    if send.dtype != receive.dtype:
        return ["dtype"]
    if send.counts != receive.counts:
        # gloo and MPI fill the start of a longer buffer, and a program may rely on that.
        return ["size" if sum(send.counts) > sum(receive.counts) else "length"]
    return _layouts(send, receive)


def is_error(aspects: list[str]) -> bool:
    return bool(aspects) and CODES[CODE_OF[aspects[0]]] == "error"


def _layouts(one: Call, other: Call) -> list[str]:
    # Shapes that do not hold `counts` elements are of whole inputs or of one rank's share, and may differ.
    if (
        one.shapes != other.shapes
        and _is_piece(one)
        and _is_piece(other)
        and _squeezed(one) != _squeezed(other)
    ):
        return ["shape"]
    if one.strides != other.strides and not (one.misfilled or other.misfilled):
        return ["strides"]
    return []


def _is_piece(call: Call) -> bool:
    return len(call.shapes) == len(call.counts) and all(call.counts)


def _squeezed(call: Call) -> list[list[int]]:
    return [[length for length in shape if length != 1] for shape in call.shapes]
