"""Decides which mismatches, stalls and flags become findings, and when."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from everyrank._core.model.findings import Finding
from everyrank._rules.checker import compare, early_exits, wording
from everyrank._rules.checker.calls import POINT_TO_POINT
from everyrank._rules.checker.matching import Matcher, Mismatch
from everyrank._rules.checker.stalls import Doubt, Need, NeedFinder, Stall, find_stall, unanswered
from everyrank._rules.checker.state import Op

_MOST_SHOWN = {"error": 3, "warning": 10, "advice": 10}
_DIVERGED = ("collective-mismatch", "peer-finished", "deadlock")


class Checker:
    """Give events to `matcher`, then call `review` now and then, and `close` at the end."""

    def __init__(
        self,
        size: int,
        *,
        ignore: Collection[str] = (),
        history: int = 3,
        source_of: Callable[[str], str] = lambda _: "",
    ):
        """`source_of` gives the text of a file that a call came from."""
        self.matcher = Matcher(size, history=history)
        self.findings: list[Finding] = []
        self.blamed: list[Op] = []
        """The calls that the first finding is about."""
        self.stuck = False
        self._ignore = ignore
        self._source_of = source_of
        self._reported: set[object] = set()
        self._held: list[Mismatch] = []
        self._foreseen: Stall = {}

    @property
    def undecided(self) -> bool:
        """Whether a mismatch is known, and `review` holds it back to let the other members arrive."""
        differing = self.matcher.differing_creations
        return bool(self.matcher.mismatches or (differing and any(creation.broken for creation in differing)))

    def review(self, *, patient: bool = True) -> None:
        """Report the calls that do not match. If `patient`, only those that every member has made."""
        matcher = self.matcher
        while matcher.found_by_ranks:
            self._report(matcher.found_by_ranks.pop(0), ())
        if matcher.blind:
            return
        for creation in list(matcher.differing_creations):
            group = next(iter(creation.ops.values())).call.group
            complete = len(creation.ops) == matcher.size
            if creation.broken and matcher.trusts(group) and (complete or not patient):
                matcher.differing_creations.remove(creation)
                self._report(wording.group_mismatch(creation), creation.ops.values())
        mismatches = sorted(matcher.mismatches, key=_precedence)
        matcher.mismatches.clear()
        for mismatch in mismatches:
            group = next(iter(mismatch.ops.values())).call.group
            partial = mismatch.meeting is not None and len(mismatch.ops) < len(group.members)
            if not matcher.trusts(group) or (patient and partial):
                matcher.mismatches.append(mismatch)
            elif any(op.timed and (op.raised or op.ended is None) for op in mismatch.ops.values()):
                self._held.append(mismatch)
            else:
                self._report_mismatch(mismatch)
        for mismatch in list(self._held):
            if all(op.ended is not None and not op.raised for op in mismatch.ops.values()):
                self._held.remove(mismatch)
                self._report_mismatch(mismatch)
        for stall in unanswered(matcher):
            if any(need.op.timed for need in stall.values()):
                self.foresee(stall)
            else:
                self._report_stall(stall)

    def stall(self, waiting: Collection[int], doubt: Doubt = Doubt.NONE) -> Stall:
        return find_stall(self.matcher, waiting, doubt)

    def convict(self, stall: Stall) -> None:
        """Report a stall whose ranks have been seen to have no other threads."""
        groups = {need.op.call.group for need in stall.values() if not need.op.accepted}
        for rank, state in enumerate(self.matcher.ranks):
            if any(op.call.group in groups for op in state.in_backend()):
                self.matcher.accept_all(rank)
        self.review(patient=False)
        self._report_stall(stall)
        self.stuck = any(finding.grade == "error" for finding in self.findings)

    def foresee(self, stall: Stall) -> None:
        """Keep a stall that will end in a timeout, to explain it should the test not expect it."""
        self._foreseen = stall

    def close(self) -> None:
        matcher = self.matcher
        self.review(patient=False)
        if matcher.blind:
            return
        uncaught = {op for rank in matcher.failures for op in matcher.ranks[rank].raised}
        crashed = any(not matcher.ranks[rank].raised for rank in matcher.failures)
        for mismatch in self._held:
            ops = mismatch.ops.values()
            if crashed or not uncaught.isdisjoint(ops) or not any(op.raised for op in ops):
                self._report_mismatch(mismatch)
        if matcher.failures and matcher.ranks[matcher.failures[0]].raised:
            if any(need.op in uncaught for need in self._foreseen.values()):
                self._report_stall(self._foreseen)
            else:
                self._report_stall({need.op.rank: need for need in self._abandoned(uncaught)})
        elif self._ended_without_error():
            self._report_stall(self._foreseen)
        self._report_flags()
        if all(state.finished and not state.may_still_call for state in matcher.ranks):
            for creation in matcher.creations.unfinished():
                ops = creation.ops.values()
                if not creation.broken and all(matcher.trusts(op.call.group) and not op.raised for op in ops):
                    self._report(wording.group_out_of_step(creation, matcher.size), ops)
                    break
        self.findings.sort(key=lambda finding: finding.grade != "error")

    def _report_flags(self) -> None:
        """Report what ranks found by themselves, once for each line."""
        by_line: dict[object, tuple[str, list[Op]]] = {}
        for code, op in self.matcher.flags:
            by_line.setdefault((code, op.call.site.lines[:1]), (code, []))[1].append(op)
        self.matcher.flags.clear()
        for code, ops in by_line.values():
            self._report(wording.flag(code, ops), ops)

    def _ended_without_error(self) -> bool:
        """Whether the stall given to `foresee` still held at the end, on a backend that may raise nothing.

        At a group's timeout, NCCL ends the process.
        """
        matcher, stall = self.matcher, self._foreseen
        first = matcher.failures[:1] or [rank for rank in stall if not matcher.ranks[rank].finished]
        needs = NeedFinder(matcher, Doubt.TIMEOUT)
        return any(rank in stall and stall[rank].op.call.group.backend != "gloo" for rank in first) and all(
            not need.op.raised and needs.of_op(need.op) for need in stall.values()
        )

    def _abandoned(self, ops: Collection[Op]) -> Iterator[Need]:
        """Those of `ops` that raised because a peer finished without making the matching call."""
        ranks = self.matcher.ranks
        needs = NeedFinder(self.matcher, Doubt.TIMEOUT)
        for op in sorted(ops, key=lambda op: op.rank):
            call = op.call
            if op.accepted:
                need = needs.of_op(op)
            elif call.op in POINT_TO_POINT and call.peer is not None and self.matcher.trusts(call.group):
                need = Need(op, frozenset({call.peer})) if op.cut_off else None
            else:
                need = None
            if need is not None:
                gone = frozenset(
                    rank for rank in need.ranks if ranks[rank].finished and not ranks[rank].errored
                )
                if gone and not any(ranks[rank].failed and not ranks[rank].raised for rank in need.ranks):
                    yield Need(op, gone)

    def _report_mismatch(self, mismatch: Mismatch) -> None:
        meeting = mismatch.meeting
        if meeting is not None and meeting.index >= meeting.order.limit:
            return
        code = compare.CODE_OF[mismatch.aspects[0]]
        if code == "argument-mismatch" and meeting is not None and meeting.mismatch == "operation":
            return
        # After one wrong collective, a group's later ones are likely to be out of step for the same reason.
        once = meeting.order if meeting is not None and meeting.mismatch else None
        if (
            once not in self._reported
            and self._report(wording.mismatch(mismatch, self.matcher), mismatch.ops.values())
            and once
        ):
            self._reported.add(once)

    def _report_stall(self, stall: Stall) -> None:
        explained = any(finding.grade == "error" for finding in self.findings)
        if stall and not explained and all(need.ranks for need in stall.values()):
            self._report(wording.stall(stall, self.matcher), [need.op for need in stall.values()])

    def _report(self, finding: Finding, ops: Collection[Op]) -> bool:
        if finding.code in self._ignore or finding.grade in self._ignore:
            return False
        key = (finding.code, frozenset(op.call.site.lines[:1] for op in ops) or finding)
        alike = sum(other.grade == finding.grade for other in self.findings)
        if key not in self._reported and alike < _MOST_SHOWN[finding.grade]:
            self._reported.add(key)
            if not self.findings or (finding.grade == "error" and not alike):
                self.blamed = list(ops)
            if finding.code in _DIVERGED:
                lines = (line for op in ops for line in op.call.site.lines)
                exits = early_exits.describe(lines, self._source_of)
                finding = replace(finding, details=(*finding.details, *exits))
            if finding.grade == "error" and ops:
                skips = wording.skipped_steps(finding, ops, self.matcher)
                finding = replace(finding, details=(*finding.details, *skips))
            self.findings.append(finding)
        return True


def _precedence(mismatch: Mismatch) -> tuple[int, int]:
    return mismatch.meeting.index if mismatch.meeting else 0, list(compare.CODE_OF).index(mismatch.aspects[0])
