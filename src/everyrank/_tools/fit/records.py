"""What a rank that ran has to tell."""

from __future__ import annotations

import pickle
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from everyrank._tools.fit.cast import Cast

WEIGHTS, GRADIENTS, STATE, ACTIVATIONS, BUFFERS, TEMPORARIES, OTHER = KINDS = (
    "weights",
    "gradients",
    "optimizer state",
    "activations",
    "communication buffers",
    "optimizer's temporaries",
    "other",
)


class Moment(NamedTuple):
    step: int
    """From 1, and 0 before the first."""
    phase: str
    """``set-up``, ``forward``, ``backward``, ``optimizer`` or ``other``."""
    line: str
    module: str


class Sample(NamedTuple):
    step: int
    phase: str
    reserved: int
    by_kind: tuple[int, ...]


class Growth(NamedTuple):
    nbytes: int
    """In each step."""
    line: str


@dataclass(frozen=True)
class Memory:
    """Of one GPU."""

    gpu: str
    limit: int
    """What torch may reserve, if the program has set a fraction. Otherwise the card's memory."""
    allocated: int
    reserved: int
    flushes: int
    """How often the allocator had to empty its cache."""
    moment: Moment
    """This and the next two are of the peak of `allocated`."""
    by_kind: dict[str, int]
    by_module: dict[str, int]
    timeline: list[Sample]
    left: int
    """What was still reserved at the end."""
    growth: Growth | None


class Transfer(NamedTuple):
    step: int
    members: tuple[int, ...]
    op: str


MIRRORED = "an answer for ranks that did not run, taken from one that did"


class Guess(NamedTuple):
    line: str
    why: str


@dataclass
class Record:
    rank: int
    memory: Memory | None = None
    """Of the GPU that it needs most of."""
    visits: list[Memory] = field(default_factory=list)
    """Of its other GPUs."""
    allowance: dict[str, int] = field(default_factory=dict)
    steps: int = 0
    calls: Counter[Transfer] = field(default_factory=Counter)
    nbytes: Counter[Transfer] = field(default_factory=Counter)
    digests: dict[tuple[int, ...], int] = field(default_factory=dict)
    """Of all the collectives of each group."""
    guesses: Counter[Guess] = field(default_factory=Counter)
    has_diverted: bool = False
    """It wrote files, which were not kept."""
    is_unfused: bool = False
    """It ran compiled graphs without the compiler's fusion."""
    needs: tuple[Cast, str] | None = None
    """It could not go on unless more ranks run, for this reason."""
    idle_optimizers: list[str] = field(default_factory=list)
    """The lines that made them."""
    gave_up: str = ""

    def write(self, folder: Path) -> None:
        # The supervisor may kill this rank at any moment.
        draft = folder / f"{self.rank}.draft"
        draft.write_bytes(pickle.dumps(self))
        draft.replace(draft.with_suffix(".record"))


def read_records(folder: Path) -> dict[int, Record]:
    records = (pickle.loads(path.read_bytes()) for path in folder.glob("*.record"))
    return {record.rank: record for record in sorted(records, key=lambda record: record.rank)}
