"""Hands each job to its engine."""

from __future__ import annotations

import atexit
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from everyrank._core.model.engines import ENGINES, traits_of
from everyrank._core.model.errors import UsageError, own_faults
from everyrank._core.model.outcomes import Stage, Status, Verdict
from everyrank._core.model.spec import WorldSpec
from everyrank._core.system import pickling
from everyrank._core.system.debug_log import log
from everyrank._launch.engines.engine import Engine, JobRequest, StaleImport
from everyrank._launch.launchers.forkserver.preloading import Libraries
from everyrank._launch.launchers.selection import Launchers, Placement
from everyrank._launch.supervisor.listener import Listener
from everyrank._rank.platform import node_gpus
from everyrank._rank.worker import link
from everyrank._rank.worker.job import FunctionJob, Job
from everyrank._rules.report.verdict import render


class Runner:
    """Owns the fork servers and the idle ranks of one process."""

    def __init__(self, placement: Placement) -> None:
        self.pid = os.getpid()
        self.late_failures: list[Verdict] = []
        """Of pools whose teardown failed when no job was running."""
        self._placement = placement
        self._told_left_out = False
        self._engines: dict[str, Engine] = {}

    def run(
        self,
        job: Job,
        spec: WorldSpec,
        name: str,
        listener: Listener,
        path: str | None = None,
        *,
        last: bool = False,
        renew: Callable[[], Job] | None = None,
    ) -> Verdict:
        """`path` is the file that the job comes from. `last` says that no later job wants its pool.

        `renew` makes the job anew, if it has to be begun a second time.
        """
        log.debug(
            "%s: %d ranks, %s on %s, engine %s",
            name,
            spec.size,
            spec.backend,
            spec.device,
            spec.engine or "not named",
        )
        with own_faults():
            if spec.hardware is not None:
                node_gpus.prepare(spec.hardware, listener.uncaptured)
                if listener.on_hardware is not None:
                    listener.on_hardware(spec.hardware)
            request = JobRequest(job, _with_hash_seeds(spec), name, listener, path, last)
            try:
                verdict = self._run(request)
            except StaleImport as stale:
                if spec.size > ENGINES["spawn"].most_ranks:
                    raise UsageError(f"{spec.size} ranks can only be forked, but {stale}.") from None
                what = name if path is None else f"a test in {os.path.relpath(path)}"
                listener.tell(f"everyrank: {what} was begun again on the spawn engine, because {stale}.")
                afresh = replace(request.spec, engine="spawn")
                verdict = self._run(replace(request, job=renew() if renew else job, spec=afresh))
        log.debug("%s: %s", name, verdict.status.value)
        if verdict.unchecked:
            listener.tell(f"everyrank: checking is off: {verdict.unchecked}")
            if listener.on_unchecked is not None:
                listener.on_unchecked(verdict.unchecked)
        if verdict.left_out and not self._told_left_out:
            self._told_left_out = True
            listener.tell(f"everyrank: {verdict.left_out}. Further such calls are not listed.")
        if listener.on_observed is not None:
            listener.on_observed(verdict.observed)
        for finding in verdict.advice:
            if listener.on_advice is not None:
                listener.on_advice(finding)
            elif verdict.status is Status.PASSED:
                listener.tell(f"Advice: {finding}")
        return verdict

    def begin_warming(self, spec: WorldSpec) -> None:
        """For a caller that has its own imports to make before it runs a job. This does not wait."""
        if "torch" not in sys.modules and isinstance(self._placement, Launchers):
            with own_faults():
                if spec.hardware is not None:
                    node_gpus.prepare(spec.hardware)
                self._placement.begin_warming(spec)

    def _run(self, request: JobRequest) -> Verdict:
        spec, traits = request.spec, traits_of(request.spec.engine)
        if not traits.real_backends and (spec.device, spec.backend) != ("cpu", "gloo"):
            raise UsageError(
                f"The {spec.engine} engine stands in for gloo on the CPU, not for {spec.backend} on "
                f'{spec.device}. Give this test engine="fork".'
            )
        if not traits.traces and spec.trace is not None:
            request.listener.tell(f"everyrank: the {spec.engine} engine writes no traces.")
            request = replace(request, spec=replace(spec, trace=None))
        if (engine := self._engines.get(traits.implementation)) is None:
            made = pkgutil.resolve_name(traits.implementation)(self._placement, self.late_failures.append)
            engine = self._engines.setdefault(traits.implementation, made)
        self.release_devices(but=engine)
        return engine.run(request)

    def release_devices(self, but: Engine | None = None) -> None:
        for engine in list(self._engines.values()):
            if engine is not but:
                engine.release(only_devices=True)

    def close(self) -> None:
        if os.getpid() == self.pid:
            try:
                for engine in self._engines.values():
                    engine.release()
            finally:
                self._placement.close()


def _with_hash_seeds(spec: WorldSpec) -> WorldSpec:
    """Four schedules in eight also give the ranks different hash seeds."""
    if spec.schedule is not None and (spec.schedule - 1) % 8 >= 4:
        return replace(spec, hash_seeds=max(spec.hash_seeds, 2))
    return spec


_shared: Runner | None = None
_lock = threading.Lock()
_told: set[str] = set()


def tell_once(line: str) -> None:
    if line not in _told:
        _told.add(line)
        print(line, file=sys.stderr)


def library_runner(
    tell: Callable[[str], None], extra: Sequence[str] = (), allowed: Sequence[str] = ()
) -> Runner:
    """One whose fork servers hold libraries alone."""

    def warm_up_for(_: object, lenient: bool) -> Libraries:
        return Libraries.like_this_process(extra, None if lenient else allowed)

    return Runner(Launchers(warm_up_for, tell))


def shared_runner() -> Runner:
    global _shared
    with _lock:
        if _shared is None or _shared.pid != os.getpid():
            _shared = library_runner(tell_once)
            atexit.register(_close_at_exit, _shared)
        return _shared


def _close_at_exit(runner: Runner) -> None:
    runner.close()
    if runner.pid == os.getpid():
        for verdict in runner.late_failures:
            tell_once(f"everyrank: a pool failed after its last job:\n{render(verdict)}")


def function_job(
    fn: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object] | None
) -> FunctionJob:
    if link.current is not None and link.current.stage is Stage.IMPORT:
        raise UsageError(
            "everyrank.run() was called while a rank was importing this module, which would never end. "
            'Call it from a function, or under `if __name__ == "__main__":`.'
        )
    try:
        call = pickling.dumps((fn, tuple(args), dict(kwargs or {})))
    except Exception as error:
        raise UsageError(
            f"The function, its arguments or something that it uses cannot be sent to the ranks: {error}. "
            "Make that object inside the function."
        ) from error
    sources = {
        name: module.__file__
        for name, module in list(sys.modules.items())
        if "@py_builtins" in getattr(module, "__dict__", ()) and module.__file__ and name.encode() in call
    }
    return FunctionJob(call, sources)
