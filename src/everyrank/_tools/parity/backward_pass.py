"""Compares the gradients of activations, where no weight's gradient vouches for them.

That is at the end of the backward pass, and just before the first weight whose gradient differs. They may all
be one multiple of the reference's, since a rank's loss is the mean over its own samples alone.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from everyrank._core.model.names import name_ranks
from everyrank._tools.parity.activations import Activation, ActivationComparer
from everyrank._tools.parity.noise import norm, relative
from everyrank._tools.parity.pieces import AUTOGRAD, LOOSE, Piece
from everyrank._tools.parity.results import Agreement, TensorResult

_MOST_ANCHORS = 4


class Link(NamedTuple):
    """An activation's gradient, at its place in the backward pass."""

    order: tuple[float, ...]
    activation: Activation
    is_end: bool
    """The program gets it, or it leaves the model."""


def compare_backward(
    comparer: ActivationComparer, links: Sequence[Link], weights: Sequence[TensorResult]
) -> list[TensorResult]:
    """Of one step. `weights` has the results of its weights' gradients. Both are in order."""
    wrong = next((result for result in weights if result.agreement is Agreement.DIFFERS), None)
    end = wrong.order if wrong else (math.inf,)
    right = [r for r in weights if r.agreement is Agreement.AGREES and r.order < end]
    begin = max((r.order for r in right if r.piece.module != LOOSE), default=(-math.inf,))
    gap = [link for link in links if begin < link.order < end]
    if not gap or not (wrong or any(link.is_end for link in gap)):
        return []
    vouched = [link for link in links if link.order < begin]
    factor = _common_factor(comparer, (vouched[::-1] or gap)[:_MOST_ANCHORS])
    results = {link.order: _compare(comparer, link, factor) for link in gap}
    if wrong:
        return _leading_to(wrong, list(results.values()))
    ends = [results[link.order] for link in gap if link.is_end]
    if any(result.piece.module == LOOSE for result in right):
        ends = [result for result in ends if result.piece.is_leaf]
    for result in ends:
        if result.summed_over and result.piece.is_leaf:
            result.agreement, result.fact = Agreement.DIFFERS, "each rank has only its own term"
            result.cause = (
                f"The sum over {name_ranks(result.summed_over)} is right. An all_reduce is missing."
            )
        if right and result.agreement is Agreement.DIFFERS and result.piece.part.startswith(AUTOGRAD):
            result.agreement, result.fact = (
                Agreement.UNMATCHED,
                "it differs, but the weights' gradients agree",
            )
    if wrong := next((result for result in ends if result.agreement is Agreement.DIFFERS), None):
        return [*_leading_to(wrong, [r for r in results.values() if r.order < wrong.order]), wrong]
    # One tensor is often the input of several modules, of which a pipeline's stage has only some.
    return [r for r in results.values() if r.agreement is Agreement.AGREES and r in ends] or ends


def _common_factor(comparer: ActivationComparer, anchors: Iterable[Link]) -> float | None:
    for link in anchors:
        wanted, _, found = link.activation
        if size := _size(wanted):
            factor = relative(_size(piece for pieces in found.values() for piece in pieces), size)
            if 0 < factor < math.inf:
                result = comparer.compare(link.activation, factor)[0]
                if result.agreement is Agreement.AGREES and not result.summed_over:
                    return factor
    return None


def _size(pieces: Iterable[Piece]) -> float:
    return math.hypot(*(norm(values.load().double()) for values in {piece.values for piece in pieces}))


def _compare(comparer: ActivationComparer, link: Link, factor: float | None) -> TensorResult:
    first = link.activation.wanted[0]
    if not link.activation.found:
        result = TensorResult(first, Agreement.UNMATCHED, fact="no rank has this gradient")
    else:
        result = comparer.compare(link.activation, factor or 1.0)[0]
        if result.agreement is not Agreement.AGREES and factor and first.is_leaf:
            # The program may have divided it since.
            undivided = comparer.compare(link.activation)[0]
            result = undivided if undivided.agreement is Agreement.AGREES else result
        if result.agreement is Agreement.DIFFERS and (factor is None or (result.fact and not first.is_leaf)):
            result = TensorResult(
                first, Agreement.UNMATCHED, fact="the ranks scale or cut it in their own way"
            )
    result.order, result.may_be_local = link.order, False
    return result


def _leading_to(wrong: TensorResult, earlier: Sequence[TensorResult]) -> list[TensorResult]:
    """Without the differences that cannot have caused that one, as where a later gradient agrees."""
    kept, is_cause = [], True
    for result in reversed(earlier):
        if result.agreement is Agreement.AGREES:
            kept.append(result)
            is_cause &= bool(result.summed_over)
        elif result.agreement is Agreement.DIFFERS and is_cause and _alike(result.factor, wrong.factor):
            kept.append(result)
    return kept


def _alike(one: float | None, other: float | None) -> bool:
    return one == other or (one is not None and other is not None and math.isclose(one, other, rel_tol=0.05))
