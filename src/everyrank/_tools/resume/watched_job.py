"""The job that runs another while its steps and its files are watched, and that may kill it."""

from __future__ import annotations

import multiprocessing.util
import os
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from everyrank._core.system import frames, patching
from everyrank._rank.tap.wrappers import hide_from_compiler
from everyrank._tools.resume import preemption
from everyrank._tools.resume.file_events import Action, FileEvent, FileEvents
from everyrank._tools.resume.outside import Outside
from everyrank._tools.resume.readings import Reader
from everyrank._tools.resume.save_points import SavePoints
from everyrank._tools.resume.step_log import StepLog
from everyrank._tools.resume.trace import Access, Preempted, TraceWriter

if TYPE_CHECKING:
    from everyrank._rank.worker.job import Job
    from everyrank._rank.worker.link import Link
    from everyrank._rank.worker.snapshot import Snapshot
    from everyrank._rank.worker.world import World

_DEVICES = ("/dev", "/proc", "/sys")


class Stop(NamedTuple):
    step: int
    """The ranks are killed just before this step's update."""
    ranks: tuple[int, ...]
    """Those that take steps."""
    in_save: bool = False
    """The points of the save before that step are kept."""


@dataclass(frozen=True)
class WatchedJob:
    job: Job
    folder: Path
    """The program's."""
    own: Path
    """Ours, for this run. Its parent is shared by all runs."""
    keeps_values: bool = False
    stop: Stop | None = None
    perturbed: tuple[int, float] | None = None

    @property
    def refusal(self) -> Path:
        """The file that says why the guard killed a rank."""
        return self.own / "refusal"

    @property
    def points(self) -> Path:
        return self.own / "points"

    def load(self) -> None:
        self.job.load()

    def run(self, world: World, link: Link, snapshot: Snapshot | None) -> None:
        watcher = _Watcher(self, link)
        self.job.run(world, link, snapshot)
        watcher.finish()

    def retire(self, link: Link) -> None:
        self.job.retire(link)


class _Watcher:
    def __init__(self, job: WatchedJob, link: Link) -> None:
        self._job, self._link, shared = job, link, job.own.parent
        self._trace = TraceWriter(job.own, link.rank)
        steps = self._steps = StepLog(
            self._trace, Reader(str(shared / "values") if job.keeps_values else None), job.perturbed
        )
        self._outside = Outside(shared / "notes", job.own.name)
        self._points = SavePoints(job.folder, job.points, link.rank)
        self._background = preemption.Background(lambda: steps.has_begun)
        self._accesses: set[Access] = set()
        self._is_preempted = False
        steps.before_update, steps.after_update = self._preempt_if_due, self._background.settle
        # A killed process does not remove the folder that multiprocessing makes for its sockets.
        undo = patching.replace(tempfile, "tempdir", str(shared))
        multiprocessing.util.get_temp_dir()
        undo()
        for name, module in list(sys.modules.items()):
            if name.startswith(f"{__package__}."):
                hide_from_compiler(module)
        for part in (steps, self._background, FileEvents(self._on_file)):
            part.install()

    def finish(self) -> None:
        self._steps.finish()
        if self._is_preempted:
            self._die()

    def _preempt_if_due(self) -> None:
        stop = self._job.stop
        if stop is None or self._steps.done < stop.step:
            return
        if self._is_preempted:
            self._die()
        self._is_preempted = True
        self._trace.write(Preempted(stop.step))
        if stop.in_save or not preemption.handles_sigterm():
            self._die()
        # The program has until its next update to save. However it then leaves, its peers may be saving.
        patching.replace(self._link, "report", lambda *_: self._die())
        signal.raise_signal(signal.SIGTERM)

    def _die(self) -> None:
        assert self._job.stop is not None
        self._steps.finish()
        self._background.settle()
        preemption.kill_together(self._job.own, self._link.rank, self._job.stop.ranks)

    def _on_file(self, event: FileEvent) -> None:
        if event.source is not None and not event.source.is_relative_to(self._job.folder):
            self._guard(FileEvent(Action.REMOVE, event.source))
        if event.path.is_relative_to(self._job.folder):
            self._note(event)
        else:
            self._guard(event)

    def _guard(self, event: FileEvent) -> None:
        path, objection = event.path, None
        if path.is_relative_to(self._job.folder.parent):
            if event.action is Action.READ and path.is_file():
                objection = f"read {path}, which another of the runs left"
        elif not path.is_relative_to(self._job.own.parent) and (
            path.is_relative_to("/dev/shm") or not any(map(path.is_relative_to, _DEVICES))
        ):
            objection = self._outside.objection(event, in_training=self._steps.has_begun)
        if objection is not None:
            line = frames.user_line()
            who = f"Rank {self._link.rank} was about to {objection}"
            self._job.refusal.write_bytes(os.fsencode(f"{who}, at {line}" if line else who))
            # An exception could be caught, and the program would go on to its next file.
            preemption.kill()

    def _note(self, event: FileEvent) -> None:
        done, line, stop = self._steps.done, frames.user_line(), self._job.stop
        is_checkpoint = event.is_checkpoint(in_training=True)
        if event.action in (Action.READ, Action.WRITE, Action.RENAME) or event.is_tensors:
            access = Access(event.action is not Action.READ, is_checkpoint, done, line, event.path)
            if access not in self._accesses and (access.writes or event.path.is_file()):
                self._accesses.add(access)
                self._trace.write(access)
        if is_checkpoint:
            self._steps.forget_calls()
        changes = event.action in (Action.WRITE, Action.RENAME, Action.REMOVE, Action.LINK)
        if changes and stop is not None and stop.in_save and done == stop.step:
            self._points.before(event, line)
