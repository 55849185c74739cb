"""What a rank reports about its training. Tensors travel as digests, so ranks need not talk to compare."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

from everyrank._rules.checker.calls import Line

Place = Line | None
"""None where no code of the user's was on the stack."""

OptimizerKey = tuple[str, int]
"""Its class, and how many of that class had taken a step before it."""


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    shard: Hashable = None
    """Which piece of a DTensor this rank holds."""
    replicas: tuple[int, ...] | None = None
    """The ranks that DDP or a DTensor keeps equal. None where nothing declares it."""
    constant: bool = False
    """It began as a constant, as shards and unrelated parameters may too, so equality proves little."""
    made: Place = None
    wrapped: Place = None
    """Where DDP was put around it."""


class Sample(NamedTuple):
    """One parameter in one step."""

    parameter: Parameter
    before: int
    after: int = 0
    gradient: int | None = None
    state: int = 0
    options: tuple[tuple[str, object], ...] = ()
    route: Literal["", "reduced", "no_sync", "bypassed"] = ""
    """How the last forward went through the parameter's DDP, if it has one."""
    route_at: Place = None


class Traffic(NamedTuple):
    op: str
    members: tuple[int, ...]
    of_gradients: bool = False
    """FSDP made the call to reduce gradients."""


class Seen(NamedTuple):
    """A value at a line."""

    digest: int
    place: Place
    name: str = ""
    members: tuple[int, ...] = ()


class Step(NamedTuple):
    optimizer: OptimizerKey
    number: int
    samples: tuple[Sample, ...]
    place: Place = None
    lines: Mapping[str, Line] = {}
    """Where the optimizer was `made`, last `loaded`, and last `scheduled`."""
    traffic: frozenset[Traffic] = frozenset()
    """The calls since the step before that moved more than a few numbers."""
    forward: Seen | None = None
    """The inputs of the first module that was called for this step."""
    draw: Seen | None = None
    """The generator's state at the first draw of noise or of a dropout mask."""
    replicated: Seen | None = None
    """The first input that tensor parallelism took to be equal on its ranks."""
    loader: tuple[Place, Place] | None = None
    """Where the loader of the last batch was made, and where it was read."""


class Final(NamedTuple):
    """The weights when the optimizer was dropped, or the test ended."""

    optimizer: OptimizerKey
    digests: Mapping[str, int]


class Epoch(NamedTuple):
    """The first pass over a loader that an optimizer trained on, or its beginning."""

    optimizer: OptimizerKey
    loader: tuple[Place, Place]
    length: int
    """Of the dataset that the sampler draws from."""
    rows: Mapping[int, int]
    """The digest of each row by its index in the whole dataset, without a last batch that may be padded."""
    shards: int = 0
    """What a `DistributedSampler` was told is the number of ranks."""
    shard: int = 0
    subset: Seen | None = None
    """Which rows a `Subset` holds."""


class RepeatedShuffle(NamedTuple):
    loader: tuple[Place, Place]


class UnusedParameters(NamedTuple):
    names: tuple[str, ...]
    wrapped: Place
    raised: bool
    """torch has refused the next forward for it."""


class CallSpan(NamedTuple):
    """A rank's calls between two file accesses, in one group or in one direction between two ranks."""

    first: int
    last: int
    """These count the calls of the group."""
    first_at: int
    last_at: int
    """These count all calls of the rank."""


Spans = Mapping[Hashable, CallSpan]
_NONE: Spans = {}


class FileAccess(NamedTuple):
    path: str
    mode: Literal["read", "write", "append"]
    place: Place
    calls: int = 0
    """How many the rank had made."""
    sent: Spans = _NONE
    """The calls by which the rank could tell others something, since its access before."""
    received: Spans = _NONE
    guarded: bool = False
    """Since its last call it has taken a lock or waited for a signal, which may order the access."""
    node: str = "0"
    time: float = 0.0


class NoGroup(NamedTuple):
    """A script has ended without having made a process group."""


class NotObserved(NamedTuple):
    reason: str
    ended: bool = False
    """The rank observed nothing more, so what it did report may mislead."""


Observations = Sequence[Sequence[object]]
"""By rank, and in each rank's order."""

_T = TypeVar("_T")


def of_kind(observations: Observations, kind: type[_T]) -> Iterator[tuple[int, _T]]:
    return ((rank, one) for rank, some in enumerate(observations) for one in some if isinstance(one, kind))


def reducing_groups(steps: Mapping[int, Mapping[int, Step]]) -> set[tuple[int, ...]]:
    """The sets of ranks over which DDP or FSDP reduces one optimizer's gradients."""
    every = [step for by_rank in steps.values() for step in by_rank.values()]
    by_ddp = {one.parameter.replicas or () for step in every for one in step.samples if one.route}
    return by_ddp | {call.members for step in every for call in step.traffic if call.of_gradients}


def steps_of(observations: Observations) -> dict[OptimizerKey, dict[int, dict[int, Step]]]:
    """By optimizer, number in rising order, and rank."""
    steps: dict[OptimizerKey, dict[int, dict[int, Step]]] = {}
    for rank, step in sorted(of_kind(observations, Step), key=lambda entry: entry[1].number):
        steps.setdefault(step.optimizer, {}).setdefault(step.number, {})[rank] = step
    return steps
