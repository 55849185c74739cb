"""What a rank saw of its training, step by step. It is written at once, since the rank may be killed."""

from __future__ import annotations

import enum
import io
import pickle
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from everyrank._core.compat.torch_modules import ShardPlacement
from everyrank._tools.parity.pieces import Values

T = TypeVar("T")


class Kind(enum.Enum):
    """In the order in which a report lists them."""

    WEIGHT = enum.auto()
    BUFFER = enum.auto()
    COPY = enum.auto()
    """Weights that no optimizer trains, such as an average."""
    LOOSE_COPY = enum.auto()
    """The same in a list or a dict."""
    OPTIMIZER = enum.auto()
    SCHEDULE = enum.auto()
    """The learning rate, and what else schedulers set."""
    SCHEDULER = enum.auto()
    """The count of a scheduler whose effect may be far off."""
    SCALER = enum.auto()
    GENERATOR = enum.auto()
    BATCH = enum.auto()
    """What the model was given."""
    INPUT = enum.auto()
    """One argument of that."""
    PENDING = enum.auto()
    """Gradients that had been accumulated before the save."""
    MODE = enum.auto()
    """Whether a module is in training mode."""
    FROZEN = enum.auto()
    CACHE = enum.auto()
    """A buffer that is declared to be no part of a checkpoint."""
    GRADIENT = enum.auto()


class Key(NamedTuple):
    kind: Kind
    name: str


BATCH = Key(Kind.BATCH, "batch")


class Reading(NamedTuple):
    """One rank's part of one piece of state."""

    digest: int
    text: str = ""
    """A single number's value."""
    head: tuple[float, ...] = ()
    """Its first elements."""
    sketch: bytes = b""
    """A few sums of its elements, whose error is like its own."""
    values: Values | None = None
    """Kept only if the restart is on another number of ranks."""
    placement: ShardPlacement | None = None
    parts: tuple[int, ...] = ()
    """Of a batch: the digest of each call's inputs, or where values are kept, of each row."""


@dataclass
class Step:
    """The state that one optimizer step began with, its batch and its gradients."""

    readings: dict[Key, Reading] = field(default_factory=dict)
    variables: dict[str, Reading] = field(default_factory=dict)
    """The user's numbers and small tensors. Most are only for logging, so they never fail a run."""
    trained_by: dict[str, str] = field(default_factory=dict)
    """For each weight, the variable that holds its optimizer, if there are several."""
    loaded: int | None = None
    """The digest of what a DataLoader had last given."""
    drawn_before: set[str] = field(default_factory=set)
    """The generators that moved between the step before and this one's forward pass."""
    drawn_loading: set[str] = field(default_factory=set)
    """Those that moved while a DataLoader made a batch."""
    drawn_inside: set[str] = field(default_factory=set)
    epsilon: float = 0.0
    """The least noise of the coarsest dtype that a module computed in."""


class Access(NamedTuple):
    """To a file in the run's folder."""

    writes: bool
    is_checkpoint: bool
    step: int
    """How many were complete."""
    line: str
    path: Path


class Origin(NamedTuple):
    """Of a model other than the first."""

    prefix: str
    description: str


class Preempted(NamedTuple):
    step: int


class Fault(NamedTuple):
    """Of our own hooks."""

    text: str


class TraceWriter:
    def __init__(self, folder: Path, rank: int) -> None:
        # Not `open`, whose calls the advice on files takes for the program's.
        self._file = io.BufferedWriter(io.FileIO(folder / f"trace-{rank}", "a"))

    def write(self, record: object) -> None:
        self._file.write(pickle.dumps(record))
        self._file.flush()


class Run:
    """The traces of all ranks."""

    def __init__(self, folder: Path, size: int) -> None:
        self.size = size
        self._records = [list(_records(folder / f"trace-{rank}")) for rank in range(size)]
        own = [[record for record in records if isinstance(record, Step)] for records in self._records]
        self.steps = [
            {rank: steps[at] for rank, steps in enumerate(own) if at < len(steps)}
            for at in range(max(map(len, own)))
        ]

    def records(self, kind: type[T]) -> list[tuple[int, T]]:
        """Each with its rank."""
        return [(rank, one) for rank, own in enumerate(self._records) for one in own if isinstance(one, kind)]

    def readings(self, step: int) -> dict[Key, dict[int, Reading]]:
        found: dict[Key, dict[int, Reading]] = {}
        for rank, own in self.steps[step].items():
            for key, reading in own.readings.items():
                found.setdefault(key, {})[rank] = reading
        return found

    def accesses(self, *, writes: bool) -> list[tuple[int, Access]]:
        """To checkpoints, or to any file if none is known to be one."""
        found = [(rank, access) for rank, access in self.records(Access) if access.writes == writes]
        return [(rank, access) for rank, access in found if access.is_checkpoint] or found

    def saves_of(self, stopped: Run, restarted: Run) -> list[int]:
        """As `saves`, by the rarest line that wrote what the restart read. A log of losses is no save."""
        read = {one.path for _, one in restarted.records(Access) if not one.writes and not one.step}
        steps: dict[tuple[str, bool], set[int]] = {
            (one.line, one.is_checkpoint): set()
            for _, one in stopped.records(Access)
            if one.writes and any(path.is_relative_to(one.path) for path in read)
        }
        for _, one in self.records(Access):
            if one.writes and one.step:
                steps.get((one.line, one.is_checkpoint), set()).add(one.step)
        return min((sorted(some) for some in steps.values() if len(some) > 1), key=len, default=self.saves)

    @property
    def saves(self) -> list[int]:
        """After how many steps each was made."""
        return sorted({access.step for _, access in self.accesses(writes=True)} - {0})


def _records(path: Path) -> Iterator[object]:
    # A kill may have cut the last one short.
    with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), path.open("rb") as file:
        while True:
            yield pickle.load(file)
