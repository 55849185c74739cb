"""On a cluster: the root and the temporary folder are each node's own, and jobs name the leader's."""

from __future__ import annotations

import pickle
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from everyrank._core.compat import pytest_private
from everyrank._front.pytest_plugin.fresh_session import Recipe
from everyrank._front.pytest_plugin.item_job import ItemJob
from everyrank._launch.launchers.cluster.relocation import Move


@dataclass(frozen=True)
class Folders:
    root: Path
    basetemp: Path | None
    probe: Path | None
    """A file in a --basetemp. A node that sees it shares that folder with the leader."""


@contextmanager
def offered(config: pytest.Config) -> Iterator[Folders]:
    basetemp = pytest_private.share_basetemp(config)
    probe = basetemp / f".everyrank-{secrets.token_hex(8)}" if basetemp and config.option.basetemp else None
    if probe is not None:
        probe.touch()
    try:
        yield Folders(config.rootpath, basetemp, probe)
    finally:
        if probe is not None:
            probe.unlink()


def settler(config: pytest.Config, node: int) -> Callable[[Folders], list[tuple[str, str]]]:
    def settle(theirs: Folders) -> list[tuple[str, str]]:
        pairs = [(theirs.root, config.rootpath)]
        if theirs.basetemp is not None and theirs.probe is not None and theirs.probe.exists():
            # Asking pytest for its folder would empty it.
            pairs.append((theirs.basetemp, theirs.basetemp))
        elif theirs.basetemp is not None:
            pairs.append((theirs.basetemp, pytest_private.share_basetemp(config) / f"node{node}"))
        return [(str(one), str(other)) for one, other in pairs]

    return settle


def job_mover(recipe: Recipe) -> Callable[[object, Move], object]:
    own_recipe = pickle.dumps(recipe)

    def move_job(job: object, move: Move) -> object:
        if not isinstance(job, ItemJob):
            return job

        def folder(theirs: Path) -> Path:
            (ours := Path(move(str(theirs)))).mkdir(parents=True, exist_ok=True)
            return ours

        values = dict(job.values)
        if job.basetemp is not None and _is_pytests(values.get("tmp_path"), job.basetemp):
            values["tmp_path"] = pickle.dumps(folder(pickle.loads(values["tmp_path"])))
        return replace(
            job,
            path=move(job.path),
            # No process here is a copy of the leader, whatever its id, so the ranks check their parameters.
            supervisor=-1,
            recipe=own_recipe,
            values=values,
            basetemp=job.basetemp and folder(job.basetemp),
            spare_folder=job.spare_folder and Path(move(str(job.spare_folder))),
        )

    return move_job


def _is_pytests(pickled: bytes | None, basetemp: Path) -> bool:
    """A `once` fixture may have taken the name, and its value is not for an agent to load."""
    if pickled is None or b"pathlib" not in pickled[:64]:
        return False
    value = pickle.loads(pickled)
    return isinstance(value, Path) and value.is_relative_to(basetemp)
