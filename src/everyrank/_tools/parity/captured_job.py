"""The job that runs another with a capturer watching."""

from __future__ import annotations

import pickle
import uuid
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from everyrank._core.model.errors import UsageError
from everyrank._rank import tap
from everyrank._rank.assertions import recording
from everyrank._tools.parity.capturing import Capturer
from everyrank._tools.parity.pieces import Capture, Perturbation
from everyrank._tools.parity.traffic import note_call

if TYPE_CHECKING:
    from everyrank._rank.worker.job import Job
    from everyrank._rank.worker.link import Link
    from everyrank._rank.worker.snapshot import Snapshot
    from everyrank._rank.worker.world import World


@dataclass(frozen=True)
class CapturedJob:
    """Leaves each rank's `Capture` in a file."""

    job: Job
    folder: str
    perturbation: Perturbation | None = None
    run_name: str = field(default_factory=lambda: uuid.uuid4().hex)

    def load(self) -> None:
        self.job.load()

    def run(self, world: World, link: Link, snapshot: Snapshot | None) -> None:
        capturer = Capturer(self.folder, self.perturbation)
        listening = tap.listen(partial(note_call, capturer.finish()))
        with recording.handing_to(capturer), capturer.watching(), listening:
            self.job.run(world, link, snapshot)
        if link.healthy:
            with link.reporting():
                self._path(world.rank).write_bytes(pickle.dumps(capturer.finish()))

    def retire(self, link: Link) -> None:
        self.job.retire(link)

    def captures(self, size: int) -> list[Capture]:
        """For the caller, once the ranks have ended."""
        paths = [self._path(rank) for rank in range(size)]
        if not all(path.exists() for path in paths):
            raise UsageError(
                f"Some ranks left no capture in {self.folder}. Let the program end without os._exit(), "
                "and on several machines point TMPDIR to a disk that all share."
            )
        return [pickle.loads(path.read_bytes()) for path in paths]

    def _path(self, rank: int) -> Path:
        return Path(self.folder, f"{self.run_name}-{rank}")
