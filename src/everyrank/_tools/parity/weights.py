"""Compares one parameter or buffer through the run: its start, and each step's gradient and update."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch

from everyrank._tools.parity import fitting
from everyrank._tools.parity.fitting import Fit, Part, Region, take
from everyrank._tools.parity.gradients import compare_gradients
from everyrank._tools.parity.histories import Holder, WeightHistory, covering
from everyrank._tools.parity.noise import MARGIN, Noise, norm, relative
from everyrank._tools.parity.pieces import LOOSE, Phase, Piece
from everyrank._tools.parity.reference import Reference
from everyrank._tools.parity.results import Agreement, TensorResult
from everyrank._tools.parity.symptoms import judged


def compare_weight(
    reference: Reference, name: str, found: Mapping[int, WeightHistory]
) -> Iterator[TensorResult]:
    wanted, again = reference.weights[name], [run[name] for run in reference.weights_again if name in run]
    alike = defaultdict(list)
    for rank, history in found.items():
        alike[tuple((p.step, p.phase, p.values, p.placement) for p in history.pieces)].append(rank)
    holders = [Holder(tuple(ranks), found[ranks[0]]) for ranks in alike.values()]
    start = wanted.after(-1)
    result = _compare_start(start, [run.pieces[0] for run in again], holders)
    if result.agreement is Agreement.DIFFERS and (start.is_buffer or start.module == LOOSE):
        # A buffer may be a rank's own table, and a loose parameter is known only by its place.
        result = TensorResult(start, Agreement.UNMATCHED, fact="it starts with other values, or is absent")
    yield result
    if result.agreement is not Agreement.AGREES:
        return
    level = reference.perturbation
    for step in sorted({p.step for history in (wanted, *found.values()) for p in history.pieces}):
        noise = reference.gradient_noise.get((step, Phase.GRADIENT, name), Noise(reference.perturbation))
        yield from compare_gradients(reference, name, step, holders)
        if any(h.after(step).values != h.after(step - 1).values for h in (wanted, *found.values())):
            level = level if noise.is_zero else max(level, noise.level)
            yield (result := _compare_update(step, wanted, again, holders, level))
            # The optimizer's state carries this step's noise into the next.
            level = max(level, result.tolerance / MARGIN)


def _epsilon(*pieces: Piece) -> float:
    return max(torch.finfo(p.values.dtype).eps if p.values.dtype.is_floating_point else 0.0 for p in pieces)


def _compare_start(start: Piece, again: Sequence[Piece], holders: Sequence[Holder]) -> TensorResult:
    if not holders and start.may_be_absent:
        return TensorResult(start, Agreement.UNMATCHED, fact="no rank was seen to train such a copy")
    if not holders:
        fact = "no rank has it, or none trains it" if start.is_late else "no rank has a weight of this name"
        return TensorResult(start, Agreement.DIFFERS, fact=fact)
    reference, fits = start.values.load(), []
    noise = Noise(max(_epsilon(start, holder.history.after(-1)) for holder in holders) / MARGIN)
    if moved := [other.values.load() for other in again if other.values != start.values]:
        # It was computed from weights that the perturbation had moved.
        noise = Noise.measure(reference, moved, MARGIN * noise.level)
    for holder in holders:
        piece = holder.history.after(-1)
        part, whole = Part(holder.ranks, piece.values.load(), piece.placement), holder.view(reference)
        if piece.values == start.values and piece.placement is None:
            tried = [Fit(part, whole, tuple(map(range, whole.shape)), 0.0, 0.0)]
        else:
            tried = [fitting.fit(part, whole, r, noise) for r in fitting.weight_regions(part, whole)]
        if all(found.excess > 1 for found in tried) and piece.placement is None:
            tried += [fitting.fit(part, whole, r, noise) for r in fitting.scattered_regions(part, whole)]
        if not tried:
            fact = f"the ranks' shape {list(piece.values.shape)} is no part of {list(start.values.shape)}"
            return TensorResult(start, Agreement.DIFFERS, ranks=holder.ranks, fact=fact)
        fits.append(holder.narrow(tried))
    return covering(judged(start, fits, noise), holders, reference, Agreement.DIFFERS)


def _compare_update(
    step: int, wanted: WeightHistory, again: Sequence[WeightHistory], holders: Sequence[Holder], level: float
) -> TensorResult:
    """The change is compared, since a wrong one is small beside the weight."""
    piece = dataclasses.replace(wanted.after(step), step=step, phase=Phase.UPDATE)
    if odd := [
        h for h in holders if h.history.after(step).values.shape != h.history.after(step - 1).values.shape
    ]:
        return TensorResult(piece, Agreement.UNMATCHED, ranks=odd[0].ranks, fact="its shape has changed")
    if piece.values.shape != wanted.after(step - 1).values.shape:
        return TensorResult(piece, Agreement.UNMATCHED, fact="its shape has changed")
    update = wanted.update(step)
    noise = Noise.measure(update, (), level)

    def fits() -> list[Fit]:
        found = []
        for holder in holders:
            part, whole = Part(holder.ranks, holder.history.update(step)), holder.view(update)
            tried = []
            for region in holder.regions:
                fit = fitting.fit(part, whole, region, noise)
                if fit.excess > 1:
                    gap = _unexplained(step, wanted, holder, region, part.tensor, fit.wanted, noise)
                    fit = dataclasses.replace(
                        fit, excess=relative(noise.judge_gap(gap, fit.wanted)[0], noise.tolerance)
                    )
                tried.append(fit)
            found.append(holder.narrow(tried))
        return found

    found = fits()
    for run in again:
        if all(fit.excess <= 1 for fit in found) or run.after(step).values.shape != piece.values.shape:
            break
        # Some optimizers magnify a gradient's noise, and a buffer has no gradient.
        whole = tuple(map(range, update.shape))
        gap = _unexplained(step, wanted, Holder((), run), whole, run.update(step), update, noise)
        if (measured := relative(norm(gap), norm(update))) > noise.level and math.isfinite(measured):
            noise = dataclasses.replace(noise, level=measured)
            found = fits()
    return judged(piece, found, noise)


def _unexplained(
    step: int,
    wanted: WeightHistory,
    holder: Holder,
    region: Region,
    ours: torch.Tensor,
    theirs: torch.Tensor,
    noise: Noise,
) -> torch.Tensor:
    """What is left of each element's difference in an update, beyond what was accepted before it."""
    gap = (ours - theirs).abs_()
    # In float32 few elements are beyond the noise, and the rest need no explanation.
    chosen = (gap > noise.level * noise.typical).flatten().nonzero().flatten()

    def own(piece: Piece) -> torch.Tensor:
        return piece.values.load().take(chosen)

    def reference(piece: Piece) -> torch.Tensor:
        return take(holder.view(piece.values.load()), region).take(chosen)

    found = holder.history
    # The new weight is rounded to its dtype.
    slack = reference(wanted.after(step)).abs() * _epsilon(wanted.after(step), found.after(step))
    # Momentum carries earlier differences on.
    if found.after(step - 1) is not found.after(-1):
        moved = own(found.after(step - 1)) - own(found.after(-1))
        slack += (moved - reference(wanted.after(step - 1)) + reference(wanted.after(-1))).abs()
    # Adam moves by a gradient's sign, which rounding decides where the gradient is near zero.
    doubt = torch.zeros_like(slack)
    for recent in range(step - 2, step + 1):
        mine, other = found.at(recent, Phase.GRADIENT), wanted.at(recent, Phase.GRADIENT)
        if mine and other and mine.values.shape == ours.shape and mine.values != other.values:
            gradient = reference(other)
            doubt.clamp_(min=(own(mine) - gradient).div_(gradient).abs_().nan_to_num_(0.0).to(doubt.dtype))
    typical = norm(theirs) / math.sqrt(theirs.numel())
    slack += doubt.clamp_(max=1.0).mul_(ours.take(chosen).abs_() + theirs.take(chosen).abs_() + typical)
    return gap.put_(chosen, (gap.take(chosen) - slack).clamp_(min=0.0).to(gap.dtype))
