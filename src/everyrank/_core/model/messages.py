"""What the supervisor and a rank say to each other."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from everyrank._core.model.outcomes import Outcome, Stage
from everyrank._core.model.spec import WorldSpec

_RESTARTS = "TORCHELASTIC_RESTART_COUNT"

# To a rank.


@dataclass(frozen=True)
class Assignment:
    """A job, and everything that makes a blank process one rank of its world."""

    name: str
    token: str
    """Comes back in `Done`, which so can only be about this very job."""
    rank: int
    spec: WorldSpec
    job: bytes
    """Pickled, because loading it runs the user's imports, which must see the rest first.

    None in place of a job tells a pooled rank to leave.
    """
    environment: dict[str, str]
    directory: str
    import_path: list[str]
    device_index: int | None
    store: tuple[str, int]
    keep: bool
    """Whether the rank should stay for another job, if this one leaves the world healthy."""
    coverage: dict[str, Any] | None
    fired: frozenset[int] = frozenset()
    """The planned faults that struck before this process was started, by their place in the spec."""
    rendezvous_counts: dict[int, int] | None = None
    """Of a rank that is started again alone: how often its peers have made a group of each size."""
    post_mortem: bool = False
    """Whether a failure opens the debugger."""
    record_imports: bool = False
    """Whether to send an `ImportLog` if the job's imports are slow."""

    def again(self, fired: frozenset[int], rendezvous_counts: dict[int, int] | None = None) -> Assignment:
        count = str(int(self.environment[_RESTARTS]) + 1)
        return replace(
            self,
            fired=fired,
            rendezvous_counts=rendezvous_counts,
            environment={**self.environment, _RESTARTS: count},
        )


@dataclass(frozen=True)
class GateOpened:
    """Opens the gate at which a rank waits."""

    healthy: bool
    """False once the job cannot pass any more."""
    kept: bool = False
    """At the last gate: whether the world stays for another job."""


@dataclass(frozen=True)
class Complete:
    """The user has pressed Tab at the rank's prompt, after `line[begin:end]`."""

    line: str
    begin: int
    end: int


# From a rank.


@dataclass(frozen=True)
class Entered:
    stage: Stage
    waits: bool
    """The rank stands at the stage's gate until it is told whether to go on."""
    condition: object = None
    """At the last gate. A world is kept if every rank gives the same value, and that is not None."""


@dataclass(frozen=True)
class PackedError:
    pickled: bytes | None
    lineage: tuple[tuple[str, str], ...]
    """The module and name of its class and each base, for when it cannot be unpickled."""
    message: str


@dataclass(frozen=True)
class ErrorRaised:
    serial: int
    """A second message with the same number is a better rendering of the same exception."""
    outcome: Outcome
    error: PackedError | None
    lost_peer: bool


@dataclass(frozen=True)
class Relayed:
    """For the front end; the supervisor only passes it on."""

    value: Any


@dataclass(frozen=True)
class CoverageData:
    lines: dict[str, list[int]]
    arcs: dict[str, list[tuple[int, int]]]


@dataclass(frozen=True)
class TakeTerminal:
    """Answered with whether the rank has it."""

    post_mortem: bool = False
    """Granted once for each job."""
    stopped: bool = False
    """The rank has no failure of its own to look into, only the place at which it was stopped."""


@dataclass(frozen=True)
class UseTerminal:
    text: str
    read: bool
    """Whether to answer with a line of input. Any number of `Complete` may come before that."""


@dataclass(frozen=True)
class Completions:
    """The answer to `Complete`. It is answered in turn, like the `UseTerminal` before it."""

    words: list[str]


@dataclass(frozen=True)
class LeaveTerminal:
    pass


@dataclass(frozen=True)
class FaultFired:
    """A planned fault is about to happen. Answered with None."""

    index: int
    where: str
    rendezvous_counts: dict[int, int]


@dataclass(frozen=True)
class HoldBegan:
    where: str
    seconds: float


@dataclass(frozen=True)
class CheckingOff:
    reason: str


@dataclass(frozen=True)
class OwnFault:
    traceback: str


@dataclass(frozen=True)
class Done:
    token: str
    result: bytes | None
    tidy: bool
    """The rank has let go of everything, so nobody need wait for its process to end."""
