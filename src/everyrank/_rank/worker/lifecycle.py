"""A rank's life: take a job, join the world, run it, report, and leave."""

from __future__ import annotations

import atexit
import faulthandler
import io
import os
import pickle
import signal
import socket
import sys
import traceback
from collections import Counter
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, NoReturn
from unittest import SkipTest

from everyrank._core.compat import torch_compiler
from everyrank._core.model.engines import traits_of
from everyrank._core.model.errors import UsageError
from everyrank._core.model.messages import Assignment, CheckingOff, Done, OwnFault
from everyrank._core.model.outcomes import Stage
from everyrank._core.model.spec import derive_seed
from everyrank._core.model.variables import RANK_VARIABLES
from everyrank._core.system import coverage, framing, hidden_modules, import_log, oscalls, written_pages
from everyrank._rank import platform, tap
from everyrank._rank.worker import debugger, link, process_state, world
from everyrank._rank.worker.injection import injections
from everyrank._rank.worker.job import Job

if TYPE_CHECKING:
    from everyrank._rank.worker.snapshot import Snapshot


def serve(channel: socket.socket, calls: socket.socket, stacks: int) -> NoReturn:
    """Runs the jobs that arrive on `channel`. The tap writes to `calls`, and stack dumps go to `stacks`."""
    code = 1
    try:
        _prepare_process(stacks)
        rank = _Worker(channel, calls, stacks)
        while rank.run(framing.receive(channel)):
            pass
        code = 0
    except EOFError:
        pass
    except BaseException:
        with suppress(OSError):
            framing.send(channel, OwnFault(traceback.format_exc()))
    finally:
        os._exit(code)


def _prepare_process(stacks: int) -> None:
    sys.stdin = sys.__stdin__ = open(os.devnull)  # type: ignore[misc]  # noqa: SIM115
    sys.stdout = sys.__stdout__ = _line_buffered(1)  # type: ignore[misc]
    sys.stderr = sys.__stderr__ = _line_buffered(2)  # type: ignore[misc]
    faulthandler.enable(stacks)
    if oscalls.STACKS_SIGNAL is not None and oscalls.STOP_SIGNAL is not None:
        faulthandler.register(oscalls.STACKS_SIGNAL, stacks)
        signal.signal(oscalls.STOP_SIGNAL, lambda *_: link.current.interrupt() if link.current else None)
    debugger.install()


def _line_buffered(descriptor: int) -> io.TextIOWrapper:
    """So that the last output of a rank that crashes is not lost in a buffer."""
    raw = io.FileIO(descriptor, "w", closefd=False)
    return io.TextIOWrapper(io.BufferedWriter(raw), "utf-8", "backslashreplace", line_buffering=True)


def _check_place(assignment: Assignment) -> None:
    """An mpirun of another MPI than torch's gives each rank a world of its own, in which most tests pass."""
    import torch.distributed as dist

    if (dist.get_rank(), dist.get_world_size()) != (assignment.rank, assignment.spec.size):
        raise UsageError(
            f"The {assignment.spec.backend} backend made this rank {dist.get_rank()} "
            f"of {dist.get_world_size()}, not {assignment.rank} of {assignment.spec.size}. "
            "Is its launcher the one that torch was built with?"
        )


def _give_up(job_link: link.Link, rank_pid: int, stale: hidden_modules.Stale) -> None:
    """The supervisor drops this attempt, and starts new interpreters. A skip ends it with the least noise."""
    if os.getpid() == rank_pid:
        hidden_modules.on_stale = hidden_modules.accept
        job_link.send(import_log.ImportLog(stale=stale))
        raise SkipTest(stale.reason)


class _Worker:
    def __init__(self, channel: socket.socket, calls: socket.socket, stacks: int) -> None:
        self._stacks = stacks
        self._channel = channel
        self._calls = calls
        self._environment = dict(os.environ)
        self._directory = ""
        self._harmless = oscalls.descriptors()
        self._rendezvous_counts: Counter[int] = Counter()
        self._last_run: Job | None = None

    def run(self, assignment: Assignment) -> bool:
        """Returns whether to wait for another job."""
        # A pooled rank has its imports and its group already.
        first = Stage.IMPORT if world.joined is None else Stage.SETUP
        job_link = link.current = link.Link(self._channel, assignment.rank, first)
        if assignment.post_mortem:
            job_link.on_error = debugger.post_mortem
        self._adopt(assignment)
        if world.joined is None and not traits_of(assignment.spec.engine).own_modules:
            # Each thread is given its own state of the modules that are in sight as the job begins.
            hidden_modules.reveal(set(hidden_modules.bundles.values()))
        measurement = assignment.coverage and coverage.start(assignment.coverage)
        job: Job | None = None
        result, snapshot = None, None
        with job_link.reporting(), job_link.interruptible():
            job = self._load(assignment, job_link)
        if job_link.healthy and job_link.enter(Stage.RENDEZVOUS):
            with job_link.reporting(), job_link.interruptible():
                self._join(assignment, job_link)
        if job is not None and job_link.healthy:
            job_link.enter(Stage.SETUP)
            if assignment.keep:
                from everyrank._rank.worker.snapshot import Snapshot

                snapshot = Snapshot()
            self._last_run = job
            imports = import_log.recording(job_link.send, import_log.SLOW_SECONDS)
            with (
                injections(assignment, job_link, self._rendezvous_counts),
                imports if assignment.record_imports else nullcontext(),
            ):
                result = job.run(world.current_world(), job_link, snapshot)
        hidden_modules.on_stale = hidden_modules.accept
        job_link.enter(Stage.TEARDOWN)
        kept = job_link.leave(self._finish(assignment, job_link, snapshot))
        with job_link.reporting():
            if kept and snapshot is not None:
                snapshot.restore_groups()
            else:
                self._leave_world(job_link)
        if measurement:
            job_link.send(coverage.finish(measurement))
        oscalls.flush_output()
        written_pages.record()
        job_link.send(Done(assignment.token, result, kept or oscalls.holds_nothing_but(self._harmless)))
        return kept

    def _adopt(self, assignment: Assignment) -> None:
        # Only what changed since the last job, so that a pooled rank keeps what its fixtures have set.
        process_state.change_environment(self._environment, assignment.environment)
        self._environment = assignment.environment
        if assignment.directory != self._directory:
            os.chdir(assignment.directory)
            self._directory = assignment.directory
        if world.joined is None:
            sys.path[:] = assignment.import_path
        else:
            sys.path += [folder for folder in assignment.import_path if folder not in sys.path]
        if oscalls.STACKS_SIGNAL is None and assignment.spec.timeout < 1e6:
            # Nobody can ask for the stacks here, so write them just before the deadline.
            faulthandler.dump_traceback_later(assignment.spec.timeout * 0.95)

    def _load(self, assignment: Assignment, job_link: link.Link) -> Job | None:
        fresh = world.joined is None
        if fresh:
            from everyrank._rank.worker import rendezvous

            self._rendezvous_counts.update(assignment.rendezvous_counts)
            rendezvous.direct_to(*assignment.store, self._rendezvous_counts)
            platform.virtual_gpus.begin_rank(assignment.spec)
            process_state.set_threads()
            process_state.set_debug_level()
            torch_compiler.install()
        if (reason := tap.install()) is not None:
            job_link.send(CheckingOff(reason))
        job: Job | None = pickle.loads(assignment.job)
        if job is not None:
            hidden_modules.on_stale = partial(_give_up, job_link, os.getpid())
            job.load()
        if fresh:
            # On `fork` our MASTER_PORT overrides one that a module set on import, so it does here too.
            process_state.change_environment(
                {}, {name: assignment.environment[name] for name in RANK_VARIABLES}
            )
            process_state.repair_frameworks()
            # pytest, started just now, has pointed it elsewhere.
            faulthandler.enable(self._stacks)
        return job

    def _join(self, assignment: Assignment, job_link: link.Link) -> None:
        spec = assignment.spec
        watched = (spec.check != "off" or spec.trace is not None) and assignment.rendezvous_counts is None
        tap.start(self._calls if watched else None, assignment.rank, advise=spec.advises, supervised=True)
        job_link.tap = tap
        if spec.virtual is not None:
            os.environ.update(platform.virtual_gpus.ignoring(spec.check, spec.ignore))
        if world.joined is None:
            device = platform.enter(spec, assignment.device_index)
            if spec.init:
                before = oscalls.descriptors()
                platform.init_group(spec, device)
                if spec.backend == "gloo" or spec.virtual is not None:
                    # Its sockets are on ports that the kernel chose, so no later test can run into them.
                    self._harmless |= oscalls.descriptors() - before
                _check_place(assignment)
            world.joined = world.World(assignment.rank, spec.size, device, spec.backend)
        process_state.seed_generators(
            derive_seed(spec.seed, assignment.name, 0 if spec.same_seed else assignment.rank)
        )

    def _finish(self, assignment: Assignment, job_link: link.Link, snapshot: Snapshot | None) -> object:
        """Returns the condition under which this rank could take another job, or None."""
        if world.joined is None:
            return None
        # Before the tap ends, so that the checker sees this wait.
        with job_link.reporting():
            platform.virtual_gpus.end_job(healthy=job_link.healthy)
        tap.finish()
        if job_link.healthy:
            with job_link.reporting():
                # An error in a kernel surfaces only now.
                platform.synchronize(assignment.spec, world.joined.device)
        if snapshot is None or not job_link.healthy or job_link.serving or not tap.clean():
            return None
        try:
            snapshot.restore_settings()
        except OSError:
            return None
        return snapshot.condition()

    def _leave_world(self, job_link: link.Link) -> None:
        if self._last_run is not None:
            self._last_run.retire(job_link)
            import torch
            import torch.distributed as dist

            from everyrank._core.compat import torch_groups

            # Freeing a gloo group sleeps for 10 ms a socket, which only calls still in flight are worth.
            # Before torch 2.7 it also joins gloo's threads under the GIL, which they may need.
            self._left_to_exit = platform.virtual_gpus.gloo_groups() + [
                group
                for group in torch_groups.group_names()
                if torch.__version__ < "2.7" or (tap.clean() and dist.get_backend(group) == "gloo")
            ]
            # After a failure the peers may be gone, and NCCL would wait for them.
            if job_link.healthy and dist.is_initialized():
                dist.destroy_process_group()
        atexit._run_exitfuncs()
