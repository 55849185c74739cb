"""What a backend is known to lack, and how a run differs from that."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from textwrap import indent

from everyrank._core.model.errors import UsageError
from everyrank._tools.conform.cases import FAULTS, Case, Grade, Graded
from everyrank._tools.conform.selectors import Index, Selection, selections

GAP_GRADES = (*FAULTS, Grade.UNSUPPORTED)


@dataclass(frozen=True)
class Gap:
    text: str
    grades: frozenset[Grade]
    selector: str


def parse_gaps(texts: Iterable[str]) -> list[Gap]:
    if isinstance(texts, str):
        raise UsageError(f"gaps is a list of strings. Write gaps=[{texts!r}].")
    return [_parse(text) for text in texts]


def _parse(text: str) -> Gap:
    known = {grade.value: grade for grade in GAP_GRADES}
    head, _, selector = text.partition(":") if isinstance(text, str) else ("", "", "")
    names = [name.strip() for name in head.split("|")]
    if not selector.strip() or not all(name in known for name in names):
        raise UsageError(
            f"The gap {text!r} must be a grade, a colon and the words of its cases, such as "
            f"'unsupported: all_reduce int16'. The grades are {', '.join(known)}."
        )
    return Gap(text, frozenset(known[name] for name in names), selector.strip())


def gap_line(selection: Selection) -> str:
    return f"{selection.grade.value}: {selection.selector}"


def example(selection: Selection, script: Callable[[Case], str]) -> str:
    first, count = selection.results[0], len(selection.results)
    lines = [first.case.id + (f", and {count - 1} more:" if count > 1 else ":"), first.detail]
    if selection.grade in FAULTS:
        lines.append("Repeat with: " + "; ".join(filter(None, script(first.case).splitlines())))
    return "\n".join(lines)


def surprises(results: Sequence[Graded], gaps: Sequence[Gap], script: Callable[[Case], str]) -> list[str]:
    """How the results of one operation differ from the known gaps, in either direction."""
    index = Index(result.case for result in results)
    excused: set[Graded] = set()
    closed = []
    for gap in gaps:
        named = index.select(gap.selector)
        covered = [result for result in results if result.case in named and result.grade is not Grade.NOT_RUN]
        failing = [result for result in covered if result.grade in gap.grades]
        working = [result for result in covered if result.grade is Grade.SUPPORTED]
        excused.update(failing)
        # A clean error comes every time. A fault may depend on the data, or on a race.
        if working and (not failing or gap.grades == {Grade.UNSUPPORTED}):
            closed.append(
                f"Closed gap: {gap.text!r}\n    {len(working)} of its {len(covered)} cases here are "
                f"supported, such as {working[0].case.id!r}. Narrow it or remove it."
            )
    new = [
        f"New gap: {gap_line(selection)!r}\n{indent(example(selection, script), '    ')}"
        for selection in selections([result for result in results if result not in excused], GAP_GRADES)
    ]
    return new + closed
