"""What a rank reports about its training. Tensors travel as digests, so ranks need not talk to compare."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

from everyrank._rules.checker.calls import Line

Place = Line | None
"""None where no code of the user's was on the stack."""

OptimizerKey = tuple[str, int]
"""Its class, and how many of that class had taken a step before it."""

ModelKey = tuple[Place, bool, int]
"""A model is what a backward pass reaches. This is the line of its first pass, whether DDP wraps it, and how
many such came before it."""

REDUCTIONS = frozenset({"all_reduce", "reduce_scatter", "reduce"})
EXCHANGES = frozenset({"send", "recv", "all_to_all"})
"""The calls by which pipeline stages, experts and the parts of a sequence trade activations."""


class Parameter(NamedTuple):
    """A tensor that is trained."""

    key: tuple[Hashable, int]
    """Equal on the ranks that may hold replicas of it. The number counts those of one name and shape."""
    name: str
    shape: tuple[int, ...]
    shard: Hashable = None
    """Which piece of a DTensor this rank holds."""
    replicas: tuple[int, ...] | None = None
    """The ranks that DDP or a DTensor keeps equal. None where nothing declares it."""
    first: int | None = None
    """Where nothing declares it, the digest of all its elements as training began."""
    constant: bool = False
    """It began as a constant, as shards and unrelated parameters may too, so equality proves little."""
    made: Place = None
    wrapped: Place = None
    """Where DDP was put around it."""
    loose: bool = False
    """It is in no module."""


class Updates(NamedTuple):
    """All steps of one optimizer."""

    steps: int = 0
    rates: int = 0
    """A digest of the learning rate in each."""
    place: Place = None


class End(NamedTuple):
    """A parameter when its training was over. A later one replaces it."""

    key: Hashable
    digests: tuple[int, ...]
    """Of all its elements. There are several if it has been loaded or converted since."""
    updates: Updates = Updates()
    loaded: Place = None
    """Where it was last loaded."""


class Sample(NamedTuple):
    """One parameter in one step."""

    parameter: Parameter
    before: int
    after: int = 0
    gradient: int | None = None
    """None also if it is all zeros."""
    state: int = 0
    options: tuple[tuple[str, object], ...] = ()
    route: Literal["", "reduced", "no_sync", "bypassed", "frozen"] = ""
    """How the last forward went through the parameter's DDP, if it has one."""
    route_at: Place = None


class Step(NamedTuple):
    optimizer: OptimizerKey
    number: int
    samples: tuple[Sample, ...]
    place: Place = None
    lines: Mapping[str, Line] = {}
    """Where the optimizer was `made`, last `loaded`, and last `scheduled`."""
    after_reduction: bool = False
    """Since the step that was observed before, the rank has reduced a model's worth after an update."""


class Seen(NamedTuple):
    """A value at a line."""

    digest: int
    place: Place
    name: str = ""
    members: tuple[int, ...] = ()


class Loader(NamedTuple):
    made: Place
    read: Place
    sampler: Place = None
    """Where its `DistributedSampler` was made, or if it has none, the latest one."""
    divides: bool = False
    """It has a `DistributedSampler`."""


class Forward(NamedTuple):
    """What the modules were seen to do before a backward pass."""

    inputs: Seen | None = None
    """Of all the outermost modules that have weights to train."""
    random: bool = False
    """Those modules drew random numbers."""
    draw: Seen | None = None
    """The generator's state at the first draw of noise or of a dropout mask."""
    replicated: Seen | None = None
    """The first input that tensor parallelism took to be equal on its ranks."""
    real: tuple[Seen, ...] = ()
    """The inputs of each of the first calls that were given real numbers."""
    lengths: frozenset[int] = frozenset()
    """Of each call's first input."""


class Pass(NamedTuple):
    """One of the first backward passes of a model."""

    model: ModelKey
    number: int
    reached: tuple[Hashable, ...]
    """The keys of the parameters that no earlier pass had reached."""
    loss: float | None
    forward: Forward
    drew: tuple[int, ...]
    """The generators' states, if the rank has drawn random numbers since its pass before."""
    changed: bool
    """The weights have changed, though no optimizer has stepped."""
    loader: Loader | None
    seeded: Place


class Traffic(NamedTuple):
    op: str
    members: tuple[int, ...]
    of_gradients: bool = False
    """FSDP made the call to reduce gradients."""


Phase = Literal["forward", "backward", "any"]
"""Inside a module's call; from the start of a backward pass until the next such call; or at any time."""


class ModelTraffic(NamedTuple):
    """Calls of more than a few numbers, around the first backward passes of a model."""

    model: ModelKey
    calls: frozenset[Traffic]
    phase: Phase


class Averaged(NamedTuple):
    """After some of a model's updates, the rank has reduced tensors of the very sizes of its weights."""

    model: ModelKey


class Epoch(NamedTuple):
    """The first pass over a loader that a model trained on."""

    model: ModelKey
    loader: Loader
    length: int = 0
    """Of the dataset, as a `DistributedSampler` has padded or cut it."""
    shards: int = 0
    """What that sampler was told is the number of ranks."""
    shard: int = 0
    subset: Seen | None = None
    """Which rows a `Subset` holds."""
    batch_size: int = 0
    streams: bool = False
    """The dataset is iterable, so its rows are numbered as they come."""


class Rows(NamedTuple):
    """More of an `Epoch`, without a last batch that may be padded."""

    model: ModelKey
    digests: Mapping[int, int]
    """By each row's index in the whole dataset."""


class RepeatedShuffle(NamedTuple):
    loader: Loader


class Evaluated(NamedTuple):
    """A whole pass over a `DistributedSampler` that nothing trained on."""

    loader: Loader
    number: int
    """How many such passes its lines had made."""
    length: int
    """Of the dataset, as the sampler has padded it."""
    shards: int
    shard: int
    highest: int
    """The highest index in this shard."""


class NotFinite(NamedTuple):
    backward: int
    """How many backward passes the rank had made."""
    what: Literal["weight", "loss", "gradient"]
    when: str
    parameters: tuple[Parameter, ...] = ()
    """The likeliest origin comes first."""
    place: Place = None


class Checkpoint(NamedTuple):
    """What a rank gave to a distributed checkpoint."""

    members: tuple[int, ...]
    number: int
    digests: Mapping[tuple[str, Hashable], int]
    """By key and shard, of each value that other ranks may give too."""
    lines: tuple[Line, ...]


class UnusedParameters(NamedTuple):
    names: tuple[str, ...]
    wrapped: Place
    raised: bool
    """torch has refused the next forward for it."""


class ReducedTooOften(NamedTuple):
    times: int
    """In one step."""
    wrapped: Place
    backward: Place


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
    lines: tuple[Line, ...]
    """The user's own line, then its nearest callers."""
    calls: int = 0
    """How many the rank had made."""
    sent: Spans = _NONE
    """The calls by which the rank could tell others something, since its access before."""
    received: Spans = _NONE
    guarded: bool = False
    """Since its last call it has taken a lock or waited for a signal, which may order the access."""
    node: str = "0"
    time: float = 0.0


class LockFile(NamedTuple):
    path: str


class NoGroup(NamedTuple):
    """A script has ended without having made a process group."""


class Settled(NamedTuple):
    """The rank has sent each `End`, and all else that it was holding back."""


class NotObserved(NamedTuple):
    reason: str


class Broken(NamedTuple):
    """A fault of ours has ended the observation of one subject."""

    subject: str
    error: str


Observations = Sequence[Sequence[object]]
"""By rank, and in each rank's order."""

_T = TypeVar("_T")


def of_kind(observations: Observations, kind: type[_T]) -> Iterator[tuple[int, _T]]:
    return ((rank, one) for rank, some in enumerate(observations) for one in some if isinstance(one, kind))
