"""The job of the thread engine's worker: it runs another job in a thread for each rank, and monitors them."""

from __future__ import annotations

import ctypes
import faulthandler
import gc
import pickle
import sys
import threading
import time
import traceback
import unittest
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from everyrank._core.model.errors import UsageError
from everyrank._core.model.messages import OwnFault, Relayed
from everyrank._core.model.outcomes import Stage
from everyrank._core.model.spec import WorldSpec, derive_seed
from everyrank._core.system import oscalls
from everyrank._launch.engines.thread.messages import RankEnd, ThreadsResult
from everyrank._launch.supervisor.policy import FOR_TEARDOWN, OWN_FAULT, THREAD_TURNS
from everyrank._launch.supervisor.progress import BodyTimes
from everyrank._rank import tap
from everyrank._rank.worker import process_state, rank_locals
from everyrank._rank.worker import world as worlds
from everyrank._rank.worker.exceptions import Stopped
from everyrank._rank.worker.link import Link
from everyrank._rules.advice.text import not_observed

if TYPE_CHECKING:
    from everyrank._launch.engines.thread.world import RankThread, ThreadWorld
    from everyrank._rank.worker.snapshot import Snapshot

_TICK = 0.05
_BLOCKING = (
    "On the thread engine no other rank runs while one computes, or waits for anything but torch.distributed "
    "and time.sleep()."
)


@dataclass(frozen=True)
class ThreadsJob:
    job: bytes
    """Pickled, so that each rank has its own copy of the function's arguments."""
    spec: WorldSpec
    name: str
    crash_file: str
    """A file that tells the supervisor which rank ran, should the process die."""

    def load(self) -> None:
        pickle.loads(self.job).load()

    def run(self, _: worlds.World, worker_link: Link, snapshot: Snapshot | None) -> None:
        if worker_link.enter(Stage.CALL):
            with worker_link.reporting(), open(self.crash_file, "r+b", buffering=0) as file:
                faulthandler.enable(file, all_threads=False)
                try:
                    _ThreadRunner(self, worker_link, file.fileno()).run()
                finally:
                    faulthandler.disable()

    def retire(self, worker_link: Link) -> None:
        pass


class _ThreadRunner:
    def __init__(self, job: ThreadsJob, worker_link: Link, crash_file: int) -> None:
        # Only now, since the supervisor imports this module, and these import torch.
        from everyrank._launch.engines.thread import hooks, world

        # The in-memory backend tells the checker itself.
        tap.finish()
        hooks.install()
        hooks.forbid_compiling()
        spec = job.spec
        seed = None if spec.schedule is None else derive_seed(spec.seed, job.name, "schedule", spec.schedule)
        self._job, self._worker_link = job, worker_link
        self._trained = False
        self._world: ThreadWorld = world.ThreadWorld(spec, seed, worker_link, crash_file)

    def run(self) -> None:
        import torch.distributed as dist
        from torch.optim.optimizer import register_optimizer_step_post_hook

        from everyrank._launch.engines.thread import isolation

        world, worker_link = self._world, self._worker_link
        world.stores["own"] = dist.HashStore()
        isolation.open_links.add(worker_link)
        thresholds = gc.get_threshold()
        on_step = register_optimizer_step_post_hook(self._note_training)
        try:
            # As often for each rank as in a process of its own, since every collection visits all of them.
            gc.set_threshold(thresholds[0] * len(world.ranks), *thresholds[1:])
            for rank in world.ranks:
                rank.thread = threading.Thread(
                    target=self._thread_main, args=[rank], name=f"rank {rank.rank}"
                )
                rank.thread.daemon = True
                rank.thread.start()
            world.scheduler.start(list(world.ranks))
            self._monitor()
        finally:
            on_step.remove()
            isolation.open_links.clear()
            gc.set_threshold(*thresholds)
        worker_link.send(Relayed(self._summary()))
        if world.failed or world.evidence.fatal or not world.scheduler.over.is_set():
            # Nobody knows what the ranks have left behind, so this worker takes no other job.
            raise Stopped
        isolation.restore(world)
        for rank in world.ranks:
            # Cycles through C++ objects are beyond the garbage collector.
            rank.alive.clear()

    def _note_training(self, *_: object) -> None:
        self._trained = True

    def _summary(self) -> ThreadsResult:
        world = self._world
        if world.scheduler.over.is_set():
            world.checker.close()
        world.evidence.add_from(world.checker)
        spec = self._job.spec
        if world.evidence.checking:
            world.evidence.observed = world.checker.matcher.totals()
        if spec.advises and (self._trained or spec.check == "all") and not world.failed:
            world.evidence.add(not_observed(range(spec.size), ["the thread engine gives no advice"]))
        now = time.monotonic()
        body = world.body or BodyTimes(now)
        return ThreadsResult(
            [RankEnd(rank.link.stage, rank.ran, rank.done, rank.result) for rank in world.ranks],
            world.evidence,
            world.notes,
            body.seconds(now),
        )

    # In a rank's thread.

    def _thread_main(self, rank: RankThread) -> None:
        rank.turn_lock.acquire()
        try:
            self._run_job(rank)
        except Stopped:
            # It came while the rank was reporting, or on its way out.
            self._world.trouble(rank)
        except BaseException:
            self._world.evidence.add(OwnFault(traceback.format_exc()))
            self._world.notes.append(f"{OWN_FAULT}\n{traceback.format_exc()}")
            self._world.trouble(rank)
        finally:
            try:
                rank.locals.release()
            finally:
                self._world.scheduler.leave()

    def _run_job(self, rank: RankThread) -> None:
        import torch

        from everyrank._launch.engines.thread import hooks, isolation, world

        spec, link = self._job.spec, rank.link
        world.here.rank, rank_locals.here.locals = rank, rank.locals
        rank.resume()
        rank.queued_at = None
        rank.tables = hooks.group_tables.begin()
        isolation.separate(rank)
        joined = worlds.joined = worlds.World(rank.rank, spec.size, torch.device("cpu"), spec.backend)
        with link.reporting(), link.interruptible():
            job = self._own_job(rank)
            link.enter(Stage.RENDEZVOUS)
            if spec.init:
                store = self._world.stores["own"]
                torch.distributed.init_process_group(
                    "gloo", store=store, rank=rank.rank, world_size=spec.size
                )
            process_state.seed_generators(
                derive_seed(spec.seed, self._job.name, 0 if spec.same_seed else rank.rank)
            )
        if link.healthy:
            link.enter(Stage.SETUP)
            try:
                rank.result = job.run(joined, link, None)
            except (Stopped, UsageError) as error:
                # A job reports what the test raises, so anything else is a fault of ours.
                link.report(error)
        link.enter(Stage.TEARDOWN)
        self._finish_rank(rank)

    def _own_job(self, rank: RankThread) -> Any:
        job = pickle.loads(self._job.job)
        if hasattr(job, "separate"):
            job.separate()
        job.load()
        # The function of `run()`, or the class of a unittest case.
        for subject in getattr(getattr(job, "maker", job), "loaded", ())[:1]:
            separate_names(sys.modules.get(getattr(subject, "__module__", "")), subject)
        return job

    def _finish_rank(self, rank: RankThread) -> None:
        from everyrank._core.compat import torch_threads

        matcher = self._world.matcher
        if rank.misuse is not None and rank.link.healthy:
            rank.link.report(rank.misuse)
        if rank.link.healthy and not self._world.stopping.is_set():
            for work in rank.unfinished:
                if work.started and work not in rank.with_future:
                    matcher.flagged(rank.rank, work.number, "never-awaited")
            matcher.finished(rank.rank)
        torch_threads.unregister_groups()
        oscalls.flush_output()
        rank.link.stage, rank.done = Stage.DESTROY, True

    # In the main thread. It never has the turn, so it only reads state and sets flags.

    def _monitor(self) -> None:
        try:
            with self._worker_link.interruptible():
                self._wait()
        except Stopped as signal:
            # An answer keeps the supervisor from killing the process.
            self._worker_link.report(signal)
            running: Any = self._world.scheduler.running
            self._time_out()
            # Nothing is left to run in a rank that is stuck in its teardown, and no other can get the turn.
            if running is None or running.link.stage <= Stage.CALL:
                self._wait()

    def _wait(self) -> None:
        """Returns when the ranks have ended, or when one cannot be made to."""
        world, scheduler = self._world, self._world.scheduler
        spent: dict[tuple[int, bool], float] = defaultdict(float)
        stopped, turn, interrupted = False, -1, set()
        while not scheduler.over.wait(_TICK):
            rank: Any = scheduler.running
            if not world.troubled or world.debugging or rank is None:
                continue
            in_body = rank.link.stage <= Stage.CALL
            unaware = in_body and rank.link.healthy
            spent[rank.rank, unaware] += _TICK
            if not world.stopping.is_set():
                if unaware and spent[rank.rank, unaware] > THREAD_TURNS:
                    world.stopping.set()
            elif not stopped:
                stopped = True
                spent.clear()
            elif spent[rank.rank, unaware] > (THREAD_TURNS if unaware else FOR_TEARDOWN):
                if not in_body:
                    world.report_stuck([rank], f"timed out after {FOR_TEARDOWN:g} s")
                return
            elif unaware and rank.link.exposed and turn == scheduler.turns and rank not in interrupted:
                interrupted.add(rank)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(rank.thread.ident), ctypes.py_object(Stopped)
                )
            turn = scheduler.turns

    def _time_out(self) -> None:
        from everyrank._rules.checker import wording

        world = self._world
        running: Any = world.scheduler.running
        parked = [rank for rank in world.ranks if rank.parked is not None and rank.link.healthy]
        # A rank that is not waiting for the others is the likelier cause.
        stuck = sorted(parked, key=lambda rank: rank.waiting)
        world.report_stuck([running, *stuck] if running else stuck, None)
        # The rank that has the turn may be changing what these read.
        with suppress(RuntimeError):
            world.notes += wording.last_calls(world.matcher)
            if running and any(rank.queued_at is not None for rank in world.ranks if rank is not running):
                world.notes.append(f"Rank {running.rank} had the turn. {_BLOCKING}")
            world.trouble(running)
        world.troubled = world.failed = True
        world.stopping.set()


def separate_names(module: object, owner: object) -> None:
    """What a rank binds in the test's module, or on its class, is the rank's own."""
    own = rank_locals.here.locals
    assert own is not None
    if module is not None:
        own.namespace(module)
        # `from time import sleep` ran before sleeping was made to give up the turn.
        if getattr(module, "__dict__", {}).get("sleep") is getattr(time.sleep, "__wrapped__", time.sleep):
            vars(module)["sleep"] = time.sleep
    if isinstance(owner, type):
        for base in owner.__mro__:
            if base.__module__.partition(".")[0] not in ("builtins", "unittest", "everyrank"):
                own.namespace(base)
        if issubclass(owner, unittest.TestCase):
            owner._class_cleanups = []  # type: ignore[attr-defined]
            own.set(unittest.case, "_module_cleanups", [])
