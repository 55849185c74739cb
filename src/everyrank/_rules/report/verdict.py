"""The failure report: from cause to detail, with equal failures once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence

from everyrank._core.model.names import name_ranks
from everyrank._core.model.outcomes import Outcome, Stage, Status, Verdict

_WHERE = {
    Stage.IMPORT: " while importing",
    Stage.RENDEZVOUS: " while joining the group",
    Stage.SETUP: " in set-up",
    Stage.CALL: "",
    Stage.TEARDOWN: " in teardown",
    Stage.DESTROY: " while destroying the group",
}
_MOST_IN_FULL = 4
_MOST_LINES = 4


def grouped(outcomes: Iterable[Outcome], key: Callable[[Outcome], Hashable]) -> list[list[Outcome]]:
    groups: dict[Hashable, list[Outcome]] = {}
    for outcome in outcomes:
        groups.setdefault(key(outcome), []).append(outcome)
    return list(groups.values())


def who(outcomes: Iterable[Outcome]) -> str:
    return name_ranks(outcome.rank for outcome in outcomes)


def render(verdict: Verdict, repeat: str | None = None, *, bystanders: bool = True) -> str:
    """The first line stands on its own."""
    blocks = [
        str(finding) for finding in sorted(verdict.findings, key=lambda finding: finding.grade != "error")
    ]
    failures = grouped(verdict.causes, lambda o: (o.status, o.stage, o.origin or (o.summary, o.details)))
    described = [_describe(group, len(verdict.outcomes)) for group in failures[:_MOST_IN_FULL]]
    rest = failures[_MOST_IN_FULL:]
    if rest:
        described.append("\n".join(_shortened([_headline(group, len(verdict.outcomes)) for group in rest])))
    # A warning that did not fail the test comes after what did.
    leading = not verdict.causes or verdict.causes[0].status is not verdict.status or _has_error(verdict)
    blocks = blocks + described if leading else described + blocks
    blocks += [f"Advice: {finding}" for finding in verdict.advice]
    closing = [
        *verdict.notes,
        *(_bystanders(verdict) if bystanders else ()),
        *([f"Repeat with: {repeat}"] if repeat else []),
    ]
    return "\n\n".join(block for block in (*blocks, "\n".join(closing)) if block)


def skip_reason(verdict: Verdict) -> str:
    reasons = [f"{same[0].summary} ({who(same)})" for same in grouped(verdict.causes, lambda o: o.summary)]
    if stopped := [o for o in verdict.outcomes if o.status is Status.STOPPED and o.stage is Stage.CALL]:
        reasons.append(f"{who(stopped)} did not finish")
    return "; ".join(reasons)


def _has_error(verdict: Verdict) -> bool:
    return any(finding.grade == "error" for finding in verdict.findings)


def _headline(group: Sequence[Outcome], size: int) -> str:
    first = group[0]
    subject = f"{who(group).capitalize()} of {size}"
    if first.status is Status.FAILED:
        return f"{subject} failed{_WHERE[first.stage]}: {first.summary}"
    ending = (
        " before the test had finished"
        if first.status is Status.CRASHED and first.stage is Stage.CALL
        else ""
    )
    return f"{subject} {_agreeing(first.summary, group)}{_WHERE[first.stage]}{ending}."


def _agreeing(phrase: str, group: Sequence[Outcome]) -> str:
    return f"were {phrase[4:]}" if len(group) > 1 and phrase.startswith("was ") else phrase


def _describe(group: Sequence[Outcome], size: int) -> str:
    first, *others = grouped(group, lambda outcome: outcome.summary)
    lines = [_headline(group, size)]
    if others:
        lines[0] += f"  (on {who(first)})"
        lines += _shortened([f"  {who(same)}: {same[0].summary}" for same in others])
    if "default process group twice" in first[0].summary:
        lines.append(
            "The group is ready when a test starts. To make it yourself, give the marker init=False."
        )
    if first[0].details:
        lines += ["", first[0].details.strip("\n")]
    return "\n".join(lines)


def _shortened(lines: list[str]) -> list[str]:
    if len(lines) <= _MOST_LINES + 1:
        return lines
    return [*lines[:_MOST_LINES], f"  ... and {len(lines) - _MOST_LINES} more"]


def _bystanders(verdict: Verdict) -> list[str]:
    blamed = {cause.rank for cause in verdict.causes}
    others = (outcome for outcome in verdict.outcomes if outcome.rank not in blamed)
    parts = []
    for same in grouped(others, lambda outcome: (outcome.status, outcome.summary)):
        phrase = {Status.PASSED: "finished", Status.SKIPPED: "skipped"}.get(same[0].status, same[0].summary)
        parts.append(f"{who(same)} {_agreeing(phrase, same)}")
    line = "; ".join(parts)
    return [f"{line[0].upper()}{line[1:]}."] if line else []
