"""One case on one rank: its tensors, and what they must hold afterwards."""

from __future__ import annotations

import math
import time
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from everyrank._tools.conform.cases import Case
from everyrank._tools.conform.catalogue import OPERATIONS
from everyrank._tools.conform.checks import data
from everyrank._tools.conform.checks.side_channel import SideChannel

# Over 1 MiB of float32, where backends begin to cut a tensor into pieces, and a prime, so that none is even.
_LARGE = 300_007
_GUARD = 3
_LATE_SECONDS = 0.01


class WrongResult(AssertionError):
    """The backend accepted a call, and did something other than what it means."""


@dataclass(frozen=True)
class RankContext:
    """What a rank keeps from case to case."""

    rank: int
    device: torch.device
    side_channel: SideChannel
    folder: Path
    """Shared by the ranks."""


class RunningCase:
    """Every rank draws the data of all ranks, from one seed, and so can work out what it must receive."""

    def __init__(self, case: Case, context: RankContext, group: Any, members: list[int]) -> None:
        self.case, self.context, self.group, self.members = case, context, group, members
        self.size, self.rank = len(members), members.index(context.rank)
        self.root = int(case.root.removeprefix("root") or 0)
        self.world_root = members[self.root]
        self.dtype: torch.dtype = getattr(torch, case.dtype or "float32")
        self.op = case.variant if OPERATIONS[case.operation].reduces else "sum"
        self.reduce_op = getattr(dist.ReduceOp, self.op.upper())
        self.async_op = case.mode not in ("sync", "")
        self.shape: tuple[int, ...] = {"empty": (0, 5), "scalar": (), "large": (_LARGE,)}.get(
            case.layout, (3, 5)
        )
        self.topic = f"{case.id} {members}"
        self.unusable = False
        self._source = torch.Generator().manual_seed(zlib.crc32(self.topic.encode()))
        self._checks: list[Callable[[], None]] = []

    def draw(
        self, count: int | None = None, *, shape: tuple[int, ...] | None = None, terms: int = 1
    ) -> list[Tensor]:
        """A value for each rank, or `count` values, of which `terms` may be reduced."""
        full = (self.size if count is None else count, *(self.shape if shape is None else shape))
        return list(data.draw(full, self.dtype, self.op, terms, self._source))

    def draw_pairs(self, terms: int = 1) -> list[list[Tensor]]:
        """A value for each source and destination."""
        shape = (_LARGE // self.size,) if self.case.layout == "large" else self.shape
        return [self.draw(shape=shape, terms=terms) for _ in range(self.size)]

    def give(self, value: Tensor) -> Tensor:
        """An input, which must be left as it is."""
        return self.change(value, value, "the input, which must not change,")

    def take(self, expected: Tensor, what: str = "the output") -> Tensor:
        """An output, which starts out wrong in every place."""
        return self.change(torch.ones_like(expected).masked_fill(expected == 1, 0), expected, what)

    def take_each(self, expected: Iterable[Tensor]) -> list[Tensor]:
        return [self.take(each, f"output {index}") for index, each in enumerate(expected)]

    def change(self, value: Tensor, expected: Tensor | None, what: str = "the tensor") -> Tensor:
        """A tensor that starts as `value` and must end as `expected`, if that is given."""
        layout = self.case.layout
        if layout in ("offset", "strided"):
            tensor = self.guarded(value, step=2 if layout == "strided" else 1)
        elif layout == "transposed":
            tensor = self.place(value.t()).t()
        else:
            tensor = self.place(value)
        # A check holds its tensor, so that none is freed while the backend may use it.
        self.later(lambda: None if expected is None else self.compare(tensor, expected, what))
        return tensor

    def place(self, value: Tensor) -> Tensor:
        """A copy with the case's dtype, on the rank's device."""
        return value.to(self.dtype, copy=True, memory_format=torch.contiguous_format).to(self.context.device)

    def guarded(self, value: Tensor, step: int = 1, margin: int = 8) -> Tensor:
        """A view into a larger buffer, in which a stray write shows and does no harm."""
        end = margin + value.numel() * step
        filled = torch.full((end + margin,), _GUARD, dtype=value.dtype)
        filled[margin:end:step] = value.flatten()
        buffer = self.place(filled)

        def check() -> None:
            around = buffer.cpu().to(value.dtype, copy=True)
            around[margin:end:step] = _GUARD
            if strays := int((around != _GUARD).sum()):
                raise WrongResult(f"{strays} elements outside the tensor were overwritten")

        self.later(check)
        return buffer[margin:end:step].view(value.shape)

    def later(self, check: Callable[[], None]) -> None:
        self._checks.append(check)

    def verify(self) -> None:
        """Runs the checks. Nothing synchronises the device first: the backend's `wait` must be enough."""
        failures = []
        for check in self._checks:
            try:
                check()
            except WrongResult as failure:
                failures.append(str(failure))
        if failures:
            raise WrongResult(failures[0] + (f" (and {len(failures) - 1} more)" if failures[1:] else ""))

    def compare(self, actual: Tensor | None, expected: Tensor, what: str, *, averaged: bool = False) -> None:
        if actual is None:
            raise WrongResult(f"{what} is None")
        if (actual.dtype, actual.shape) != (self.dtype, expected.shape):
            raise WrongResult(
                f"{what} is {_kind(actual.dtype, actual)}, expected {_kind(self.dtype, expected)}"
            )
        got = actual.detach().cpu().to_dense().to(expected.dtype)
        if self.dtype == torch.bool:
            expected = expected.clamp(max=1)
        if torch.equal(got, expected):
            return
        wrong = got != expected
        if averaged or self.op == "avg":
            # Written so that NaN is wrong.
            wrong = ~((got - expected).abs() <= expected.abs() * data.slack(self.dtype, self.size))
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise WrongResult(
                f"{what} is wrong in {int(wrong.sum())} of {math.prod(got.shape)} places: "
                f"{list(at)} is {got[at].item()}, expected {expected[at].item()}"
            )

    def be_late(self) -> None:
        """Lets the peers get ahead, so that a wait which returns early finds nothing there."""
        time.sleep(_LATE_SECONDS)


def _kind(dtype: torch.dtype, tensor: Tensor) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(tensor.shape)}"
