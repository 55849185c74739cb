"""A triage as Markdown and as JSON. Nothing here decides anything."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from everyrank._tools.ci.causes import is_report
from everyrank._tools.ci.triage import Failure, FailureKind, Triage

VERSION = 1

# GitHub drops a summary of more than 1 MiB.
_GROUPS, _TESTS, _WIDTH = 25, 8, 300
_DETAIL_LINES = 12
_TITLES = {
    FailureKind.NEW: "New failures",
    FailureKind.BROKEN: "Already broken on the base",
    FailureKind.FLAKY: "Flaky",
    FailureKind.INFRASTRUCTURE: "Infrastructure",
}


def _groups(triage: Triage, kind: FailureKind) -> list[list[Failure]]:
    """By cause, largest first."""
    groups: dict[str, list[Failure]] = {}
    for failure in triage.failures:
        if failure.kind is kind:
            groups.setdefault(failure.cause.key if failure.cause else "", []).append(failure)
    return sorted(groups.values(), key=len, reverse=True)


def _counts(triage: Triage) -> dict[str, int]:
    kinds = [failure.kind for failure in triage.failures]
    counts = {kind.value: kinds.count(kind) for kind in FailureKind}
    return {**counts, "missing": len(triage.gaps), "passed": triage.passed, "skipped": triage.skipped}


def to_json(triage: Triage) -> dict[str, Any]:
    return {
        "version": VERSION,
        "ok": not triage.blocks,
        "counts": _counts(triage),
        **{kind.value: [_group_json(group) for group in _groups(triage, kind)] for kind in FailureKind},
        "missing": [{"message": gap.message, "tests": gap.tests} for gap in triage.gaps],
        "notes": triage.notes,
    }


def _group_json(group: Sequence[Failure]) -> dict[str, Any]:
    cause = group[0].cause
    return {
        "cause": cause and cause.key,
        "example": cause and cause.headline,
        "trouble": (cause and cause.infrastructure) or None,
        "tests": [{"test": one.test, "job": one.job, "why": one.why} for one in group],
    }


def to_markdown(triage: Triage) -> str:
    counts = _counts(triage)
    reasons = []
    if counts["new"]:
        reasons.append(_count(counts["new"], "new failure"))
    if triage.gaps:
        reasons.append("results are missing")
    lines = [
        f"## {'Failed: ' + ', and '.join(reasons) if reasons else 'No new failures'}",
        "",
        "| " + " | ".join(name.capitalize() for name in counts) + " |",
        "|" + " ---: |" * len(counts),
        "| " + " | ".join(map(str, counts.values())) + " |",
    ]
    if triage.gaps:
        lines += ["", "### Infrastructure: missing results", ""]
        for gap in triage.gaps[:_GROUPS]:
            lines += [f"- {_plain(gap.message)}", *(f"  - {_code(test)}" for test in gap.tests[:_TESTS])]
            lines += _more(gap.tests, _TESTS, "  ")
        lines += _more(triage.gaps, _GROUPS)
    for kind, title in _TITLES.items():
        if groups := _groups(triage, kind):
            lines += ["", f"### {title}", ""]
            lines += [line for group in groups[:_GROUPS] for line in _group(group)]
            lines += _more(groups, _GROUPS)
    if triage.notes:
        lines += ["", "### Notes", "", *(f"- {_plain(note)}" for note in triage.notes[:_GROUPS])]
    return "\n".join(lines) + "\n"


def _group(group: Sequence[Failure]) -> Iterator[str]:
    cause = group[0].cause
    headline = _code(cause.headline) if cause else "the failed attempts left no text"
    trouble = f" ({cause.infrastructure})" if cause and cause.infrastructure else ""
    yield f"- **{_count(len(group), 'test')}**{trouble}: {headline}"
    for one in group[:_TESTS]:
        where = f" in {_code(one.job)}" if one.job else ""
        why = f": {_plain(one.why)}" if one.why else ""
        yield f"  - {_code(one.test)}{where}{why}"
    yield from _more(group, _TESTS, "  ")
    if cause and group[0].kind is FailureKind.NEW and (details := _details(cause.text)):
        # With a bar in front, no line can end the block or be taken for a runner's "::" command.
        yield from ("", "  ```text", *(f"  | {line}".rstrip() for line in details), "  ```", "")


def _details(text: str) -> list[str]:
    lines = [line for line in text.splitlines() if line.strip()]
    shown = lines[1 : _DETAIL_LINES + 1] if is_report(text) else lines[-_DETAIL_LINES:]
    return [_one_line(line) for line in shown] if len(lines) > 1 else []


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def _more(entries: Sequence[object], shown: int, indent: str = "") -> list[str]:
    hidden = len(entries) - shown
    return [f"{indent}- and {hidden} more (`--json` lists all)"] if hidden > 0 else []


def _one_line(text: str) -> str:
    clipped = text if len(text) <= _WIDTH else text[:_WIDTH] + "..."
    return "".join(char if char.isprintable() else " " for char in clipped)


def _code(text: str) -> str:
    text = _one_line(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"


def _plain(text: str) -> str:
    """An underscore inside a word, as in most names of tests, means nothing to Markdown."""
    text = "".join(char if char.isprintable() else " " for char in text[: 4 * _WIDTH])
    return re.sub(r"[\\`*\[\]<>&|~$#@]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
