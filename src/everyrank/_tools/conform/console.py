"""A run as the terminal shows it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from textwrap import indent

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from everyrank._tools.conform import tables
from everyrank._tools.conform.cases import FAULTS, Case, Grade
from everyrank._tools.conform.documents import ConformanceRun
from everyrank._tools.conform.gaps import example, gap_line

_STYLES = {
    tables.MARKS[Grade.SUPPORTED]: "green",
    tables.MARKS[Grade.UNSUPPORTED]: "dim",
    tables.SOME: "yellow",
    **{tables.MARKS[grade]: "bold red" for grade in FAULTS},
}


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[Case], None]]:
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    # Drawing from a thread of its own would make this process unsafe to fork.
    bar = Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    )
    with bar:
        task = bar.add_task("starting the ranks", total=total)
        drawn = 0.0

        def advance(case: Case) -> None:
            nonlocal drawn
            due = bar.get_time() - drawn > 0.1
            drawn = bar.get_time() if due else drawn
            bar.update(task, advance=1, description=f"{case.size} ranks: {case.operation}", refresh=due)

        yield advance


def show(run: ConformanceRun) -> None:
    # Lines are never broken or cut, so that a gap or a script can be copied whole.
    console = Console(soft_wrap=True, markup=False, highlight=False, emoji=False)
    console.print(run.title, style="bold")
    for table in tables.tables(run.results):
        console.print(f"\n{table.title}", style="bold")
        widths = [max(map(len, column)) for column in zip(table.header, *table.rows, strict=True)]
        for row in (table.header, *table.rows):
            line = Text(" ").join(
                Text(cell.ljust(width), _STYLES.get(cell, ""))
                for cell, width in zip(row, widths, strict=True)
            )
            line.rstrip()
            console.print(line)
    console.print(f"\n{tables.LEGEND}")
    # The faults come last, where they are seen.
    for gap in sorted(run.gaps, key=lambda gap: gap.grade in FAULTS):
        console.print(f"\n{gap_line(gap)}", style="bold red" if gap.grade in FAULTS else "bold")
        console.print(indent(example(gap, run.target.script), "    "))
    console.print(f"\n{tables.tally(run.results)}, in {run.seconds:.1f} s.", style="bold")
