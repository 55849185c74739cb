"""The job that runs another as one rank of the world, without its large tensors, and records its memory."""

from __future__ import annotations

import os
import sys
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from everyrank._core.compat import torch_compiler, torch_memory
from everyrank._core.model.outcomes import Stage
from everyrank._core.model.spec import WorldSpec
from everyrank._core.model.variables import rank_variables
from everyrank._core.system import frames, oscalls
from everyrank._rank import platform, tap
from everyrank._rank.tap.wrappers import hide_from_compiler
from everyrank._rank.worker import world as worlds
from everyrank._rules.checker.calls import POINT_TO_POINT, Call
from everyrank._tools.fit.cast import Cast
from everyrank._tools.fit.records import Record, Transfer

if TYPE_CHECKING:
    from everyrank._rank.worker.job import FunctionJob
    from everyrank._rank.worker.link import Link
    from everyrank._rank.worker.script_job import ScriptJob
    from everyrank._rank.worker.snapshot import Snapshot

_PIECEWISE = ("all_gather", "reduce_scatter", "gather", "scatter")


@dataclass
class FitJob:
    job: FunctionJob | ScriptJob
    spec: WorldSpec
    """As the user asked for it, but for its size and its nodes."""
    cast: Cast
    steps: int
    own: Path

    def load(self) -> None:
        self._rank = self.cast.running[int(os.environ["RANK"])]
        self._take_place()
        self._recorder = _Recorder(self, self._rank)
        self.job.load()

    def run(self, world: worlds.World, link: Link, snapshot: Snapshot | None) -> None:
        from everyrank._tools.fit.steps import Enough

        self._take_place()
        if link.enter(Stage.CALL):
            with link.reporting(), tap.listen(self._recorder.count):
                try:
                    with link.interruptible(), suppress(Enough):
                        self.job.call_with(self._join())
                finally:
                    self._recorder.close()

    def retire(self, link: Link) -> None:
        self.job.retire(link)

    def _take_place(self) -> None:
        """The supervisor has numbered only the ranks that run."""
        store = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        cast, run = self.cast, os.environ["TORCHELASTIC_RUN_ID"]
        os.environ.update(rank_variables(self._rank, cast.size, cast.local_size, store, run))

    def _join(self) -> worlds.World:
        index = None if self.spec.script else self._rank % self.cast.local_size
        device = platform.enter(self.spec, index)
        if self.spec.init:
            platform.init_group(self.spec, device)
        worlds.joined = worlds.World(self._rank, self.cast.size, device, self.spec.backend)
        return worlds.joined


class _Recorder:
    def __init__(self, job: FitJob, rank: int) -> None:
        from everyrank._tools.fit import checkpoints, groups, store
        from everyrank._tools.fit.allowance import Allowance
        from everyrank._tools.fit.guesses import Guesses
        from everyrank._tools.fit.ledger import Ledger
        from everyrank._tools.fit.overlay import Overlay
        from everyrank._tools.fit.steps import Steps
        from everyrank._virtual_gpu import hollow, memory_counts

        assert job.spec.virtual is not None
        self._own, self._hardware = job.own, job.spec.virtual
        record = self._record = Record(rank)
        steps = self._steps = Steps(job.steps)
        ledger = self._ledger = Ledger(steps)
        self._overlay = Overlay(job.own)
        for name, module in list(sys.modules.items()):
            if name.startswith(f"{__package__}.") or module in (torch_memory, hollow, memory_counts):
                hide_from_compiler(module)
        # The run's losses are made up, and must not reach the project's dashboard.
        os.environ["WANDB_MODE"] = "disabled"
        hollow.begin(Guesses(record, lambda: (steps.current, ledger.module_now()), self._give_up).read)
        groups.install(job.cast, ledger, Allowance(self._hardware.capacity, record.allowance), self._need)
        checkpoints.install(self._overlay)
        for part in (steps, ledger, self._overlay):
            part.install()
        store.use_ours()
        if not job.cast.is_whole:
            store.bound_waits(lambda why: self._need(job.cast.with_all(), why))

    def count(self, call: Call) -> None:
        from everyrank._virtual_gpu.hollow import MOST_INTEGERS

        record, members = self._record, call.group.members
        if "object" in call.site.api and call.nbytes > MOST_INTEGERS:
            self._give_up(
                f"{frames.user_line()} sends an object of over {MOST_INTEGERS >> 20} MiB, which would not "
                "arrive whole. Send its tensors as tensors."
            )
        transfer = Transfer(self._steps.current, members, call.op)
        record.calls[transfer] += 1
        record.nbytes[transfer] += call.nbytes * (len(members) if call.op in _PIECEWISE else 1)
        # The sizes of pickled objects, and the splits of an all-to-all, are for each group to choose.
        if call.op not in POINT_TO_POINT:
            counts = () if "object" in call.site.api else call.counts
            text = repr((call.op, call.dtype, counts)).encode()
            record.digests[members] = zlib.crc32(text, record.digests.get(members, 0))

    def close(self) -> None:
        record = self._record
        memories, record.steps = self._ledger.close(), self._steps.done
        record.memory, record.visits = next(iter(memories), None), memories[1:]
        compiled = "torch._dynamo" in sys.modules and torch_compiler.graph_count() > 0
        record.is_unfused = compiled and self._hardware.compiler != "inductor"
        # What the program itself has left out, a real run leaves out too.
        if self._steps.was_stopped or record.guesses:
            record.idle_optimizers = self._steps.idle()
        record.has_diverted = self._overlay.has_diverted
        record.write(self._own)

    def _need(self, cast: Cast, why: str) -> NoReturn:
        self._record.needs = cast, why
        self._leave()

    def _give_up(self, why: str) -> NoReturn:
        self._record.gave_up = why
        self._leave()

    def _leave(self) -> NoReturn:
        """An exception could be caught."""
        self._record.write(self._own)
        oscalls.flush_output()
        os._exit(1)
