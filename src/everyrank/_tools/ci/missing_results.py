"""Finds the results that are missing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from everyrank._tools.ci.junit import JUnitRun, junit_id


@dataclass(frozen=True)
class MissingResults:
    """Results that should be there and are not."""

    message: str
    tests: tuple[str, ...] = ()


def find_missing(runs: Sequence[JUnitRun], planned: Mapping[str, Sequence[str]]) -> list[MissingResults]:
    gaps = [MissingResults(f"{run.file} {run.problem}.") for run in runs if run.problem]
    gaps += map(MissingResults, _missing_shards(runs))
    for job, tests in planned.items():
        mine = [run for run in runs if run.job == job]
        seen = {test for run in mine for test in run.results}
        # pytest-xdist's loadgroup appends "@group" to an id.
        seen |= {test.rpartition("@")[0] for test in seen}
        skipped = tuple(f"{file}{end}" for run in mine for file in run.skipped_files for end in (".", "::"))
        ids = ((test, junit_id(test)) for test in tests)
        if absent := [test for test, name in ids if name not in seen and not name.startswith(skipped)]:
            reason = "" if mine else f": {_why_no_results(job, runs)}"
            gaps.append(
                MissingResults(
                    f"Job {job} did not run {len(absent)} of its planned tests{reason}.", (*absent,)
                )
            )
    return gaps


def _why_no_results(job: str, runs: Sequence[JUnitRun]) -> str:
    if unnamed := next((run for run in runs if run.results and not run.job), None):
        return f"no results name it. If {unnamed.file} is from this job, run pytest with --ranks-job={job}"
    return "it left no results, so its runner was lost or the workflow is stale"


def _missing_shards(runs: Sequence[JUnitRun]) -> Iterator[str]:
    splits: dict[tuple[str, int], dict[str, set[int]]] = {}
    for run in runs:
        if run.shard:
            index, count = run.shard
            splits.setdefault((run.job, count), {}).setdefault(run.split, set()).add(index)
    for (job, count), by_split in splits.items():
        of_job = f" of job {job}" if job else ""
        absent = set(range(1, count + 1)).difference(*by_split.values())
        for index in sorted(absent):
            yield f"Shard {index}/{count}{of_job} left no results: its runner was lost, or it never ran."
        if not absent and all(len(indexes) < count for indexes in by_split.values()):
            yield (
                f"The {count} shards{of_job} collected different tests or read different durations, "
                "so tests may have fallen between them."
            )
