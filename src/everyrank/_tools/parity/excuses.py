"""Weighs the results together, for differences that change nothing and agreements that show nothing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from everyrank._core.model.names import name_ranks
from everyrank._tools.parity.pieces import Phase
from everyrank._tools.parity.results import STATISTIC, Agreement, TensorResult

_PADDED = "The sampler padded the validation set, and a metric must not count those rows"


def excuse(results: Sequence[TensorResult]) -> None:
    """A difference that provably changes nothing is in a tensor that means something else on the ranks."""
    trained, updated = (_steps_that_agree(results, phase) for phase in (Phase.GRADIENT, Phase.UPDATE))
    judged = {r.piece.step for r in results if r.piece.phase is Phase.GRADIENT}
    padded = {
        r.piece.step for r in results if r.is_padded and not (r.piece.in_training and r.piece.step in judged)
    }
    # What a rank's own samples decide in training, they decide in evaluation too.
    statistics = {
        r.piece.name
        for r in results
        if r.is_statistic and r.piece.in_training and r.piece.step in trained
        if r.agreement is Agreement.DIFFERS or not r.piece.values.shape
    }
    right_outputs = {
        (r.piece.step, r.piece.module)
        for r in results
        if r.piece.is_output and r.agreement is Agreement.AGREES and not r.summed_over
    }
    for result in _differing(results):
        piece, step = result.piece, result.piece.step
        if result.is_padded and step in padded and step not in judged - trained:
            result.agreement, result.fact = Agreement.UNMATCHED, f"{result.fact}. {_PADDED}"
        elif result.may_be_local and step in trained:
            _leave(result, "the gradients agree")
        elif result.may_be_local and piece.phase is Phase.TERM and step in updated:
            _leave(result, "the updates agree")
        elif result.is_statistic and piece.name in statistics:
            result.agreement, result.fact = Agreement.UNMATCHED, STATISTIC
        elif result.is_statistic and (
            (step in padded and not piece.values.shape)
            or (piece.is_output and not piece.requires_grad and (step, piece.module) in right_outputs)
        ):
            result.agreement, result.fact = Agreement.UNMATCHED, "it may describe a rank's own samples"
        result.is_padded &= step in padded
    outputs = defaultdict(set)
    for result in results:
        if result.piece.is_output and result.agreement is not Agreement.UNMATCHED:
            outputs[result.piece.step, result.piece.module].add(result.agreement)
    for result in _differing(results):
        piece = result.piece
        is_input = piece.phase is Phase.FORWARD and not piece.is_output
        if is_input and not result.may_be_local and outputs[piece.step, piece.module] == {Agreement.AGREES}:
            _leave(result, "the module's output agrees")


def _differing(results: Sequence[TensorResult]) -> list[TensorResult]:
    return [result for result in results if result.agreement is Agreement.DIFFERS]


def _steps_that_agree(results: Sequence[TensorResult], phase: Phase) -> set[int]:
    steps: dict[Agreement, set[int]] = defaultdict(set)
    for result in results:
        if result.piece.phase is phase and not result.piece.is_buffer:
            steps[result.agreement].add(result.piece.step)
    return steps[Agreement.AGREES] - steps[Agreement.DIFFERS]


def _leave(result: TensorResult, reason: str) -> None:
    result.agreement, result.fact = Agreement.UNMATCHED, f"{result.fact or 'it differs'}, but {reason}"


def doubt_last_sum(results: Sequence[TensorResult]) -> None:
    """Parts of a sum are taken on trust, since what is computed from them shows whether they were added."""
    for result in reversed(results):
        if result.agreement is Agreement.AGREES:
            if not result.summed_over:
                return
            result.agreement = Agreement.UNMATCHED
            result.fact = f"right only as a sum over {name_ranks(result.summed_over)}, and nothing follows it"
