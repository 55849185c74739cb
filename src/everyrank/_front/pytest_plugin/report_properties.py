"""What we change in the report of any test that started ranks, marked or not."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple
from typing import TYPE_CHECKING, Any

import pytest

from everyrank._core.model.observed import Observed
from everyrank._core.model.variables import GPU_PROPERTIES, NOT_WITH

if TYPE_CHECKING:
    from everyrank._core.model.shared_hardware import Hardware

ADVICE = "everyrank-advice"
_COMPILER = "everyrank-virtual-compiler"
_MOST_IN_FULL = 10


def note_unchecked(item: pytest.Item, reason: str, report: pytest.TestReport | None = None) -> None:
    _add_property(item, ("everyrank", f"checking is off: {reason}"), report)


def note_advice(item: pytest.Item, finding: object, report: pytest.TestReport | None = None) -> None:
    _add_property(item, (ADVICE, str(finding)), report)


def note_observed(report: pytest.TestReport, observed: Observed) -> None:
    """As plain data, which pytest-xdist passes on."""
    if observed.ranks:
        vars(report).setdefault("everyrank_observed", []).append(astuple(observed))


def summarise_observed(reports: Iterable[object]) -> str:
    """Empty if no test started ranks that were checked."""
    worlds = [Observed(*one) for report in reports for one in getattr(report, "everyrank_observed", ())]
    return sum(worlds, Observed()).report() if worlds else ""


def note_hardware(item: pytest.Item, hardware: Hardware) -> None:
    """A test's own hardware takes the place of the run's."""
    from everyrank._core.model.virtual_hardware import VirtualHardware

    ours = {GPU_PROPERTIES[hardware.kind]: str(hardware)}
    if isinstance(hardware, VirtualHardware):
        ours[_COMPILER] = hardware.compiler
    item.user_properties[:] = [
        *(entry for entry in item.user_properties if entry[0] not in ours),
        *ours.items(),
    ]


def summarise_hardware(passed: Sequence[pytest.TestReport]) -> Iterator[str]:
    properties = {report.nodeid: dict(report.user_properties) for report in passed}
    for kind, name in GPU_PROPERTIES.items():
        if had := [one for one in properties.values() if name in one]:
            tests = "1 test" if len(had) == 1 else f"{len(had)} tests"
            line = f"everyrank: {tests} passed with {kind} GPUs, not with {NOT_WITH[kind]}."
            used = " or ".join(sorted({str(one[_COMPILER]) for one in had if _COMPILER in one}))
            yield f"{line} Any torch.compile used {used}." if used else line


def _add_property(item: pytest.Item, entry: tuple[str, str], report: pytest.TestReport | None) -> None:
    """JUnit takes properties from the teardown's report. `report` is one that is made already."""
    if entry not in item.user_properties:
        item.user_properties.append(entry)
        if report is not None:
            report.user_properties.append(entry)


def summarise_advice(reports: Iterable[object], terminalreporter: Any) -> None:
    """From the reports' properties, which pytest-xdist passes on."""
    tests: dict[str, dict[str, None]] = {}
    for report in reports:
        if isinstance(report, pytest.TestReport):
            for name, text in report.user_properties:
                if name == ADVICE:
                    tests.setdefault(str(text), {})[report.nodeid] = None
    if not tests:
        return
    terminalreporter.section("everyrank advice", yellow=True)
    for at, (text, (first, *others)) in enumerate(tests.items()):
        terminalreporter.write_line(first + (f" (and {len(others)} more)" if others else ""), bold=True)
        terminalreporter.write_line(f"{text}\n" if at < _MOST_IN_FULL else text.partition("\n")[0])
    terminalreporter.write_line("Advice fails a test only under --ranks-check all.")


def fail_despite_xfail(report: Any) -> None:
    """Call it in a wrapper outside pytest's own, which applies `xfail`."""
    report.outcome = "failed"
    vars(report).pop("wasxfail", None)
