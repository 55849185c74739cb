"""The pieces of a report: a call, its line, and a table in which equal ranks appear once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from everyrank._core.model.names import name_ranks
from everyrank._rules.checker.calls import GATE, Call, Group, Site
from everyrank._rules.checker.group_creation import is_hashed
from everyrank._rules.checker.state import Op

_MOST_ROWS = 8
_PEER = {"broadcast": "src", "scatter": "src", "recv": "src", "reduce": "dst", "gather": "dst", "send": "dst"}


class Row(NamedTuple):
    rank: int
    what: str
    site: Site = Site()
    note: str = ""


def ranks(numbers: Iterable[int]) -> str:
    """As `name_ranks`, and short even for every other rank of a thousand."""
    ordered = sorted(set(numbers))
    parts = name_ranks(ordered).split(", ")
    return (
        ", ".join(parts) if len(parts) <= 5 else f"{', '.join(parts[:3])}, ... {parts[-1]} ({len(ordered)})"
    )


def verb(numbers: Sequence[int] | frozenset[int] | set[int], one: str, several: str) -> str:
    return f"{ranks(numbers)} {one if len(numbers) == 1 else several}"


def group(of: Group) -> str:
    """Several groups may have the same members, so it takes torch's name for it too."""
    return "the default group" if of.default else f"group {of.name[:6]} ({ranks(of.members)})"


def numbers(values: Sequence[int]) -> str:
    shown = values if len(values) <= 8 else [*values[:6], "...", values[-1]]
    return f"[{', '.join(map(str, shown))}]"


def call(of: Call, *, inner: bool = False) -> str:
    """The call as its author wrote it. `inner` shows the tensors even if torch made them out of objects."""
    name = of.site.api or of.op
    if of.group.epoch == GATE:
        return "the end of set-up"
    if of.op == "new_group":
        local = ", use_local_synchronization=True" if is_hashed(of.group.name) else ""
        return f"new_group({numbers(of.group.members)}{local})"
    arguments = []
    if of.dtype and (inner or "object" not in name):
        arguments += [f"{of.dtype}{numbers(shape)}" for shape in of.shapes[:2]]
        if len(of.shapes) > 2:
            arguments.append(f"{len(of.shapes) - 2} more")
    if of.strides:
        arguments.append(f"strides={numbers(of.strides)}")
    if of.reduce and (inner or of.reduce != "SUM"):
        arguments.append(f"op={of.reduce}")
    if of.op in _PEER:
        arguments.append(f"{_PEER[of.op]}={'any' if of.peer is None else of.peer}")
    if of.tag:
        arguments.append(f"tag={of.tag}")
    if inner and of.sends:
        times = len(of.group.members) // len(of.sends)
        arguments.append(f"sends={numbers(of.sends * times)}, receives={numbers(of.receives * times)}")
    elif inner and len(of.counts) > len(of.shapes):
        arguments.append(f"sizes={numbers(of.counts)}")
    return f"{name}({', '.join(arguments)})"


def call_in_group(of: Call) -> str:
    plain = of.group.default or of.op == "new_group" or of.group.epoch == GATE
    return call(of) if plain else f"{call(of)} on {group(of.group)}"


def place(site: Site) -> str:
    inside = f"   (inside {site.via})" if site.via else ""
    return f"{site.lines[0] if site.lines else ''}{inside}".strip()


def outcome(op: Op) -> str:
    if op.raised:
        return "raised"
    if op.ended is not None:
        return "completed"
    return "no wait was seen" if op.released else "not seen to end"


def row(op: Op, *, inner: bool = False) -> Row:
    return Row(op.rank, call(op.call, inner=inner), op.call.site)


def table(rows: Iterable[Row], *, keep: Iterable[int] = ()) -> list[str]:
    """Aligned lines. Where there are too many, those of the ranks in `keep` and of lone ranks stay."""
    merged: dict[tuple[str, Site, str], list[int]] = {}
    for each in sorted(rows, key=lambda each: each.rank):
        merged.setdefault((each.what, each.site, each.note), []).append(each.rank)
    shown, kept = list(merged), set(keep)
    if len(shown) > _MOST_ROWS:
        # Ranks that differ only in their peer or their size tell less than one that is on another line.
        firsts = {key[1]: key for key in reversed(shown)}.values()
        chosen = sorted(shown, key=lambda key: (kept.isdisjoint(merged[key]), key not in firsts))
        shown = [key for key in shown if key in chosen[: _MOST_ROWS - 2]]
    who_width = max(len(ranks(merged[key])) for key in shown)
    what_width = max((len(what) for what, site, _ in shown if place(site)), default=0)
    lines = []
    for key in shown:
        what, site, note = key
        lines.append(f"  {ranks(merged[key]):{who_width}}  {what:{what_width}}   {place(site)}".rstrip())
        below = [note] if note else []
        if site.lines[1:] and len(shown) <= _MOST_ROWS // 2:
            below.append("called from " + ", from ".join(map(str, site.lines[1:])))
        if site.handling:
            below.append(f"while handling {site.handling}")
        lines += [f"  {'':{who_width}}    {text}" for text in below]
    if rest := [rank for key, numbers in merged.items() if key not in shown for rank in numbers]:
        lines.append(f"  and {len(merged) - len(shown)} more like these, on {ranks(rest)}")
    return lines
