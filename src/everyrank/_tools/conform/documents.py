"""A finished run, and its JSON and Markdown forms."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from everyrank._core.model.engines import traits_of
from everyrank._tools.conform import tables
from everyrank._tools.conform.cases import FAULTS, Graded
from everyrank._tools.conform.gaps import GAP_GRADES, gap_line
from everyrank._tools.conform.selectors import Selection, selections
from everyrank._tools.conform.target import Target

FORMAT = 1


@dataclass(frozen=True)
class ConformanceRun:
    target: Target
    sizes: Sequence[int]
    torch: str
    implementation: str
    results: Sequence[Graded]
    seconds: float

    @cached_property
    def gaps(self) -> list[Selection]:
        return selections(self.results, GAP_GRADES)

    @property
    def title(self) -> str:
        spec, which = self.target.spec, f" ({self.implementation})" if self.implementation else ""
        sizes = ", ".join(map(str, self.sizes))
        real = traits_of(spec.engine).real_backends
        backend = spec.backend + which if real else f"the {spec.engine} engine's backend"
        return f"{backend} on {spec.shared or spec.device}, torch {self.torch}, ranks {sizes}"


def as_json(run: ConformanceRun) -> str:
    cases = [
        {"id": each.case.id, "operation": each.case.operation, "dtype": each.case.dtype or None}
        | {"ranks": each.case.size, "grade": each.grade.value, "detail": each.detail}
        | ({"script": run.target.script(each.case)} if each.grade in FAULTS else {})
        for each in run.results
    ]
    document = {
        "version": FORMAT,
        "backend": run.target.spec.backend,
        "implementation": run.implementation,
        "engine": run.target.spec.engine,
        "device": run.target.spec.device,
        **({"shared_gpus": shared.gpus} if (shared := run.target.spec.shared) else {}),
        "torch": run.torch,
        "ranks": list(run.sizes),
        "seconds": round(run.seconds, 1),
        "counts": tables.counts(run.results),
        "gaps": [gap_line(selection) for selection in run.gaps],
        "cases": cases,
    }
    return json.dumps(document, indent=1) + "\n"


def as_markdown(run: ConformanceRun) -> str:
    title = re.sub(r"[\\`*_\[\]<>&|#]", r"\\\g<0>", " ".join(run.title.split()))
    lines = [f"## {title}", "", f"{tables.tally(run.results)}.", "", tables.LEGEND]
    for table in tables.tables(run.results):
        rows = [
            [f"`{row[0]}`", *(f"**{mark}**" if mark.isupper() else mark for mark in row[1:])]
            for row in table.rows
        ]
        lines += ["", f"### {table.title}", "", *_grid(table.header, rows)]
    if run.gaps:
        rows = [
            [_cell(gap_line(gap)), str(len(gap.results)), _cell(gap.results[0].detail)] for gap in run.gaps
        ]
        lines += ["", "### Gaps", "", *_grid(["Gap", "Cases", "What the first case did"], rows)]
    if faults := [gap for gap in run.gaps if gap.grade in FAULTS]:
        scripts = [run.target.script(gap.results[0].case).splitlines() for gap in faults]
        lines += ["", "### Repeating the faults", "", "Each call runs one case alone, and raises.", ""]
        lines += ["```py", *scripts[0][:-1], *(script[-1] for script in scripts), "```"]
    return "\n".join(lines) + "\n"


def _grid(header: list[str], rows: list[list[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]


def _cell(text: str) -> str:
    """As code, so that nothing in a backend's message is markup."""
    return "`" + " ".join(text.replace("`", "'").replace("|", r"\|").split()) + "`"
