"""Runs as many ranks as it takes, and concludes what each rank of the world needs."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from everyrank._core.model.names import name_ranks
from everyrank._core.model.outcomes import Outcome, Stage, Status, Verdict
from everyrank._core.model.spec import WorldSpec
from everyrank._core.model.virtual_hardware import VirtualHardware
from everyrank._tools.fit.cast import Cast
from everyrank._tools.fit.overlay import remove_made_folders
from everyrank._tools.fit.records import MIRRORED, Memory, Record, read_records
from everyrank._tools.parity.capture_folder import capture_folder

if TYPE_CHECKING:
    from everyrank._rank.worker.job import FunctionJob, Job
    from everyrank._rank.worker.script_job import ScriptJob

MOST_RUNNING = 64
"""Unless the user names them."""
_HORIZON = 1000
"""Steps. What grows more slowly is likely to be let go at the end of an epoch."""
_HANGS = ("collective-mismatch", "argument-mismatch", "group-mismatch", "deadlock", "peer-finished")


@dataclass(frozen=True)
class RankClass:
    """Ranks that need the same memory."""

    ranks: tuple[int, ...]
    ran: tuple[int, ...]
    record: Record
    memory: Memory
    room: int
    """What is left of the card at the peak. It is negative if they do not fit."""


@dataclass(frozen=True)
class Prediction:
    hardware: VirtualHardware
    cast: Cast
    verdict: Verdict
    records: dict[int, Record]
    doubt: str
    """Why it cannot tell, unless the verdict says."""

    @property
    def answer(self) -> Literal["fits", "does not fit", "hangs", "unknown"]:
        if self.doubt:
            return "unknown"
        if any(finding.code in _HANGS for finding in self.verdict.findings if finding.grade == "error"):
            return "hangs"
        if self.verdict.status is not Status.PASSED:
            return "unknown"
        return "fits" if all(each.room >= 0 for each in self.classes) else "does not fit"

    @cached_property
    def classes(self) -> list[RankClass]:
        """The fullest first. A rank that did not run is taken to be as full as those on either side of it."""
        rooms = {rank: self._room(record) for rank, record in self.records.items() if record.memory}
        if self.verdict.status is not Status.PASSED or not rooms:
            return []
        alike: dict[object, list[int]] = defaultdict(list)
        models: dict[object, Record] = {}
        for rank in range(self.cast.size):
            like = [other for other in self.cast.neighbours(rank, self.cast.running) if other in rooms]
            if like:
                record = self.records[
                    min(like, key=lambda o: (rooms[o], -_memory(self.records[o]).allocated))
                ]
                key = rooms[record.rank], _memory(record).allocated
                alike[key].append(rank)
                models.setdefault(key, record)
        found = [
            RankClass(
                tuple(alike[key]),
                tuple(rank for rank in alike[key] if rank in self.records),
                record,
                _memory(record),
                rooms[record.rank],
            )
            for key, record in models.items()
        ]
        return sorted(found, key=lambda each: (each.room, -each.memory.allocated))

    def sharing(self, record: Record) -> list[Record]:
        """All that train on its GPU."""
        gpu = _memory(record).gpu
        return [other for other in self._on_node(record) if other.memory and other.memory.gpu == gpu]

    def visitors(self, record: Record) -> list[tuple[Record, Memory]]:
        """Those that also put tensors there, as `torch.load` without `map_location` does."""
        gpu = _memory(record).gpu
        return [
            (other, visit) for other in self._on_node(record) for visit in other.visits if visit.gpu == gpu
        ]

    def _on_node(self, record: Record) -> list[Record]:
        node = record.rank // self.cast.local_size
        return [other for other in self.records.values() if other.rank // self.cast.local_size == node]

    def _room(self, record: Record) -> int:
        sharing, visitors = self.sharing(record), self.visitors(record)
        training = sum(_memory(each).reserved for each in sharing) + sum(visit.left for _, visit in visitors)
        # What a visitor has given back is taken to have met only the set-up.
        setting_up = sum(visit.reserved for _, visit in visitors) + sum(
            max((sample.reserved for sample in _memory(each).timeline if not sample.step), default=0)
            for each in sharing
        )
        taken = max(training, setting_up) + sum(sum(each.allowance.values()) for each in sharing)
        taken += sum(other.allowance.get("context", 0) for other, _ in visitors)
        return min(self.hardware.capacity - taken, _memory(record).limit - _memory(record).reserved)


def _memory(record: Record) -> Memory:
    assert record.memory is not None
    return record.memory


def predict(
    job: FunctionJob | ScriptJob,
    spec: WorldSpec,
    cast: Cast,
    steps: int,
    launch: Callable[[Job, WorldSpec], Verdict],
) -> Prediction:
    """`spec` is of a world of one."""
    from everyrank._tools.fit.job import FitJob

    assert spec.virtual is not None
    # The job selects its device and makes its group, as in the whole world. Advice would judge guesses.
    plain = replace(spec, init=False, script=True, share_devices=True, ignore=(*spec.ignore, "advice"))
    most = max(MOST_RUNNING, len(cast.running))
    while True:
        with capture_folder(lambda name: remove_made_folders(Path(name))) as name:
            own, numbers = Path(name), () if cast.is_whole else cast.running
            try:
                running = replace(plain, size=len(cast.running), numbers=numbers)
                verdict = launch(FitJob(job, spec, cast, steps, own), running)
            finally:
                remove_made_folders(own)
            records = read_records(own)
        doubt = next((record.gave_up for record in records.values() if record.gave_up), "")
        needs = [record.needs for record in records.values() if record.needs]
        if not needs and verdict.status is Status.PASSED:
            needs = _unvouched(cast, records.values()) + _visited(cast, records.values())
            if not any(record.memory for record in records.values()):
                doubt = "the program put no tensor on a GPU. It must use cuda, as on a cluster."
        elif not needs and any(cause.status is Status.FAILED for cause in verdict.causes):
            lines = [
                each.line for record in records.values() for each in record.guesses if each.why == MIRRORED
            ]
            # torch's own checks of its peers hold when those are alike.
            if lines := [line for line in lines if "torch.nn.parallel" not in line and cast.size <= most]:
                needs = [
                    (cast.with_all(), f"the run failed after {lines[-1]} read an answer that was made up")
                ]
        if needs and not doubt:
            wider, why = max(needs, key=lambda need: need[0].stages)
            wider = wider.with_ranks(rank for other, _ in needs for rank in other.running)
            if len(wider.running) <= most:
                cast = wider
                print(
                    f"everyrank: beginning again with {name_ranks(cast.running)}, as {why}", file=sys.stderr
                )
                continue
            doubt = f"{why}, and more than {most} ranks would have to run. Ask for a smaller world."
        prediction = Prediction(spec.virtual, cast, _renumbered(verdict, cast), records, doubt)
        return (
            replace(prediction, doubt=_later_needs(prediction)) if prediction.answer == "fits" else prediction
        )


def _later_needs(prediction: Prediction) -> str:
    """Why a run that has fitted so far may not go on doing so."""
    for line in (line for record in prediction.records.values() for line in record.idle_optimizers):
        return f"the optimizer made at {line} never took a step, so its memory was not counted."
    for each in prediction.classes:
        if (growth := each.memory.growth) and (more := each.room // growth.nbytes) < _HORIZON:
            return (
                f"rank {each.record.rank} keeps {growth.nbytes / 2**20:,.0f} MiB more in every step, made at "
                f"{growth.line}, and would run out in about step {each.record.steps + more + 1}. "
                "If it lets go before that, show it with more --steps."
            )
    return ""


def _visited(cast: Cast, records: Iterable[Record]) -> list[tuple[Cast, str]]:
    """What a whole node puts on one GPU shows only if all its ranks run."""
    wider = cast.with_ranks(range(cast.local_size))
    visiting = [record.rank for record in records if record.visits and wider != cast]
    return [(wider, f"rank {rank} uses several GPUs") for rank in visiting]


def _unvouched(cast: Cast, records: Iterable[Record]) -> list[tuple[Cast, str]]:
    """The checker needs two members of a group. One will do if another group of its size made the same calls.

    Otherwise ranks differ, and they may do so within the group.
    """
    digests = {(members, digest) for record in records for members, digest in record.digests.items()}
    needs = []
    for members, digest in sorted(digests):
        running = [rank for rank in members if rank in cast.running]
        alike = (other for other, theirs in digests if (len(other), theirs) == (len(members), digest))
        if len(running) == 1 < len(members) and all(other == members for other in alike):
            far = max(members, key=lambda rank: abs(rank - running[0]))
            needs.append((cast.with_ranks([far]), f"no other rank made the calls that rank {running[0]} did"))
    return needs


def _renumbered(verdict: Verdict, cast: Cast) -> Verdict:
    def renumbered(outcome: Outcome) -> Outcome:
        return replace(outcome, rank=cast.running[outcome.rank])

    ran = {outcome.rank: outcome for outcome in map(renumbered, verdict.outcomes)}
    outcomes = (
        ran.get(rank) or Outcome(rank, Status.STOPPED, Stage.IMPORT, "did not run")
        for rank in range(cast.size)
    )
    return replace(verdict, outcomes=tuple(outcomes), causes=tuple(map(renumbered, verdict.causes)))
