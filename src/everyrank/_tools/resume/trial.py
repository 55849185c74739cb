"""Makes the runs: unbroken, stopped and restarted, and whichever more it takes to be sure."""

from __future__ import annotations

import functools
import itertools
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, NoReturn

from everyrank._core.model.errors import UsageError, WorldError
from everyrank._core.model.names import counted
from everyrank._core.model.spec import WorldSpec
from everyrank._launch.supervisor.policy import OWN_FAULT
from everyrank._rank.worker.job import Job
from everyrank._tools.parity.capture_folder import capture_folder
from everyrank._tools.resume import explanation, outside
from everyrank._tools.resume.comparison import Comparison, LeftOut, compare, first_unrepeated, starting_step
from everyrank._tools.resume.save_points import distinct_points
from everyrank._tools.resume.trace import Fault, Kind, Preempted, Run
from everyrank._tools.resume.watched_job import Stop, WatchedJob

Program = Callable[[Path], Job]
"""It is given the folder for its checkpoints."""
Launch = Callable[[Job, WorldSpec, str, Callable[[], Job]], WorldError | None]
"""Runs a job, which the text describes, and returns its failure. It calls the function to begin again."""


@dataclass(frozen=True)
class Plan:
    unbroken: Program
    first: Program | None
    """One that stops by itself. Without it, `unbroken` is killed."""
    again: Program
    spec: WorldSpec
    again_spec: WorldSpec
    stop_at: int | None
    leave_out: Sequence[str]
    kill_in_save: bool


class Result(NamedTuple):
    agrees: bool
    report: str


class _Ended(NamedTuple):
    run: Run
    job: WatchedJob
    failure: WorldError | None


class _CannotFork(BaseException):
    """A run was given up midway. Its folder is no longer as it was, so it cannot just begin again."""


def _give_up() -> NoReturn:
    raise _CannotFork


def try_resuming(plan: Plan, launch: Launch) -> Result:
    """Raises a `UsageError` if nothing could be compared, and a `WorldError` if a run fails unstopped."""
    __tracebackhide__ = True
    with suppress(_CannotFork):
        return _try_in_a_new_folder(plan, launch)
    spec, again_spec = (replace(each, engine="spawn") for each in (plan.spec, plan.again_spec))
    return _try_in_a_new_folder(replace(plan, spec=spec, again_spec=again_spec), launch)


def _try_in_a_new_folder(plan: Plan, launch: Launch) -> Result:
    __tracebackhide__ = True
    with capture_folder(lambda name: outside.put_back(Path(name, "ours/notes"), remove_new=False)) as name:
        root = Path(os.path.realpath(name))
        for part in ("runs", "ours/values", "ours/notes"):
            (root / part).mkdir(parents=True)
        trial = _Trial(plan, launch, root)
        try:
            return trial.result()
        finally:
            outside.put_back(root / "ours/notes", remove_new=trial.was_refused)


class _Trial:
    def __init__(self, plan: Plan, launch: Launch, root: Path) -> None:
        self.was_refused = False
        self._plan, self._launch, self._root = plan, launch, root
        self._numbers = itertools.count(1)
        self._left_out = LeftOut(plan.leave_out)
        self._perturbed = functools.cache(self._run_perturbed)

    def result(self) -> Result:
        __tracebackhide__ = True
        wanted = self._wanted = self._run_unbroken("the unbroken run")
        if len(wanted.steps) < 2:
            raise UsageError(
                f"The unbroken run took {counted(len(wanted.steps), 'optimizer step')}, so it cannot be "
                "stopped halfway. Train for more, with a torch.optim.Optimizer whose step() is not compiled."
            )
        self._left_out.require_use(wanted)
        if self._plan.kill_in_save and len(wanted.saves) < 2:
            raise UsageError(
                f"The unbroken run made {counted(len(wanted.saves), 'save')}, and it is in the second "
                "that the ranks are to be killed. Save more often."
            )
        stopped = self._run_stopped()
        if (result := self._restart(stopped.job.folder, stopped.run, "the restart")) is None:
            raise UsageError("The stopped run saved after the last step, so none was left. Stop it earlier.")
        if result.agrees and self._plan.kill_in_save:
            return self._kill_in_save(wanted.saves_of(stopped.run, self._restarted)[1], result)
        return result

    def _run(
        self,
        program: Program,
        title: str,
        folder: Path | None = None,
        stop: Stop | None = None,
        perturbed: tuple[int, float] | None = None,
    ) -> _Ended:
        """In a fresh folder, unless it is the restart."""
        __tracebackhide__ = True
        plan, name = self._plan, f"run{next(self._numbers)}"
        spec = plan.spec if folder is None else plan.again_spec
        if stop is not None or perturbed is not None:
            spec = replace(spec, ignore=(*spec.ignore, "advice"))
        folder = folder or self._root / "runs" / name
        keeps_values = plan.spec.size != plan.again_spec.size
        job = WatchedJob(program(folder), folder, self._root / "ours" / name, keeps_values, stop, perturbed)
        folder.mkdir(exist_ok=True)
        job.points.mkdir(parents=True)
        failure = self._launch(job, spec, title, _give_up)
        if job.refusal.exists():
            self.was_refused = True
            raise UsageError(
                f"{os.fsdecode(job.refusal.read_bytes())}. That is outside the folder that it was given, so "
                "it was stopped first. Have it save and load only there."
            )
        if stray := outside.stray_checkpoint(self._root / "ours/notes"):
            self.was_refused = True
            raise UsageError(
                f"It wrote the checkpoint {stray}, which has been removed again. That is outside the folder "
                "that it was given. Have it save and load only there."
            )
        run = Run(job.own, spec.size)
        if faults := run.records(Fault):
            raise WorldError(f"{OWN_FAULT}:\n{faults[0][1].text}")
        return _Ended(run, job, None if run.records(Preempted) else failure)

    def _run_unbroken(self, title: str, perturbed: tuple[int, float] | None = None) -> Run:
        __tracebackhide__ = True
        run, job, failure = self._run(self._plan.unbroken, title, perturbed=perturbed)
        if failure is not None:
            raise failure
        shutil.rmtree(job.folder, ignore_errors=True)
        return run

    @functools.cached_property
    def _unbroken_again(self) -> Run:
        __tracebackhide__ = True
        return self._run_unbroken("the unbroken run again")

    def _run_perturbed(self, step: int, fraction: float) -> Run:
        return self._run_unbroken("a run that measures what rounding explains", (step - 1, fraction))

    def _stop(self, step: int, *, in_save: bool = False) -> Stop:
        return Stop(step, tuple(self._wanted.steps[-1]), in_save)

    def _run_stopped(self) -> _Ended:
        __tracebackhide__ = True
        plan, wanted = self._plan, self._wanted
        total = len(wanted.steps)
        if plan.first is not None:
            ended = self._run(plan.first, "the run that stops by itself")
        else:
            early = [step for step in wanted.saves if step < total]
            step = plan.stop_at or max([total // 2, *early[:1]])
            if step >= total:
                raise UsageError(f"The unbroken run took {total} steps, so stop it after 1 to {total - 1}.")
            ended = self._run(plan.unbroken, f"the run that is killed in step {step}", stop=self._stop(step))
        if ended.failure is not None:
            raise ended.failure
        self._require_repeat(ended.run, by_itself=plan.first is not None)
        if plan.first is not None and len(ended.run.steps) >= total:
            raise UsageError(
                f"The run that should stop by itself took all {total} steps. Have it take fewer."
            )
        if not ended.run.saves and (wanted.saves or not any(outside.files_in(ended.job.folder))):
            later = (
                f"first saves after {wanted.saves[0]} of its {total} steps"
                if wanted.saves
                else "saves nothing"
            )
            raise UsageError(
                f"The stopped run had saved nothing in its folder, so there is nothing to resume from. "
                f"The unbroken run {later}. Save more often, or use --first for a run that saves as it ends."
            )
        return ended

    def _require_repeat(self, again: Run, *, by_itself: bool = False) -> None:
        __tracebackhide__ = True
        comparison = first_unrepeated(self._wanted, again)
        if not comparison.lost:
            return
        what = "\n".join(
            [f"{explanation.nouns(comparison.lost)}:", *explanation.first_difference(comparison)]
        )
        if by_itself:
            self._require_repeat(self._unbroken_again)
            raise UsageError(
                f"Before it stops, the run with --first already differs from the unbroken run in {what}\n"
                "Those arguments must only stop it. Does a schedule depend on the number of steps?"
            )
        raise UsageError(
            f"The program does not repeat itself even unbroken. Two runs differ in {what}\n"
            "Seed every generator, and on a GPU call torch.use_deterministic_algorithms(True)."
        )

    def _restart(self, folder: Path, stopped: Run, title: str) -> Result | None:
        """None if it went on from the end, so that no step was left."""
        __tracebackhide__ = True
        wanted = self._wanted
        found, _, failure = self._run(self._plan.again, title, folder)
        self._restarted = found
        places = explanation.places(stopped, found)
        if not found.steps and failure is None and len(wanted.steps) in stopped.saves:
            return None
        if failure is not None or not found.steps:
            what = "took no step" if failure is None else "failed"
            return Result(False, "\n".join([f"The restart {what}.", *places, str(failure or "")]).strip())
        if (start := starting_step(wanted, found, stopped.saves)) == 0:
            return Result(
                False, "\n".join(["The restart began again from step 0, so it has not resumed.", *places])
            )
        comparison = compare(wanted, found, start, self._left_out, self._perturbed)
        # A perturbed run measures rounding only in a program that repeats itself. Else it measures chance.
        has_measured = self._perturbed.cache_info().currsize > 0 and not comparison.lost
        if has_measured or comparison.noisy_at is not None or self._may_be_chance(comparison, stopped):
            self._require_repeat(self._unbroken_again)
        # An epoch that starts over has more steps left.
        if not comparison.lost and (not comparison.miscounted or "data" in self._left_out.words):
            return Result(True, explanation.explain_success(comparison, stopped))
        return Result(False, explanation.explain_failure(comparison, stopped))

    def _may_be_chance(self, comparison: Comparison, stopped: Run) -> bool:
        """The stopped run has shown that its steps repeat, and with them the state that they leave."""
        is_left = comparison.step == len(stopped.steps) and not any(
            one.key.kind in (Kind.BATCH, Kind.GRADIENT) for one in comparison.lost
        )
        return bool(comparison.lost) and comparison.step >= len(stopped.steps) and not is_left

    def _kill_in_save(self, step: int, plain: Result) -> Result:
        __tracebackhide__ = True
        title = f"the run whose save after {counted(step, 'step')} is cut short"
        stopped, job, failure = self._run(self._plan.unbroken, title, stop=self._stop(step, in_save=True))
        if failure is not None:
            raise failure
        points = list(distinct_points(job.points, job.folder.rename(job.own / "end")))
        idle = 0
        for number, point in enumerate(points, 1):
            # In the same place, since a checkpoint may hold its own path.
            shutil.rmtree(job.folder, ignore_errors=True)
            point.folder.rename(job.folder)
            result = self._restart(job.folder, stopped, f"the restart from point {number} of {len(points)}")
            if result is None:
                idle += 1
            elif not result.agrees:
                return Result(
                    False,
                    f"A kill in the second save leaves no whole checkpoint to go on from.\n"
                    f"  killed {point.when} (point {number} of {len(points)})\n"
                    "Write under another name and rename it once every rank has finished. Mark it as the "
                    f"latest after that, and remove the old one last.\n\n{result.report}",
                )
        count = counted(len(points), "point")
        line = f"Killed at {count} of the second save, it went on from a whole checkpoint."
        if idle:
            line += f" From {idle} of them no step was left to compare, since that save is the last."
        return Result(True, f"{plain.report}\n{line}")
