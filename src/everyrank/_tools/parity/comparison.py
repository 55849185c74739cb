"""Compares the ranks' captures with the reference's, tensor by tensor. It starts no process."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from everyrank._core.model.errors import UsageError
from everyrank._core.model.names import name_ranks
from everyrank._tools.parity.activations import ActivationComparer
from everyrank._tools.parity.assembly import Hints, assemble
from everyrank._tools.parity.fitting import Part, fit
from everyrank._tools.parity.noise import Noise, least_noise, perturbation_for
from everyrank._tools.parity.pieces import Capture, Key, Phase, Piece
from everyrank._tools.parity.results import LEFT_OUT, Agreement, Comparison, TensorResult
from everyrank._tools.parity.symptoms import judged
from everyrank._tools.parity.weights import WeightHistory, compare_weight

_OF_WEIGHTS = (Phase.START, Phase.GRADIENT, Phase.UPDATE)
_FEW = 16
"""One measurement of the noise of fewer elements than this may be small by chance."""


class Reference:
    """The run in one process, and the same again with its parameters perturbed."""

    def __init__(self, wanted: Capture, *again: Capture) -> None:
        self.capture = wanted
        self.wanted, self._again = wanted.by_tensor(), [run.by_tensor() for run in again]
        self.weights, self.weights_again = _histories(wanted), [_histories(run) for run in again]
        self.perturbation = perturbation_for(wanted)
        self.positions = {id(piece): at for at, piece in enumerate(wanted.pieces)}
        self._require_repeat()
        self.gradient_noise: dict[str, dict[int, Noise]] = defaultdict(dict)
        for step in range(wanted.steps + 1):
            self._measure_gradients(step)

    def _require_repeat(self) -> None:
        """The reference must repeat, or all that differs between two of its runs would count as noise."""
        pieces = self.capture.pieces
        data = [piece for piece in pieces if piece.is_data][:1]
        for piece in (*(p for p in pieces if p.phase is Phase.START), *data):
            firsts = [run[0].values for run in self.again((piece.step, piece.phase, piece.name))]
            if firsts != [piece.values] * len(self._again):
                what = "saw different data" if piece.is_data else "started from different weights"
                raise UsageError(
                    f"Two runs of the reference {what} ({piece.name}), so nothing can be compared with it. "
                    "Seed every generator with a constant, and resume from no checkpoint of an earlier run."
                )

    def again(self, key: Key) -> list[list[Piece]]:
        return [run[key] for run in self._again if key in run]

    def noise(self, key: Key) -> Noise:
        values = self.wanted[key][0].values
        least = least_noise(values.dtype)
        again = (run[0].values.load() for run in self.again(key))
        return Noise.measure(values.load(), again, least and max(least, self.perturbation))

    def _measure_gradients(self, step: int) -> None:
        own = {
            pieces[0]: self.noise(key)
            for key, pieces in self.wanted.items()
            if key[:2] == (step, Phase.GRADIENT)
        }
        usable = {
            piece: noise for piece, noise in own.items() if noise.typical and math.isfinite(noise.level)
        }
        usual = statistics.median_low([noise.level for noise in usable.values()] or [0.0])
        by_module: dict[str, list[Noise]] = defaultdict(list)
        for piece, noise in usable.items():
            by_module[piece.module].append(noise)
        for piece, noise in own.items():
            siblings = by_module[piece.module]
            level = max(noise.level, usual)
            if piece in usable and math.prod(piece.values.shape) < _FEW:
                level = max(level, *(other.level * other.typical / noise.typical for other in siblings))
            # Within the noise of a gradient beside it that is itself sound.
            is_zero = any(o.level < 0.1 and level * noise.typical < 0.1 * o.typical for o in siblings)
            self.gradient_noise[piece.name][step] = Noise(level, noise.typical, is_zero and level > 0.1)


def compare_runs(
    run_reference: Callable[[float], Capture], runs: Iterable[Sequence[Capture]], hints: Hints, folder: str
) -> Iterator[Comparison]:
    """`run_reference` takes the perturbation. Nothing more is taken from `runs` once one differs."""
    wanted = run_reference(0.0)
    perturbation = perturbation_for(wanted)
    again = [run_reference(perturbation)]
    reference = Reference(wanted, *again)
    for captures in runs:
        comparison = compare(reference, captures, hints, folder)
        if len(again) == 1 and comparison.may_be_chance:
            # If rounding has tipped a ReLU or a router, one of two opposite perturbations tips it too.
            again.append(run_reference(-perturbation))
            reference = Reference(wanted, *again)
            comparison = compare(reference, captures, hints, folder)
        yield comparison
        if comparison.differs:
            return


def compare(reference: Reference, captures: Sequence[Capture], hints: Hints, folder: str) -> Comparison:
    """Raises `UsageError` if it would pass having compared nothing."""
    captures = assemble(captures, hints, folder)
    hints.require_use([reference.capture, *captures])
    run = _RanksRun(reference, captures, hints)
    with torch.no_grad():
        results = [*run.weights(), *run.activations(), *run.records(), *run.unmatched()]
    results.sort(key=lambda result: result.order)
    _excuse(results)
    _doubt_last_sum(results)
    classes = dict(reference.capture.classes)
    for capture in captures:
        classes.update(capture.classes)
    steps = max(capture.steps for capture in captures), reference.capture.steps
    skipped_unlike = any(capture.skipped != reference.capture.skipped for capture in captures)
    comparison = Comparison(len(captures), results, classes, steps, skipped_unlike)
    if not comparison.differs:
        _require_values(comparison)
    return comparison


def _histories(capture: Capture) -> dict[str, WeightHistory]:
    pieces = defaultdict(list)
    for piece in capture.pieces:
        if piece.phase in _OF_WEIGHTS:
            pieces[piece.name].append(piece)
    return {name: WeightHistory(tuple(own)) for name, own in pieces.items() if own[0].phase is Phase.START}


def _parameters_by_module(weights: dict[str, WeightHistory]) -> dict[str, set[str]]:
    found = defaultdict(set)
    for name, history in weights.items():
        if not history.pieces[0].is_buffer:
            words = name.split(".")
            for count in range(len(words)):
                found[".".join(words[:count])].add(name)
    return found


class _RanksRun:
    def __init__(self, reference: Reference, captures: Sequence[Capture], hints: Hints) -> None:
        self._reference, self._hints = reference, hints
        self._tensors = [capture.by_tensor() for capture in captures]
        self._weights = [_histories(capture) for capture in captures]
        # Each stage of a pipeline may build the whole model, and use only its own layers.
        for name in reference.weights:
            holders = [rank for rank, weights in enumerate(self._weights) if name in weights]
            idle = [rank for rank in holders if not _is_used(self._weights[rank][name], captures[rank])]
            if len(idle) < len(holders):
                for rank in idle:
                    del self._weights[rank][name]

    def _wanted(self, phase: Phase) -> Iterator[tuple[Key, list[Piece]]]:
        for key, pieces in self._reference.wanted.items():
            if key[1] is phase and not self._hints.leaves_out(pieces[0]):
                yield key, pieces

    def _ordered(self, result: TensorResult, piece: Piece) -> TensorResult:
        result.order = (piece.step, 1, self._reference.positions[id(piece)])
        return result

    def weights(self) -> Iterator[TensorResult]:
        reference = self._reference
        calls: dict[str, Piece] = {}
        for piece in reference.capture.pieces:
            if piece.phase is Phase.FORWARD:
                calls.setdefault(piece.module, piece)
        for at, (name, wanted) in enumerate(reference.weights.items()):
            if self._hints.leaves_out(wanted.pieces[0]) or wanted.is_empty:
                continue
            found = {rank: weights[name] for rank, weights in enumerate(self._weights) if name in weights}
            found = {rank: history for rank, history in found.items() if not history.is_empty}
            again, noise = [run[name] for run in reference.weights_again], reference.gradient_noise[name]
            call = calls.get(wanted.pieces[0].module)
            position = reference.positions[id(call)] if call else 0
            for result in compare_weight(wanted, again, found, noise, reference.perturbation):
                if self._hints.leaves_out(result.piece):
                    continue
                piece = result.piece = dataclasses.replace(result.piece, line=call.line if call else "")
                # The backward pass meets the modules in reverse.
                orders = {Phase.START: (0, at), Phase.GRADIENT: (2, -position, -at), Phase.UPDATE: (3, at)}
                result.order = (piece.step, *orders[piece.phase])
                yield result

    def activations(self) -> Iterator[TensorResult]:
        reference = self._reference
        comparer = ActivationComparer(reference.perturbation)
        wanted_inside = _parameters_by_module(
            {
                name: own
                for name, own in reference.weights.items()
                if not self._hints.leaves_out(own.pieces[0])
            }
        )
        inside = [_parameters_by_module(weights) for weights in self._weights]
        # One module's output is often the next one's input.
        done: dict[object, tuple[TensorResult, int]] = {}
        for key, wanted in self._wanted(Phase.FORWARD):
            first = wanted[0]
            found = {rank: tensors[key] for rank, tensors in enumerate(self._tensors) if key in tensors}
            # A pipeline's stage has the model's name, and only some of its layers.
            needed = wanted_inside[first.module]
            whole = {rank: pieces for rank, pieces in found.items() if needed <= inside[rank][first.module]}
            if not whole:
                fact = (
                    "no rank has the whole module" if found else "no rank called it, or only in compiled code"
                )
                yield self._ordered(TensorResult(first, Agreement.UNMATCHED, fact=fact), first)
                continue
            content = tuple(
                tuple((piece.values, piece.placement) for piece in pieces)
                for pieces in (wanted, *whole.values())
            )
            if (content, tuple(whole)) not in done:
                done[content, tuple(whole)] = comparer.compare(wanted, reference.again(key), whole)
            result, call = done[content, tuple(whole)]
            piece = wanted[call]
            # The ranks' line, since theirs is the code in doubt.
            own = whole[min(result.ranks or whole)]
            line, drew = own[min(call, len(own) - 1)].line, piece.after_draw or any(p.after_draw for p in own)
            result = dataclasses.replace(result, piece=dataclasses.replace(piece, line=line, after_draw=drew))
            if result.agreement is Agreement.DIFFERS and not result.may_be_local and _is_output(piece):
                comparer.locator.hurried = True
            yield self._ordered(result, piece)

    def records(self) -> Iterator[TensorResult]:
        # By the count in their names, since a stage that has no optimizer counts no steps.
        found: dict[str, tuple[int, Piece]] = {}
        for rank, tensors in enumerate(self._tensors):
            for (_, phase, name), pieces in tensors.items():
                if phase is Phase.RECORD and not self._hints.leaves_out(pieces[0]):
                    found.setdefault(name, (rank, pieces[0]))
        for key, (wanted, *_) in self._wanted(Phase.RECORD):
            rank, piece = found.pop(wanted.name, (0, None))
            if piece is None:
                result = TensorResult(wanted, Agreement.DIFFERS, fact="no rank recorded it")
            elif piece.values.shape != wanted.values.shape:
                fact = f"its shape is {list(piece.values.shape)}, not {list(wanted.values.shape)}"
                result = TensorResult(wanted, Agreement.DIFFERS, ranks=(rank,), fact=fact)
            else:
                ours, theirs, noise = piece.values.load(), wanted.values.load(), self._reference.noise(key)
                if ours.numel() < _FEW:
                    noise = dataclasses.replace(noise, level=2 * noise.level)
                whole = tuple(map(range, theirs.shape))
                result = judged(wanted, [fit(Part((rank,), ours), theirs, whole, noise)], noise)
                if ours.numel() == 1 and result.agreement is Agreement.DIFFERS:
                    result.cause = f"It is {ours.item():.7g} against {theirs.item():.7g}."
            yield self._ordered(result, wanted)
        for rank, piece in found.values():
            fact = "the reference did not record it"
            yield TensorResult(piece, Agreement.DIFFERS, ranks=(rank,), fact=fact, order=(piece.step, 4))

    def unmatched(self) -> Iterator[TensorResult]:
        """What the user left out, and what only the ranks have."""
        wanted = self._reference.wanted
        for key, pieces in {k: v for tensors in (*self._tensors, wanted) for k, v in tensors.items()}.items():
            if self._hints.leaves_out(pieces[0]):
                fact = LEFT_OUT
            elif key not in wanted and key[1] in (Phase.START, Phase.FORWARD):
                fact = "the reference has no such tensor"
            else:
                continue
            yield TensorResult(pieces[0], Agreement.UNMATCHED, fact=fact, order=(key[0], 5))


def _is_used(history: WeightHistory, capture: Capture) -> bool:
    start, *later = history.pieces
    return start.module in capture.classes or any(
        piece.values.path if piece.phase is Phase.GRADIENT else piece.values != start.values
        for piece in later
    )


def _is_output(piece: Piece) -> bool:
    return piece.part.startswith("output")


def _excuse(results: Sequence[TensorResult]) -> None:
    """A difference that provably changes nothing is in a tensor that means something else on the ranks."""
    gradients: dict[int, set[Agreement]] = defaultdict(set)
    outputs: dict[tuple[int, str], set[Agreement]] = defaultdict(set)
    for result in results:
        if result.piece.phase is Phase.GRADIENT:
            gradients[result.piece.step].add(result.agreement)
    for result in results:
        if result.may_be_local and gradients[result.piece.step] - {Agreement.UNMATCHED} == {Agreement.AGREES}:
            result.agreement, result.fact = Agreement.UNMATCHED, f"{result.fact}, but the gradients agree"
        if result.piece.phase is Phase.FORWARD and _is_output(result.piece):
            outputs[result.piece.step, result.piece.module].add(result.agreement)
    for result in results:
        piece = result.piece
        is_input = piece.phase is Phase.FORWARD and not _is_output(piece)
        harmless = is_input and outputs[piece.step, piece.module] == {Agreement.AGREES}
        if harmless and result.agreement is Agreement.DIFFERS and not result.may_be_local:
            result.agreement, result.fact = Agreement.UNMATCHED, "it differs, but the module's output agrees"


def _doubt_last_sum(results: Sequence[TensorResult]) -> None:
    """Parts of a sum are taken on trust, since what is computed from them shows whether they were added."""
    for result in reversed(results):
        if result.agreement is Agreement.AGREES:
            if not result.summed_over:
                return
            result.agreement = Agreement.UNMATCHED
            result.fact = f"right only as a sum over {name_ranks(result.summed_over)}, and nothing follows it"


def _require_values(comparison: Comparison) -> None:
    """Equal starting weights and equal data show nothing, and equal outputs show nothing of training."""
    computed = [r for r in comparison.results if r.piece.phase is not Phase.START and not r.piece.is_data]
    training = [r for r in computed if r.piece.phase in (Phase.GRADIENT, Phase.UPDATE)]
    if broken := [r.piece for r in training if r.piece.phase is Phase.UPDATE and r.tolerance == math.inf]:
        raise UsageError(
            f"The reference's {broken[0].name} is NaN or infinite after step {broken[0].step}, "
            "so nothing after it can be compared. Fix the run on one rank first."
        )
    if any(result.agreement is Agreement.AGREES for result in training or computed):
        return
    if not computed:
        raise UsageError(
            "Nothing was compared: the reference called no nn.Module, stepped no optimizer and recorded no "
            'value. Run a model in it, or call everyrank.record("loss", loss).'
        )
    first = (training or computed)[0]
    raise UsageError(
        f"{'No gradient or update' if training else 'Nothing'} could be compared. "
        f"The first is {first.piece.name}: {first.fact}."
    )
