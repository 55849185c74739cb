"""Compares one weight's gradient in one step: before clipping, at the step, and as autograd gave it."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch

from everyrank._tools.parity import fitting
from everyrank._tools.parity.fitting import Part
from everyrank._tools.parity.histories import Holder, WeightHistory, covering
from everyrank._tools.parity.noise import MARGIN, Noise, norm, relative
from everyrank._tools.parity.pieces import Phase, Piece
from everyrank._tools.parity.reference import Reference
from everyrank._tools.parity.results import Agreement, Rescaled, TensorResult
from everyrank._tools.parity.symptoms import judged


def compare_gradients(
    reference: Reference, name: str, step: int, holders: Sequence[Holder]
) -> Iterator[TensorResult]:
    wanted = reference.weights[name]
    if gradient := wanted.at(step, Phase.GRADIENT):
        held = {h: piece for h in holders if (piece := h.history.at(step, Phase.GRADIENT))}
        if not held:
            yield TensorResult(gradient, Agreement.UNMATCHED, fact="no rank's optimizer has this parameter")
        elif gradient.values.path or any(piece.values.path for piece in held.values()):
            yield from _around_clipping(reference, gradient, held)
    if term := wanted.at(step, Phase.TERM):
        if held := {h: piece for h in holders if (piece := h.history.at(step, Phase.TERM))}:
            result = _compare(term, held, reference.gradient_noise[step, Phase.TERM, name], "SUM")
            # The program may go on to divide it.
            result.may_be_local = result.agreement is Agreement.DIFFERS
            yield result
        elif not gradient:
            yield TensorResult(term, Agreement.UNMATCHED, fact="no rank has it")


def _around_clipping(
    reference: Reference, wanted: Piece, held: Mapping[Holder, Piece]
) -> Iterator[TensorResult]:
    step, name = wanted.step, wanted.name
    history, noise = reference.weights[name], reference.gradient_noise[step, Phase.GRADIENT, name]
    reduced_by = max(piece.reduced_by for piece in held.values())
    at_step = _compare(wanted, held, noise, reduced_by)
    if (at := reference.clipped_at.get((step, name))) is None:
        at_step.rescaled = _rescaled(step, history, _first_to_differ(held, at_step), None)
        yield at_step
        return
    at_step.rescaled = _rescaled(step, history, _first_to_differ(held, at_step), at + 1)
    unclipped = dataclasses.replace(history.all_at(step, Phase.RESCALED)[at], phase=Phase.GRADIENT)
    earlier = {h: own[at] for h in held if len(own := h.history.all_at(step, Phase.RESCALED)) > at}
    if all(p.values == held[h].values for h, p in earlier.items()) and unclipped.values == wanted.values:
        yield at_step
        return
    noise = reference.gradient_noise[step, Phase.RESCALED, name]
    before = _compare(unclipped, {**held, **earlier}, noise, reduced_by)
    if before.agreement is Agreement.DIFFERS and at_step.agreement is Agreement.DIFFERS:
        # The ranks may not have clipped at all.
        other = _compare(unclipped, held, noise, reduced_by)
        if other.agreement is Agreement.AGREES:
            before, at_step.rescaled = other, _rescaled(step, history, None, at + 1)
    if before.agreement is Agreement.DIFFERS and not _saw_clipping(held, earlier, before.ranks):
        fact = "the ranks' clipping was not seen, and may hide a factor"
        before = TensorResult(unclipped, Agreement.UNMATCHED, fact=fact)
    if before.agreement is Agreement.AGREES and at_step.agreement is Agreement.DIFFERS:
        _allow_norms_rounding(at_step, before, [_rescaled(step, history, h.history, at + 1) for h in held])
    at_step.piece = dataclasses.replace(wanted, phase=Phase.CLIPPED)
    yield from (before, at_step)


def _saw_clipping(
    held: Mapping[Holder, Piece], earlier: Mapping[Holder, Piece], ranks: Sequence[int]
) -> bool:
    """A factor that was only measured is the reduction's if it is each rank's own, as for a single number."""
    if any(holder not in earlier and holder.ranks[0] in ranks for holder in held):
        return False
    measured = [p.rescaling.factor or 0.0 for p in earlier.values() if p.rescaling and not p.rescaling.line]
    return all(math.isclose(factor, measured[0], rel_tol=0.02) for factor in measured)


def _first_to_differ(held: Mapping[Holder, Piece], result: TensorResult) -> WeightHistory:
    return next(h.history for h in held if not result.ranks or h.ranks[0] in result.ranks)


def _rescaled(
    step: int, wanted: WeightHistory, found: WeightHistory | None, count: int | None
) -> Rescaled | None:
    """What the last `count` rescalings come to. None if there was none, or one was a clamp."""
    sides = [history.all_at(step, Phase.RESCALED)[:count] if history else () for history in (found, wanted)]
    ours, theirs = ([piece.rescaling for piece in side if piece.rescaling] for side in sides)
    if not ours + theirs or any(each.factor is None for each in ours + theirs):
        return None
    own, other = (math.prod(each.factor or 0.0 for each in side) for side in (ours, theirs))
    return Rescaled(own, other, next((each.line for each in ours + theirs if each.factor != 1), ""))


def _allow_norms_rounding(
    at_step: TensorResult, before: TensorResult, clips: Sequence[Rescaled | None]
) -> None:
    """A norm adds up millions of squares in the gradients' own dtype, and rounds differently over shards."""
    values = before.piece.values
    epsilon, tensor = torch.finfo(values.dtype).eps, values.load()
    exact = norm(tensor.double())
    at_step.norms_rounding = 2 * epsilon + math.sqrt(torch.finfo(tensor.dtype).eps)
    at_step.norms_rounding += MARGIN * relative(abs(norm(tensor) - exact), exact)
    at_step.clipping_gap = max(
        relative(abs(c.ours - c.theirs), abs(c.theirs)) if c else math.inf for c in clips
    )


def excuse_norms_rounding(results: Sequence[TensorResult]) -> dict[int, float]:
    """Passes gradients that agreed before clipping, and were clipped alike. Gives each such step's ratio."""
    allowed: dict[int, float] = defaultdict(float)
    for result in results:
        allowed[result.piece.step] = max(allowed[result.piece.step], result.norms_rounding)
    ratios = {}
    for result in results:
        if result.rescaled and result.clipping_gap <= allowed[result.piece.step]:
            result.agreement, result.ranks, result.cause, result.factor = Agreement.AGREES, (), "", None
            result.tolerance += allowed[result.piece.step]
            ratios[result.piece.step] = result.rescaled.ratio
    return ratios


def _compare(wanted: Piece, held: Mapping[Holder, Piece], noise: Noise, reduced_by: str) -> TensorResult:
    """`reduced_by` is how the program may go on to combine the ranks' gradients."""
    parts = {
        holder: Part(holder.ranks, piece.values.load(), piece.placement) for holder, piece in held.items()
    }
    result = _judge(wanted, parts, noise)
    if result.agreement is Agreement.AGREES or not reduced_by or len({p.values for p in held.values()}) < 2:
        return result
    peers = defaultdict(list)
    for holder in held:
        start = holder.history.after(-1)
        peers[start.values, start.placement, held[holder].values.shape].append(holder)
    tried = []
    for mean in (True,) if reduced_by == "AVG" else (True, False):
        combined = {}
        for group in peers.values():
            ranks = tuple(sorted(rank for holder in group for rank in holder.ranks))
            shares = [len(holder.ranks) / len(ranks) if mean else 1 for holder in group]
            total = torch.stack(
                [parts[h].tensor * share for h, share in zip(group, shares, strict=True)]
            ).sum(0)
            combined[group[0]] = Part(ranks, total, parts[group[0]].placement)
        tried.append(_judge(wanted, combined, noise))
    best = min(tried, key=lambda each: each.excess)
    best.summed_over = tuple(sorted(rank for holder in held for rank in holder.ranks))
    return best if best.agreement is Agreement.AGREES or best.factor or not result.factor else result


def _judge(wanted: Piece, parts: Mapping[Holder, Part], noise: Noise) -> TensorResult:
    reference, fits = wanted.values.load(), []
    for holder, part in parts.items():
        whole, regions = holder.view(reference), holder.regions
        if part.placement and part.placement.whole == whole.shape:
            # A DTensor's gradient need not be placed as its parameter is.
            regions = [part.placement.held]
        if part.tensor.shape != tuple(map(len, regions[0])):
            fact = f"its shape {list(part.tensor.shape)} is not its parameter's"
            return TensorResult(wanted, Agreement.DIFFERS, ranks=part.ranks, fact=fact, excess=math.inf)
        tried = [fitting.fit(part, whole, region, noise) for region in regions]
        fits.append(holder.narrow(tried) if regions is holder.regions else tried[0])
    # If no optimizer has a shard, its update will differ.
    return covering(judged(wanted, fits, noise), list(parts), reference, Agreement.UNMATCHED)
