"""Words a comparison: the first difference and its likely cause, then the rest in brief."""

from __future__ import annotations

import math
import os
import re
from collections import Counter, defaultdict

from everyrank._core.model.names import name_ranks
from everyrank._tools.parity.pieces import Phase
from everyrank._tools.parity.results import Agreement, Comparison, TensorResult

_ROWS = 6
_NOUNS = {
    Phase.START: "starting weights",
    Phase.FORWARD: "inputs and outputs",
    Phase.GRADIENT: "gradients",
    Phase.UPDATE: "updates",
    Phase.RECORD: "records",
}
_WEIGHTS_FIX = (
    "Build the whole model from one seed on every rank and then shard it, or load one checkpoint in both "
    "runs. If the ranks only name or cut it in another way, say how with names= or layouts=."
)
_DATA_FIX = (
    "In each step the ranks together must take the samples that one process takes, once each. "
    "Keep the global batch size, seed the sampler alike everywhere, and give each rank its own part."
)
_SCALER_FIX = (
    "A GradScaler skips a step whose gradients overflow, and a rank's are not those of the whole batch. "
    "Lower its init_scale for this comparison. If only some ranks skip, they must share what they find."
)
_RANDOM_FIX = (
    "Random numbers were drawn here, and ranks do not draw what one process does. "
    "Set dropout to 0 for this comparison, or draw for the whole batch from one seed "
    "and give each rank its part."
)


def explain(comparison: Comparison) -> str:
    differing = comparison.having(Agreement.DIFFERS)
    run = f"The run on {comparison.size} rank{'s' * (comparison.size > 1)}"
    ours, theirs = comparison.steps
    lines = [f"{run} skipped other steps than one process. {_SCALER_FIX}"] * comparison.skipped_unlike
    if differing and (ours == theirs or differing[0].piece.step < min(ours, theirs)):
        first = _leading(comparison)
        lines += _first(comparison, first, run)
        if others := [result for result in differing if result is not first]:
            lines += ["", f"{len(others)} more differ{'s' * (len(others) == 1)}:", *_table(others)]
    if ours != theirs:
        lines.append(
            f"{run} took {ours} optimizer steps, and the reference {theirs}. "
            "Give both the same global batch size."
        )
    if not lines:
        lines.append(f"{run} agrees with one process.")
    return "\n".join([*lines, *_summary(comparison)])


def _leading(comparison: Comparison) -> TensorResult:
    """The first difference, unless clipping has passed one gradient's error on to the rest."""
    first = comparison.having(Agreement.DIFFERS)[0]
    if first.piece.phase is not Phase.GRADIENT or first.factor is None or _is_whole(first.factor):
        return first
    gradients = [r for r in _alike(comparison, first) if r.error is not None]
    scaled = [r for r in gradients if r.factor and abs(r.factor - first.factor) <= r.tolerance]
    worst = max((r for r in gradients if r.agreement is Agreement.DIFFERS), key=lambda r: r.error or 0)
    stands_out = (worst.error or 0) > 1.5 * (first.error or 0) + worst.tolerance
    return worst if stands_out and first is gradients[0] and len(scaled) > len(gradients) / 2 else first


def _alike(comparison: Comparison, first: TensorResult) -> list[TensorResult]:
    return [
        r
        for r in comparison.results
        if (r.piece.phase, r.piece.step) == (first.piece.phase, first.piece.step)
    ]


def _is_whole(factor: float) -> bool:
    """Whether it is a count of ranks or micro-batches, or one over such a count."""
    ratio = max(abs(factor), 1 / abs(factor))
    return round(ratio) > 1 and math.isclose(ratio, round(ratio), rel_tol=0.02)


def suspect(comparison: Comparison) -> TensorResult:
    """The first difference, or just before it an output whose parts had yet to be added up."""
    found = first = _leading(comparison)
    if first.piece.phase is Phase.FORWARD and not first.piece.is_data:
        for earlier in reversed(comparison.results[: comparison.results.index(first)]):
            if earlier.summed_over:
                found = earlier
            elif earlier.agreement is Agreement.AGREES and earlier.piece.part.startswith("output"):
                break
    return found


def _first(comparison: Comparison, first: TensorResult, run: str) -> list[str]:
    piece, source = first.piece, suspect(comparison)
    module = source.piece.module or "the model"
    if kind := comparison.classes.get(source.piece.module):
        module += f" ({kind})" * (kind != module)
    causes = [first.cause]
    if piece.phase is Phase.START:
        headline, causes = (
            f"{run} started from different weights than one process.",
            [first.cause * bool(first.fact), _WEIGHTS_FIX],
        )
    elif piece.is_data:
        headline, causes = f"{run} saw different data than one process.", [_DATA_FIX]
    elif piece.phase is Phase.FORWARD and piece.after_draw and source is first:
        headline = f"{run} drew different dropout masks or noise than one process, in {module}."
        causes.append(_RANDOM_FIX)
    elif piece.phase is Phase.RECORD:
        headline = f"{run} first differs from one process in a recorded value."
    else:
        is_input = source.piece.phase is Phase.FORWARD and source.piece.part.startswith("input")
        headline = f"{run} first differs from one process {'before' if is_input else 'in'} {module}."
        causes += _advice(comparison, first, source)
    line = source.piece.line.removeprefix(os.getcwd() + os.sep)
    return [
        headline,
        f"  step {piece.step}, {piece.phase.value}: {piece.name}",
        *([f"  {'recorded' if piece.phase is Phase.RECORD else 'called'} at {line}"] if line else []),
        f"  {_measure(first)}",
        *filter(None, causes),
    ]


def _advice(comparison: Comparison, first: TensorResult, source: TensorResult) -> list[str]:
    phase = first.piece.phase
    if first is not (earliest := comparison.having(Agreement.DIFFERS)[0]):
        return [f"Most others are {earliest.factor:.4g} times the reference's, as clipping would leave them."]
    if source is not first:
        return [
            f"{source.piece.name} is right only as a sum over {name_ranks(source.summed_over)}. "
            "Is the all_reduce after it missing, or wrong?"
        ]
    if phase is Phase.UPDATE:
        if first.piece.is_buffer:
            return ["Is this buffer computed from a rank's own samples, or never synchronised?"]
        return [
            "No gradient differed. Check the learning rate, the optimizer's state, and other writes to it."
        ]
    if (
        phase is Phase.FORWARD
        and re.fullmatch(r"BatchNorm\dd", comparison.classes.get(first.piece.module, ""))
        and first.piece.part == "output"
    ):
        return ["It normalises by each rank's own samples. Use SyncBatchNorm, or eval() for this comparison."]
    alike = _alike(comparison, first)
    agreed = [r for r in alike[: alike.index(first)] if r.agreement is Agreement.AGREES]
    advice = []
    if first.factor is not None:
        factors = [r.factor for r in alike if r.agreement is not Agreement.UNMATCHED]
        if len(factors) > 1 and all(f and math.isclose(f, first.factor, rel_tol=0.05) for f in factors):
            advice.append("So is every gradient of this step.")
        if _is_whole(first.factor):
            advice.append(
                "Is there a sum where a mean belongs, over ranks or micro-batches, or a sum made twice?"
                if first.factor > 1
                else "Is a mean taken twice, or where a sum belongs, or a gather made without autograd?"
            )
        elif advice:
            advice.append(
                "Is the loss divided by a rank's own count, or the gradient clipped by a shard's norm?"
            )
    if agreed:
        last = agreed[-1].piece.name
        advice.append(f"The last {'gradient ' * (phase is Phase.GRADIENT)}to agree before it was {last}.")
    elif phase is Phase.GRADIENT and not advice and not first.cause:
        advice.append(
            "It is the first of the backward pass, so check the loss, its targets and the reduction."
        )
    return [" ".join(advice)]


def _percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%" if fraction < 10 else f"{fraction:.3g} times its size"


def _measure(result: TensorResult) -> str:
    who = f"{name_ranks(result.ranks)}: " if result.ranks else ""
    if result.fact or result.error is None:
        return who + result.fact
    if not result.tolerance:
        return f"{who}off by {_percent(result.error)}, where it should be exact"
    # An error within the tolerance has failed as a constant factor, which is allowed half as much.
    allowed = result.tolerance / (2 if result.error <= result.tolerance else 1)
    return f"{who}off by {_percent(result.error)}, where rounding explains {_percent(allowed)}"


def _table(results: list[TensorResult]) -> list[str]:
    """The first few, and the first of each later phase."""
    firsts = {result.piece.phase: result for result in reversed(results)}.values()
    shown = [r for at, r in enumerate(results) if at < _ROWS - 2 or any(r is first for first in firsts)]
    width = max(len(result.piece.name) for result in shown)
    return [
        f"  step {r.piece.step}  {r.piece.phase.value:8}  {r.piece.name:{width}}  {_measure(r)}"
        for r in shown
    ]


def _summary(comparison: Comparison) -> list[str]:
    compared = [result for result in comparison.results if result.agreement is not Agreement.UNMATCHED]
    counts = Counter(result.piece.phase for result in compared)
    kinds = ", ".join(f"{noun} {counts[phase]}" for phase, noun in _NOUNS.items() if counts[phase])
    lines = [f"Compared {len(compared)} tensors ({kinds})."]
    if tolerances := sorted(r.tolerance for r in compared if r.piece.phase is Phase.GRADIENT):
        lines[0] += (
            f" Half of the gradients were held to {100 * tolerances[len(tolerances) // 2]:.2g}% or less."
        )
    unmatched: dict[str, dict[str, None]] = defaultdict(dict)
    for result in comparison.having(Agreement.UNMATCHED):
        unmatched[result.fact][result.piece.label] = None
    if unmatched:
        lines.append(f"Could not match {len(comparison.results) - len(compared)}:")
    for fact, names in unmatched.items():
        more = f" and {len(names) - _ROWS} more" * (len(names) > _ROWS)
        lines.append(f"  {', '.join(list(names)[:_ROWS])}{more}: {fact}")
    return lines
