"""Words a comparison: the first difference and its likely cause, then the rest in brief."""

from __future__ import annotations

import math
import os
import re
from collections import Counter, defaultdict

from everyrank._core.model.names import name_ranks
from everyrank._rank.assertions.hints import count_ranks, question
from everyrank._tools.parity.pieces import OF_GRADIENTS, Phase, Piece
from everyrank._tools.parity.results import Agreement, Comparison, TensorResult

_ROWS = 6
_NOUNS = {
    Phase.START: "starting weights",
    Phase.FORWARD: "inputs and outputs",
    Phase.GRADIENT: "gradients",
    Phase.CLIPPED: "clipped gradients",
    Phase.TERM: "raw gradients",
    Phase.BACKWARD: "gradients of activations",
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
_OUR_FAULT = (
    "everyrank failed to capture or compare some tensors, so there is no verdict. "
    "This is a fault in everyrank and not in your program. Please report it, with this traceback:"
)
_RANDOM_FIX = (
    "Random numbers were drawn here, and ranks do not draw what one process does. "
    "Set dropout to 0 for this comparison, or draw for the whole batch from one seed "
    "and give each rank its part."
)


def explain(comparison: Comparison) -> str:
    differing = comparison.having(Agreement.DIFFERS)
    run = f"The run on {count_ranks(comparison.size)}"
    if comparison.faults:
        return "\n".join([_OUR_FAULT, "", comparison.faults[0], *_summary(comparison)])
    ours, theirs = comparison.steps
    lines = (
        [f"{run} skipped other steps than {comparison.reference}. {_SCALER_FIX}"]
        if comparison.skipped_unlike
        else []
    )
    if differing and (ours == theirs or differing[0].piece.step < min(ours, theirs)):
        first = differing[0]
        lines += _first(comparison, first, run)
        if others := [result for result in differing if result is not first]:
            lines += [
                "",
                f"{len(others)} more {'differs' if len(others) == 1 else 'differ'}:",
                *_table(others),
            ]
    if ours != theirs:
        lines.append(
            f"{run} took {ours} optimizer steps, and the reference {theirs}. "
            "Give both the same global batch size."
        )
    if not lines:
        lines.append(f"{run} agrees with {comparison.reference}.")
    return "\n".join([*lines, *_summary(comparison), comparison.traffic]).rstrip()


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
    """The first difference, or just before it a tensor whose parts had yet to be added up."""
    found = first = comparison.having(Agreement.DIFFERS)[0]
    forward = first.piece.phase is Phase.FORWARD
    if first.piece.is_data or first.piece.phase not in (Phase.FORWARD, Phase.BACKWARD, Phase.GRADIENT):
        return first
    for earlier in reversed(comparison.results[: comparison.results.index(first)]):
        is_activation = earlier.piece.phase is (Phase.FORWARD if forward else Phase.BACKWARD)
        if earlier.summed_over and is_activation:
            found = earlier
        elif earlier.agreement is Agreement.AGREES and (earlier.piece.is_output or not forward):
            break
    return found


def _first(comparison: Comparison, first: TensorResult, run: str) -> list[str]:
    piece, source = first.piece, suspect(comparison)
    module = source.piece.module or "the model"
    if (kind := comparison.classes.get(source.piece.module, module)) != module:
        module += f" ({kind})"
    causes = [first.cause]
    if piece.phase is Phase.START and piece.is_late:
        headline = (
            f"{run} first differs from {comparison.reference} in {module}, which no optimizer had stepped."
        )
        causes.append("Is it an average or a copy of the weights, made in a way that depends on the ranks?")
    elif piece.phase is Phase.START:
        headline = f"{run} started from different weights than {comparison.reference}."
        causes = [first.cause, _WEIGHTS_FIX] if first.fact else [_WEIGHTS_FIX]
    elif piece.is_data:
        headline, causes = f"{run} saw different data than {comparison.reference}.", [_DATA_FIX]
    elif piece.phase is Phase.FORWARD and piece.after_draw and source is first:
        headline = f"{run} drew different dropout masks or noise than {comparison.reference}, in {module}."
        causes.append(_RANDOM_FIX)
    elif piece.phase is Phase.RECORD:
        headline = f"{run} first differs from {comparison.reference} in a recorded value."
    else:
        headline = f"{run} first differs from {comparison.reference} {_place(comparison, source, module)}."
        causes += _advice(comparison, first, source)
    line = _short(source.piece.line)
    return [
        headline,
        f"  step {piece.step}, {_word(piece)}: {piece.name}",
        *([f"  {'recorded' if piece.phase is Phase.RECORD else 'called'} at {line}"] if line else []),
        f"  {_measure(first)}",
        *filter(None, causes),
    ]


def _word(piece: Piece) -> str:
    return "value" if piece.is_late else piece.phase.value


def _short(line: str) -> str:
    return line.removeprefix(os.getcwd() + os.sep)


def _place(comparison: Comparison, source: TensorResult, module: str) -> str:
    piece = source.piece
    if _scaled_later(comparison, source):
        return "between the backward pass and the optimizer's step"
    if piece.phase is Phase.BACKWARD:
        return f"in the backward pass of {'what follows ' if piece.is_output else ''}{module}"
    return f"before {module}" if piece.phase is Phase.FORWARD and not piece.is_output else f"in {module}"


def _scaled_later(comparison: Comparison, result: TensorResult) -> bool:
    """Whether the gradient was right until it, and others with it, were multiplied by another factor."""
    if result.piece.phase is Phase.CLIPPED:
        key = result.piece.step, Phase.GRADIENT, result.piece.name
        agreed = comparison.having(Agreement.AGREES)
        return any((r.piece.step, r.piece.phase, r.piece.name) == key for r in agreed)
    if result.rescaled is None or result.factor is None or not _is_common(comparison, result):
        return False
    return math.isclose(result.rescaled.ratio, result.factor, rel_tol=min(result.tolerance, 0.01))


def _is_common(comparison: Comparison, first: TensorResult) -> bool:
    """Whether every gradient of the step is off by this one's factor. A single number has none."""
    alike = [r for r in _alike(comparison, first) if r.agreement is not Agreement.UNMATCHED]
    factors = [r.factor for r in alike if math.prod(r.piece.values.shape) > 1]
    close = (f and first.factor and math.isclose(f, first.factor, rel_tol=0.05) for f in factors)
    return len(factors) > 1 and all(close)


def _rescaling(comparison: Comparison, first: TensorResult) -> list[str]:
    if (rescaled := first.rescaled) is None:
        return ["The gradients agreed after the backward pass, and differ once they are clipped."]
    where = f" at {_short(rescaled.line)}" if rescaled.line else ""
    lines = [
        f"The gradients agreed after the backward pass, and were then scaled by {rescaled.ratio:.3g} "
        "relative to the reference's.",
        f"The ranks multiplied them by {rescaled.ours:.4g}{where}, and one process by {rescaled.theirs:.4g}.",
    ]
    for power in (1.0, -1.0, 0.5, -0.5):
        if comparison.size > 1 and math.isclose(rescaled.ratio, comparison.size**power, rel_tol=0.02):
            return [*lines, question(power)]
    return [*lines, "Is the norm taken over a rank's own shard, or a count over its own samples?"]


def _advice(comparison: Comparison, first: TensorResult, source: TensorResult) -> list[str]:
    phase = first.piece.phase
    if _scaled_later(comparison, source):
        return _rescaling(comparison, first)
    if source is not first:
        return [
            f"{source.piece.label} is right only as a sum over {name_ranks(source.summed_over)}. "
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
    of_gradient = phase in (Phase.BACKWARD, *OF_GRADIENTS)
    step = [r for r in comparison.results if r.piece.step == first.piece.step]
    earlier = [r for r in step if r.order[1] == first.order[1] and r.order < first.order]
    agreed = [r.piece for r in earlier if r.agreement is Agreement.AGREES]
    advice = []
    if first.factor is not None:
        if common := phase in OF_GRADIENTS and _is_common(comparison, first):
            advice.append("So is every gradient of this step.")
        if _is_whole(first.factor):
            advice.append(question(1.0 if first.factor > 1 else -1.0))
        elif common:
            advice.append("Is the loss divided by a rank's own count?")
    # Those of activations agree up to a factor, so they show nothing where all are off by one.
    if agreed and (first.factor is None or any(piece.phase is not Phase.BACKWARD for piece in agreed)):
        advice.append(
            f"The last {'gradient ' if of_gradient else ''}to agree before it was {agreed[-1].name}."
        )
    elif of_gradient and not advice and not first.cause:
        advice.append(
            "It is the first of the backward pass, so check the loss, its targets and the reduction."
        )
    if phase is Phase.GRADIENT and first.piece.rescaling is not None:
        clipped = [r for r in step if r.piece.phase is Phase.CLIPPED and r.piece.name == first.piece.name]
        hides = ", which hides it from the optimizer" if clipped[0].agreement is Agreement.AGREES else ""
        line = _short(first.piece.rescaling.line)
        return [" ".join(advice), f"That is before clipping{f' at {line}' if line else ''}{hides}."]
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
        f"  step {r.piece.step}  {_word(r.piece):8}  {r.piece.name:{width}}  {_measure(r)}" for r in shown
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
        more = f" and {len(names) - _ROWS} more" if len(names) > _ROWS else ""
        lines.append(f"  {', '.join(list(names)[:_ROWS])}{more}: {fact}")
    if any(r.summed_over for r in compared if r.piece.phase is Phase.GRADIENT):
        lines.append(
            "The optimizer reduces the gradients itself, so the ranks' were compared as it joins them."
        )
    return lines
