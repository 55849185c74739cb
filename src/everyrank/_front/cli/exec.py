"""`everyrank exec`: runs any command, and follows the ranks that it starts on this machine."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

from everyrank._core.model.errors import UsageError
from everyrank._core.model.findings import Finding
from everyrank._core.model.observed import Observed
from everyrank._core.model.options import At
from everyrank._core.model.shared_hardware import chosen_hardware
from everyrank._core.model.spec import WorldSpec
from everyrank._core.model.virtual_hardware import HARDWARE_OPTIONS, VirtualHardware
from everyrank._core.system import oscalls
from everyrank._core.system.process_trees import kill_tree
from everyrank._front.api.specs import refuse_hardware_options
from everyrank._front.cli.arguments import CommandParser, announce
from everyrank._launch.fast_spawn import diagnosis
from everyrank._launch.fast_spawn.attach_server import AttachServer
from everyrank._launch.fast_spawn.endless_waits import Hang
from everyrank._launch.fast_spawn.leftovers import Leftovers
from everyrank._launch.fast_spawn.monitor import Monitor, SpawnEvidence
from everyrank._launch.supervisor.policy import OWN_FAULT, Evidence
from everyrank._rank.platform import node_gpus

_TICK = 0.05
_ALL_THE_SAME = "the command succeeded all the same"
_NO_RANKS = (
    "no rank was followed. Either the command made no process group of several ranks, or it started them out "
    "of reach: on another machine, in a container, with a cleared environment, with python -I, -E or -S, "
    "or in a Python older than 3.10"
)


def main(argv: Sequence[str]) -> int:
    parser = CommandParser(
        At.EXEC,
        "Run a command, check the collectives of every rank that it starts on this machine, "
        "and end a hang with its explanation. Ctrl-C shows where each rank is.",
        usage="%(prog)s [options] -- COMMAND [ARGS ...]",
        example="name a command, as in: {} -- torchrun --nproc-per-node 2 train.py",
    )
    given = parser.read(argv)
    if not oscalls.LINUX:
        raise UsageError("Following a command's ranks needs Linux. For a script, use everyrank run.")
    choices = parser.choices(given)
    gpu_options = ("shared_gpus", *HARDWARE_OPTIONS)
    spec = WorldSpec(**{name: value for name, value in choices.items() if name not in gpu_options})
    hardware = chosen_hardware(choices, os.environ)
    if not isinstance(hardware, VirtualHardware):
        refuse_hardware_options(choices, lambda option: option.flag, "--virtual-gpus 2")
    with node_gpus.for_descendants(hardware, spec.check, spec.ignore) as variables:
        announce(hardware)
        return _FollowedCommand(spec).run(given.command, os.environ | variables)


class _FollowedCommand:
    def __init__(self, spec: WorldSpec) -> None:
        self._spec = spec
        self._monitor = Monitor(spec, self)
        self._signals: list[int] = []
        self._interrupted = False
        self._hung = False
        self._timed_out = False
        self._deaths: list[str] = []
        self._shown: list[Finding] = []
        self._evidence: list[SpawnEvidence] = []

    def run(self, command: list[str], environment: dict[str, str]) -> int:
        with ExitStack() as stack:
            stack.callback(self._monitor.close)
            server = stack.enter_context(closing(AttachServer(self._monitor)))
            self._leftovers = Leftovers(server.address)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                # Under nohup, what we ignore the command must ignore too.
                if signal.getsignal(number) != signal.SIG_IGN:
                    before = signal.signal(number, lambda number, _: self._signals.append(number))
                    stack.callback(signal.signal, number, before)
            try:
                self._process = subprocess.Popen(
                    command, env=environment | server.variables(environment), close_fds=False
                )
            except OSError as error:
                raise UsageError(f"Cannot run {command[0]!r}: {error.strerror}.") from None
            code = self._follow()
            if not self._timed_out:
                self._report(failed=bool(code) and not self._interrupted)
            if not code and not self._interrupted:
                self._report_deaths()
            self._leftovers.kill(every_one=self._timed_out)
        return self._conclude(128 - code if code < 0 else code)

    def _follow(self) -> int:
        """Returns the command's code once nothing is left to follow."""
        deadline = time.monotonic() + self._spec.timeout
        while (code := self._process.poll()) is None or (not code and self._may_have_ranks()):
            if code is None or not self._monitor.idle:
                self._leftovers.start_over()
            time.sleep(_TICK)
            self._show(self._monitor.findings_so_far())
            if self._signals:
                self._pass_on(self._signals.pop(0))
            if time.monotonic() > deadline:
                self._timed_out = True
                self._report(failed=True)
                self._kill()
                return self._process.wait() or 1
        return code

    def _may_have_ranks(self) -> bool:
        """A command that succeeds may have left them in the background, running or still starting."""
        if self._interrupted or self._hung:
            return False
        return not self._monitor.idle or self._leftovers.may_bring_ranks()

    def would_wait_for_ever(self, hang: Hang) -> bool:
        return True

    def release(self, hang: Hang) -> None:
        self._hung = True
        self._kill()

    def _kill(self) -> None:
        if self._process.poll() is None:
            # Stopped first, so that a shell does not go on to its next command.
            self._process.send_signal(signal.SIGSTOP)
            kill_tree(self._process.pid)

    def _pass_on(self, number: int) -> None:
        """The first signal shows the ranks and reaches the command. The second kills it."""
        if self._interrupted:
            self._kill()
            return
        self._interrupted = True
        self._report(failed=True)
        if number != signal.SIGINT or not _in_the_foreground():
            self._process.send_signal(number)

    def _show(self, findings: Sequence[Finding]) -> None:
        for finding in findings:
            if finding not in self._shown:
                self._shown.append(finding)
                _say(str(finding) if finding.grade == "error" else f"{finding.grade.capitalize()}: {finding}")

    def _report(self, *, failed: bool) -> None:
        evidence = self._monitor.take_evidence(failed=failed)
        self._evidence.append(evidence)
        self._show(evidence.findings)
        if failed or evidence.hung:
            _say(diagnosis.where_ranks_were(evidence))
        _say("\n".join(evidence.traces))

    def _report_deaths(self) -> None:
        for child in diagnosis.dead_ranks(self._evidence[-1]):
            self._deaths.append(diagnosis.describe_death(child.rank, child.exit_code, child, _ALL_THE_SAME))
            _say(self._deaths[-1])

    def _conclude(self, status: int) -> int:
        total = Evidence(self._spec, self._shown)
        reasons = [why for part in self._evidence for why in (part.unchecked, *part.unfollowed) if why]
        if total.checking and not any(part.attached for part in self._evidence):
            reasons.append(_NO_RANKS)
        fails = total.fatal or (total.strict and bool(self._deaths))
        verdict = f" That fails under --check {self._spec.check}." if fails else ""
        if faults := [part.own_fault for part in self._evidence if part.own_fault]:
            _say(f"{OWN_FAULT}:\n{faults[0]}")
            reasons.append("everyrank itself failed")
        if reasons:
            total.unchecked = reasons[0]
            note, forbidden = total.judge_unchecked()
            _say(f"everyrank: {note}")
            fails = fails or forbidden
        # The command's own output may have buried the findings by now.
        codes = ", ".join(dict.fromkeys(f"[{finding.code}]" for finding in self._shown))
        if self._hung:
            _say(f"everyrank: the ranks would have hung, so the command was stopped. See {codes} above.")
        elif self._timed_out:
            _say(f"everyrank: the command was stopped at its time limit of {self._spec.timeout:g} s.")
        elif seen := ", and ".join(filter(None, [codes, "the ranks that failed" if self._deaths else ""])):
            _say(f"everyrank: see {seen} above.{verdict}")
        _say(sum((part.observed for part in self._evidence), Observed()).report())
        return 1 if self._hung or self._timed_out or (fails and not status) else status


def _in_the_foreground() -> bool:
    """Whether a terminal's Ctrl-C has reached the command already."""
    with suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _say(text: str) -> None:
    if text:
        print(f"\n{text}", file=sys.stderr, flush=True)
