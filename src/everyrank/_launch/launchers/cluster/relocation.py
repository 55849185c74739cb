"""Adapts a job of the leader's to another node, whose files and variables are its own."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from everyrank._core.model.messages import Assignment
from everyrank._rank.worker.job import FunctionJob
from everyrank._rank.worker.script_job import ScriptJob

Move = Callable[[str], str]
"""From a path of the leader's to the same place on this node."""


@dataclass(frozen=True)
class StartState:
    """A process's state before the first test. Only what tests have changed since then is sent."""

    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    directory: str = field(default_factory=os.getcwd)
    import_path: list[str] = field(default_factory=lambda: list(sys.path))

    def send(self, assignment: Assignment) -> Assignment:
        """In the leader. An unset variable goes as its name and an equals sign, which no name can hold."""
        now, then = assignment.environment, self.environment
        return replace(
            assignment,
            environment={
                **{f"{name}=": "" for name in then.keys() - now.keys()},
                **dict(now.items() - then.items()),
            },
            directory="" if assignment.directory == self.directory else assignment.directory,
            import_path=[folder for folder in assignment.import_path if folder not in self.import_path],
        )

    def receive(self, sent: Assignment, own: Mapping[str, str], move: Move) -> Assignment:
        """In an agent. `own` is what this node gives the rank."""
        changes = sent.environment
        environment = {
            name: value
            for name, value in {**self.environment, **changes, **own}.items()
            if "=" not in name and (f"{name}=" not in changes or name in own)
        }
        # The supervisor counts these.
        environment |= {name: changes[name] for name in ("TORCHELASTIC_RESTART_COUNT",) if name in changes}
        return replace(
            sent,
            environment=environment,
            directory=move(sent.directory) if sent.directory else self.directory,
            import_path=[*map(move, sent.import_path), *self.import_path],
        )


def mover(folders: Sequence[tuple[str, str]]) -> Move:
    """`folders` pairs some of the leader's with this node's. The innermost counts."""
    ordered = sorted(folders, key=lambda pair: -len(pair[0]))

    def move(path: str) -> str:
        for theirs, ours in ordered:
            if path == theirs:
                return ours
            if path.startswith(inside := os.path.join(theirs, "")):
                return os.path.join(ours, path[len(inside) :])
        return path

    return move


def moved_job(pickled: bytes, move: Move, other: Callable[[object], object]) -> bytes:
    """`other` moves the jobs that only a front end knows."""
    job = pickle.loads(pickled)
    if isinstance(job, FunctionJob):
        job = replace(job, sources={name: move(path) for name, path in job.sources.items()})
    elif isinstance(job, ScriptJob):
        job = replace(job, target=move(job.target))
    else:
        job = other(job)
    return pickle.dumps(job)
