"""Results as operation-by-column tables, for any kind of page."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from everyrank._tools.conform.cases import Grade, Graded
from everyrank._tools.conform.catalogue import DTYPES, NO_DTYPE, WAYS

SOME = "some"
MARKS = {
    Grade.SUPPORTED: "ok",
    Grade.NOT_RUN: "?",
    Grade.UNSUPPORTED: "no",
    Grade.HUNG: "HUNG",
    Grade.CRASHED: "CRASH",
    Grade.WRONG: "WRONG",
}
LEGEND = (
    f"ok: supported. no: unsupported, with a clean error. {SOME}: part of the cell is unsupported. "
    "?: not run. Blank: no such case. A cell shows the worst of its cases."
)
_SHORT = {
    "float32": "f32", "float64": "f64", "float16": "f16", "bfloat16": "bf16", "float8_e4m3fn": "f8",
    "complex64": "c64", "int64": "i64", "int32": "i32", "int16": "i16", "int8": "i8", "uint8": "u8",
    "transposed": "transp",
}  # fmt: skip


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


def tables(results: Sequence[Graded]) -> list[Table]:
    """Every case is in one cell of one of them."""
    cells: dict[str, dict[str, set[Grade]]] = defaultdict(lambda: defaultdict(set))
    for result in results:
        cells[result.case.operation][result.case.column or NO_DTYPE].add(result.grade)
    made = []
    for title, columns in (("By dtype", (*DTYPES, NO_DTYPE)), ("By way of calling, in float32", WAYS)):
        used = [column for column in columns if any(column in row for row in cells.values())]
        rows = [
            [operation, *(_mark(row[column]) if column in row else "" for column in used)]
            for operation, row in cells.items()
            if any(column in row for column in used)
        ]
        if rows:
            made.append(Table(title, ["operation", *(_SHORT.get(column, column) for column in used)], rows))
    return made


def _mark(grades: set[Grade]) -> str:
    worst = max(grades, key=list(Grade).index)
    return SOME if worst is Grade.UNSUPPORTED and Grade.SUPPORTED in grades else MARKS[worst]


def counts(results: Sequence[Graded]) -> dict[str, int]:
    found = Counter(result.grade for result in results)
    return {grade.value: found[grade] for grade in Grade}


def tally(results: Sequence[Graded]) -> str:
    shown = {
        grade: count for grade, count in counts(results).items() if count or grade != Grade.NOT_RUN.value
    }
    return f"{len(results):,} cases: " + ", ".join(f"{count:,} {grade}" for grade, count in shown.items())
