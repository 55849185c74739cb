"""The `thread` engine: hands a job to one worker process, and decides from what its threads report."""

from __future__ import annotations

import os
import pickle
import re
import tempfile
from collections.abc import Callable
from dataclasses import replace
from itertools import count

from everyrank._core.model.messages import ErrorRaised, OwnFault, Relayed
from everyrank._core.model.outcomes import Outcome, Stage, Status, Verdict
from everyrank._core.model.spec import WorldSpec
from everyrank._launch.engines.engine import JobRequest
from everyrank._launch.engines.pool import PoolEngine
from everyrank._launch.engines.thread.job import ThreadsJob
from everyrank._launch.engines.thread.messages import TURN, Printed, RankMessage, Stuck, ThreadsResult
from everyrank._launch.supervisor import stack_dumps
from everyrank._launch.supervisor.connection import Output
from everyrank._launch.supervisor.decision import Incident, Record, decide
from everyrank._launch.supervisor.listener import Listener
from everyrank._launch.supervisor.policy import Evidence
from everyrank._rules.report.verdict import render

_THREADING = re.compile(r'^  File ".*[/\\]threading\.py", line .*\n?', re.MULTILINE)


class ThreadEngine(PoolEngine):
    """The process that holds the threads is a pool of one rank, whose job is to run them."""

    def run(self, request: JobRequest) -> Verdict:
        spec, listener = request.spec, request.listener
        collector = _Collector(spec, listener)
        echo = listener.echo and (_unlabelled(listener.echo[0]), _unlabelled(listener.echo[1]))
        descriptor, path = tempfile.mkstemp(prefix="everyrank-")
        try:
            worker = super().run(
                JobRequest(
                    ThreadsJob(pickle.dumps(request.job), spec, request.name, path),
                    _process_spec(spec),
                    request.name,
                    replace(listener, on_relayed=collector.hear, echo=echo),
                    request.path,
                )
            )
            return collector.conclude(worker, b"" if collector.summary else os.read(descriptor, 1 << 20))
        finally:
            os.close(descriptor)
            os.unlink(path)


def _process_spec(spec: WorldSpec) -> WorldSpec:
    """Equal for worlds of every size and schedule, so that one process serves them all."""
    return WorldSpec(
        size=1,
        engine=spec.engine,
        init=False,
        check="off",
        timeout=spec.timeout,
        env=spec.env,
        seed=spec.seed,
    )


def _unlabelled(echo: Callable[[str], object]) -> Callable[[str], object]:
    """What reaches the worker's own descriptors may be any rank's."""
    return lambda text: echo(re.sub(r"(?m)^\[rank 0\] ", "[any rank] ", text))


class _Collector:
    def __init__(self, spec: WorldSpec, listener: Listener) -> None:
        self.summary: ThreadsResult | None = None
        self._spec = spec
        self._listener = listener
        self._records = [Record(rank) for rank in range(spec.size)]
        self._outputs: dict[tuple[int, int], Output] = {}
        self._stuck: list[tuple[Stuck, int]] = []
        self._order = count()

    def hear(self, _: int, relayed: object) -> float | None:
        match relayed:
            case RankMessage(rank=rank, message=Relayed(value=value)) if (
                self._listener.on_relayed is not None
            ):
                return self._listener.on_relayed(rank, value)
            case RankMessage(message=ErrorRaised() as trouble):
                self._trouble(self._records[relayed.rank], trouble, relayed.late)
            case Printed(rank=rank, descriptor=descriptor):
                if (rank, descriptor) not in self._outputs:
                    echo = self._listener.echo and self._listener.echo[descriptor - 1]
                    self._outputs[rank, descriptor] = Output(f"[rank {rank}] ", echo)
                self._outputs[rank, descriptor].add(relayed.data)
            case Stuck():
                self._stuck.append((relayed, next(self._order)))
            case ThreadsResult():
                self.summary = relayed
        return None

    def _trouble(self, record: Record, trouble: ErrorRaised, late: bool) -> None:
        if outcome := record.new_outcome(trouble):
            record.incidents[trouble.serial] = Incident(outcome, next(self._order), late)

    def conclude(self, worker: Verdict, crash_file: bytes) -> Verdict:
        summary = self.summary
        for stuck, order in self._stuck:
            text = stuck.summary or (worker.causes[0].summary if worker.causes else "timed out")
            outcome = Outcome(stuck.rank, Status.TIMED_OUT, stuck.stage, text, _tidy(stuck.dump))
            self._records[stuck.rank].incidents["stuck", order] = Incident(outcome, order, stuck.late)
        if summary is None:
            self._attribute_death(worker, crash_file)
        else:
            self._take(summary)
        self._add_output(worker.outcomes[0])
        evidence = summary.evidence if summary else Evidence(self._spec)
        # What the ranks raise comes in notes, so an exception of the worker's is one of ours.
        if summary is None and (worker.inexcusable or worker.status is Status.FAILED):
            evidence.add(OwnFault(render(worker)))
        verdict = decide(self._records, evidence)
        return replace(
            verdict,
            notes=(*verdict.notes, *(summary.notes if summary else ())),
            seconds=summary.seconds if summary else worker.seconds,
            debugged=worker.debugged,
        )

    def _take(self, summary: ThreadsResult) -> None:
        for record, end in zip(self._records, summary.ends, strict=True):
            record.stage, record.ran, record.done = end.stage, end.ran, end.done
            if failure := record.load_result(end.result):
                record.incidents["result"] = Incident(failure, next(self._order))

    def _attribute_death(self, worker: Verdict, crash_file: bytes) -> None:
        """The worker died before it sent a result. The cause is the rank that had the turn, if one did."""
        for cause in worker.causes[:1]:
            ranks = range(self._spec.size)
            if len(crash_file) >= TURN.size:
                rank, stage = TURN.unpack_from(crash_file)
                ranks = range(rank, rank + 1)
                dump = crash_file[TURN.size :].decode("utf-8", "replace")
                cause = replace(
                    cause, stage=Stage(stage), details=_tidy(f"Thread 0x0\n{dump}") or cause.details
                )
            for rank in ranks:
                self._records[rank].incidents["worker"] = Incident(
                    replace(cause, rank=rank), next(self._order)
                )

    def _add_output(self, worker: Outcome) -> None:
        for (rank, descriptor), output in self._outputs.items():
            output.flush()
            setattr(self._records[rank], "stdout" if descriptor == 1 else "stderr", output.text())
        for name in ("stdout", "stderr"):
            if text := getattr(worker, name):
                first = self._records[0]
                setattr(first, name, f"{getattr(first, name)}[written past sys.{name}, by any rank]\n{text}")


def _tidy(dump: str) -> str:
    return stack_dumps.tidy(_THREADING.sub("", dump))
