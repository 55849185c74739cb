"""The engines, and what each can do. Other code asks this table, and never compares an engine's name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class EngineTraits:
    implementation: str
    """A class that follows `_launch.engines.engine.Engine`. It is imported when a job first needs it."""
    most_ranks: int
    start: Literal["fork", "spawn"] | None = None
    """How its processes start. None is by forking where that is safe, and as new interpreters elsewhere."""
    fresh_processes: bool = True
    """Every job gets new processes, as a script needs."""
    keeps_ranks: bool = False
    """Ranks, with their group and their wider fixtures, live on into the next job."""
    own_modules: bool = True
    """Each rank has its own copy of every module."""
    real_backends: bool = True
    """It runs any device and backend. Otherwise it stands in for gloo on the CPU."""
    faults: bool = True
    several_nodes: bool = True
    traces: bool = True
    virtual_gpus: bool = True


# A forked rank costs megabytes, and a spawned one hundreds.
ENGINES = {
    "fork": EngineTraits("everyrank._launch.engines.processes:ProcessEngine", 128, start="fork"),
    "spawn": EngineTraits("everyrank._launch.engines.processes:ProcessEngine", 32, start="spawn"),
    "pool": EngineTraits(
        "everyrank._launch.engines.pool:PoolEngine", 128, fresh_processes=False, keeps_ranks=True
    ),
    "thread": EngineTraits(
        "everyrank._launch.engines.thread.engine:ThreadEngine",
        1024,
        fresh_processes=False,
        own_modules=False,
        real_backends=False,
        faults=False,
        several_nodes=False,
        traces=False,
        virtual_gpus=False,
    ),
}
SCRIPT_ENGINES = tuple(name for name, traits in ENGINES.items() if traits.fresh_processes)
_DEFAULT = EngineTraits(ENGINES["fork"].implementation, ENGINES["fork"].most_ranks)


def traits_of(engine: str | None) -> EngineTraits:
    """None is the default engine."""
    return _DEFAULT if engine is None else ENGINES[engine]
