"""Words a prediction: the verdict, the fullest ranks, their collectives, and what it all rests on."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

from everyrank._core.model.names import counted, name_ranks
from everyrank._core.model.outcomes import Status
from everyrank._rules.report.verdict import render as render_failure
from everyrank._rules.report.verdict import skip_reason
from everyrank._tools.fit.prediction import Prediction, RankClass
from everyrank._tools.fit.records import Guess, Moment, Record

_MOST_CLASSES, _MOST_MODULES, _MOST_GUESSES = 2, 6, 12
_PHASES = {"forward": "the forward pass", "backward": "the backward pass", "optimizer": "the optimizer"}
_PARTS = {"context": "CUDA's context", "nccl": "NCCL's buffers"}
_ERROR = 0.05
"""Of the reserved memory, against a card's records."""


def size(nbytes: float) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if abs(nbytes) >= 1 << shift:
            return f"{nbytes / (1 << shift):,.{2 if shift == 30 else 1}f} {unit}"
    return f"{nbytes:.0f} B"


def ranks(numbers: Sequence[int]) -> str:
    """A strided group is too long to list."""
    text, steps = name_ranks(numbers), {b - a for a, b in pairwise(numbers)}
    if len(numbers) > 4 and len(steps) == 1 and steps != {1}:
        return f"ranks {numbers[0]}, {numbers[1]}, ..., {numbers[-1]}"
    return text if len(text) < 60 else f"{text[:50].rpartition(',')[0]}, ... ({len(numbers)} in all)"


def render(prediction: Prediction) -> str:
    blocks = [headline(prediction)]
    if prediction.answer in ("hangs", "unknown"):
        blocks += [failure(prediction)]
    else:
        classes = prediction.classes
        blocks += [_describe(each) for each in classes[:_MOST_CLASSES]]
        blocks += ["\n".join(map(summary, classes[_MOST_CLASSES:])), _collectives(classes[0].record)]
    blocks += [_guesses(prediction), "\n".join(notes(prediction))]
    return "\n\n".join(filter(None, blocks))


def headline(prediction: Prediction) -> str:
    if prediction.answer == "hangs":
        return "The ranks would hang."
    if prediction.answer == "unknown":
        return f"Could not tell whether it fits: {prediction.doubt or 'the run did not pass.'}"
    fullest, hardware = prediction.classes[0], prediction.hardware
    card = f"of {size(hardware.capacity)}" + ("" if hardware.memory else f" ({hardware.card.model})")
    if fullest.room >= 0:
        least = "at least " if fullest.record.is_unfused else ""
        where = "on the fullest GPU" if prediction.cast.size > 1 else "on a GPU"
        close = fullest.record.allowance and fullest.room < _ERROR * fullest.memory.reserved
        caveat = f" That is within the prediction's error of {_ERROR:.0%}, so it may not." if close else ""
        return f"It fits, with {least}{size(fullest.room)} to spare {where} {card}.{caveat}"
    over = sorted(rank for each in prediction.classes if each.room < 0 for rank in each.ranks)
    differ = fullest.record.is_unfused or sum(each.room < 0 for each in prediction.classes) > 1
    verb = "needs" if len(over) == 1 else "need"
    excess = f"{'up to ' * differ}{size(-fullest.room)}"
    return f"It does not fit: {ranks(over)} {verb} {excess} more than a GPU {card}."


def failure(prediction: Prediction) -> str:
    verdict = prediction.verdict
    if prediction.doubt or verdict.status is Status.PASSED:
        return ""
    return f"Skipped: {skip_reason(verdict)}" if verdict.status is Status.SKIPPED else render_failure(verdict)


def moment(at: Moment) -> str:
    step = f"step {at.step}" if at.step else "the set-up"
    parts = [f"{_PHASES[at.phase]} of {step}" if at.phase in _PHASES else step]
    parts += [f"at {at.line}"] if at.line else []
    parts += [f"in {at.module}"] if at.module else []
    return ", ".join(parts)


def largest_modules(by_module: dict[str, int]) -> list[tuple[str, int]]:
    """Numbered layers count together, each with its direct parts."""
    rolled: Counter[str] = Counter()
    for path, nbytes in by_module.items():
        words = re.sub(r"(?<![^.])\d+(?![^.])", "*", path).split(".")
        kept = words[: words.index("*") + 2] if "*" in words else words[:3]
        rolled[path if kept == ["*"] else ".".join(kept)] += nbytes
    return rolled.most_common(_MOST_MODULES)


def collectives(record: Record) -> list[tuple[str, str, str, int, int]]:
    """Steps, group, operation, calls and bytes. Steps that are alike share their rows."""
    by_step = defaultdict(list)
    for transfer, calls in record.calls.items():
        if len(transfer.members) > 1:
            by_step[transfer.step].append((transfer.members, transfer.op, calls, record.nbytes[transfer]))
    alike = defaultdict(list)
    for step, rows in sorted(by_step.items()):
        alike[step > 0, tuple(sorted(rows))].append(step)
    return [
        (
            name_ranks(steps).replace("rank", "step") if is_step else "set-up",
            ranks(members),
            op,
            calls,
            nbytes,
        )
        for (is_step, rows), steps in alike.items()
        for members, op, calls, nbytes in rows
    ]


def guesses(prediction: Prediction) -> list[Guess]:
    return list(dict.fromkeys(guess for record in prediction.records.values() for guess in record.guesses))


def notes(prediction: Prediction) -> list[str]:
    cast, records, found = prediction.cast, prediction.records.values(), []
    if prediction.answer in ("fits", "does not fit"):
        found += _bounds(prediction)
        steps = max(record.steps for record in records)
        if steps < 2:
            found.append(
                f"{'Only one' if steps else 'No'} optimizer step ran. "
                "Training needs most memory from its second step, when the optimizer's state exists."
            )
    if not cast.is_whole:
        found.append(
            f"Of {cast.size} ranks, only {name_ranks(cast.running)} ran. The others were taken to do as "
            "their neighbours did, and were not checked. To run more, use --run-ranks."
        )
    elif cast.size > 1:
        found.append(f"All {cast.size} ranks ran.")
    if unchecked := prediction.verdict.unchecked:
        found.append(f"The collectives were not checked: {unchecked}.")
    if any(record.has_diverted for record in records):
        found.append("The files that the program wrote were not kept.")
    return found


def _bounds(prediction: Prediction) -> list[str]:
    fullest, found = prediction.classes[0], []
    if parts := [f"{size(nbytes)} for {_PARTS[part]}" for part, nbytes in fullest.record.allowance.items()]:
        found.append(f"Beside what torch reserves, this allows {' and '.join(parts)}, as an estimate.")
    else:
        found.append("So small a GPU is taken as a budget for torch: nothing is allowed for CUDA or NCCL.")
    if len(sharing := prediction.sharing(fullest.record)) > 1:
        found.append(
            f"{name_ranks(each.rank for each in sharing).capitalize()} use one GPU, and count together."
        )
    if visitors := prediction.visitors(fullest.record):
        most = max((visit for _, visit in visitors), key=lambda visit: visit.reserved)
        found.append(
            f"This counts {size(sum(visit.reserved for _, visit in visitors))} that "
            f"{name_ranks(other.rank for other, _ in visitors)} put on rank {fullest.record.rank}'s GPU, in "
            f"{moment(most.moment)}. Does a call lack its device or its map_location?"
        )
    if growth := fullest.memory.growth:
        found.append(f"Every step keeps {size(growth.nbytes)} more, made at {growth.line}.")
    if fullest.memory.limit < prediction.hardware.capacity:
        found.append(f"The program limits itself to {size(fullest.memory.limit)}.")
    if fullest.room >= 0 and fullest.memory.flushes:
        found.append(
            f"The allocator ran out and emptied its cache {counted(fullest.memory.flushes, 'time')}, "
            "which slows a real run."
        )
    if any(record.is_unfused for record in prediction.records.values()):
        found.append(
            "These figures are an upper bound: torch.compile ran without the fusion that saves memory."
        )
    return found


def summary(each: RankClass) -> str:
    memory = each.memory
    room = f"{size(each.room)} to spare" if each.room >= 0 else f"{size(-each.room)} too much"
    figures = f"{size(memory.allocated)} allocated, {size(memory.reserved)} reserved, {room}"
    return f"{ranks(each.ranks).capitalize()}: {figures}"


def _describe(each: RankClass) -> str:
    memory = each.memory
    kinds = [(kind, nbytes) for kind, nbytes in memory.by_kind.items() if nbytes]
    columns = [
        _table([(name, size(n)) for name, n in rows], 1)
        for rows in (kinds, largest_modules(memory.by_module))
    ]
    width = len(columns[0][0])
    lines = [
        f"    {''.join(columns[0][at : at + 1]):{width}}      {''.join(columns[1][at : at + 1])}".rstrip()
        for at in range(max(map(len, columns)))
    ]
    peak = f"  The peak is in {moment(memory.moment)}. Alive then, by kind and by module:"
    return "\n".join([summary(each), peak, *lines])


def _collectives(record: Record) -> str:
    rows, last = [], ("", "")
    for steps, group, op, calls, nbytes in collectives(record):
        shown = "" if steps == last[0] else steps, "" if (steps, group) == last else group
        rows.append((*shown, op, counted(calls, "call"), size(nbytes)))
        last = steps, group
    title = f"Collectives of rank {record.rank}, in each step:"
    return "\n".join([title, *(f"  {line}" for line in _table(rows, 3))]) if rows else ""


def _guesses(prediction: Prediction) -> str:
    lines = [f"  {guess.line}: {guess.why}" for guess in guesses(prediction)]
    if len(lines) > _MOST_GUESSES + 1:
        lines[_MOST_GUESSES:] = [f"  ... and {len(lines) - _MOST_GUESSES} more, which --json lists"]
    title = "These lines read values that were not computed. If one decides something, a real run may differ:"
    return "\n".join([title, *lines]) if lines else ""


def _table(rows: Sequence[Sequence[str]], words: int) -> list[str]:
    """The columns after the first `words` hold numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(widths[at]) if at < words else cell.rjust(widths[at]) for at, cell in enumerate(row)
        )
        for row in rows
    ]
