"""Compares the ranks' captures with the reference's, tensor by tensor. It starts no process."""

from __future__ import annotations

import dataclasses
import functools
import math
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from everyrank._core.model.errors import UsageError
from everyrank._tools.parity.activations import Activation, ActivationComparer
from everyrank._tools.parity.assembly import Hints, assemble
from everyrank._tools.parity.backward_pass import Link, compare_backward
from everyrank._tools.parity.excuses import doubt_last_sum, excuse
from everyrank._tools.parity.fitting import Part, fit
from everyrank._tools.parity.gradients import excuse_norms_rounding
from everyrank._tools.parity.histories import WeightHistory, histories
from everyrank._tools.parity.noise import FEW, perturbation_for
from everyrank._tools.parity.pieces import LOOSE, OF_GRADIENTS, Capture, Key, Perturbation, Phase, Piece
from everyrank._tools.parity.reference import Reference
from everyrank._tools.parity.results import LEFT_OUT, Agreement, Comparison, TensorResult
from everyrank._tools.parity.symptoms import judged
from everyrank._tools.parity.weights import compare_weight

# The order of a step's results.
_START, _FORWARD, _BACKWARD, _CLIPPED, _TERM, _UPDATE, _EXTRA = range(7)
_UNSEEN = "None reached a parameter of an nn.Module, an optimizer of torch's or an input of a module."


def compare_runs(
    run_reference: Callable[[Perturbation], Capture],
    runs: Iterable[Sequence[Capture]],
    hints: Hints,
    folder: str,
) -> Iterator[Comparison]:
    """Nothing more is taken from `runs` once one differs."""
    wanted = run_reference(Perturbation())
    size = perturbation_for(wanted)
    again = run_reference(Perturbation(size))
    reference = functools.cache(lambda: Reference(wanted, again))
    for captures in runs:
        comparison = _or_our_fault(reference, captures, hints, folder)
        if comparison.may_be_chance and not comparison.faults:
            # If rounding has tipped a ReLU or a router, one of two opposite perturbations tips it too.
            opposite = run_reference(Perturbation(-size, comparison.clipping_ratios))
            wider = functools.partial(Reference, wanted, again, opposite)
            comparison = _or_our_fault(wider, captures, hints, folder)
        yield comparison
        if comparison.differs or comparison.faults:
            return


def _or_our_fault(
    reference: Callable[[], Reference], captures: Sequence[Capture], hints: Hints, folder: str
) -> Comparison:
    try:
        return compare(reference(), captures, hints, folder)
    except UsageError:
        raise
    except Exception:
        return Comparison(len(captures), faults=[traceback.format_exc()])


def compare(reference: Reference, captures: Sequence[Capture], hints: Hints, folder: str) -> Comparison:
    """Raises `UsageError` if it would pass having compared nothing, or no gradient of a backward pass."""
    captures = assemble(captures, hints, folder)
    faults = [*reference.faults, *(fault for capture in captures for fault in capture.faults)]
    if not faults:
        hints.require_use([reference.capture, *captures])
    run = _RanksRun(reference, captures, hints)
    with torch.no_grad():
        results = sorted([*run.weights(), *run.activations(), *run.records()], key=lambda r: r.order)
        ratios = excuse_norms_rounding(results)
        excuse(results)
        results = sorted([*results, *run.backward(results), *run.unmatched()], key=lambda r: r.order)
    doubt_last_sum(results)
    classes = dict(reference.capture.classes)
    for capture in captures:
        classes.update(capture.classes)
    steps = max(capture.steps for capture in captures), reference.capture.steps
    skipped_unlike = any(capture.skipped != reference.capture.skipped for capture in captures)
    comparison = Comparison(len(captures), results, classes, steps, skipped_unlike, ratios, faults)
    if not comparison.differs and not faults:
        _require_values(comparison, any(each.ran_backward for each in (reference.capture, *captures)))
    return comparison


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
        self._weights = [histories(capture) for capture in captures]
        # Each stage of a pipeline may build the whole model, and use only its own layers.
        for name in reference.weights:
            holders = [rank for rank, weights in enumerate(self._weights) if name in weights]
            idle = [rank for rank in holders if not _is_used(self._weights[rank][name], captures[rank])]
            if len(idle) < len(holders):
                for rank in idle:
                    del self._weights[rank][name]
        left_in = {n: own for n, own in reference.weights.items() if not hints.leaves_out(own.pieces[0])}
        self._wanted_inside = _parameters_by_module(left_in)
        self._inside = [_parameters_by_module(weights) for weights in self._weights]
        self._comparer = ActivationComparer(reference.perturbation)
        self._first_calls: dict[str, Piece] = {}
        """By the name of a module, and of each of its inputs and outputs."""
        for piece in reference.capture.pieces:
            if piece.phase is Phase.FORWARD:
                self._first_calls.setdefault(piece.module, piece)
                self._first_calls.setdefault(piece.name, piece)

    def _wanted(self, phase: Phase) -> Iterator[tuple[Key, list[Piece]]]:
        for key, pieces in self._reference.wanted.items():
            if key[1] is phase and not self._hints.leaves_out(pieces[0]):
                yield key, pieces

    def _ordered(self, result: TensorResult, piece: Piece) -> TensorResult:
        result.order = (piece.step, _FORWARD, self._reference.positions[id(piece)])
        return result

    def _call_around(self, module: str) -> Piece | None:
        """Its own first call, or for one that is compiled or never called, that of the nearest around it."""
        while module not in self._first_calls and module not in ("", LOOSE):
            module = module.rpartition(".")[0]
        return self._first_calls.get(module)

    def _backwards(self, call: Piece | None) -> int:
        """The backward pass meets the modules in reverse."""
        return -self._reference.positions[id(call)] if call else 1

    def weights(self) -> Iterator[TensorResult]:
        for at, (name, wanted) in enumerate(self._reference.weights.items()):
            if self._hints.leaves_out(wanted.pieces[0]) or wanted.is_empty:
                continue
            found = {rank: weights[name] for rank, weights in enumerate(self._weights) if name in weights}
            found = {rank: history for rank, history in found.items() if not history.is_empty}
            call = self._call_around(wanted.pieces[0].module)
            place = self._backwards(call), 0, -at
            orders = {
                Phase.START: (_START, at),
                Phase.GRADIENT: (_BACKWARD, *place),
                Phase.CLIPPED: (_CLIPPED, *place),
                Phase.TERM: (_TERM, *place),
                Phase.UPDATE: (_UPDATE, at),
            }
            for result in compare_weight(self._reference, name, found):
                if not self._hints.leaves_out(result.piece):
                    line = call.line if call and not result.piece.is_late else ""
                    piece = result.piece = dataclasses.replace(result.piece, line=line)
                    result.order = (piece.step, *orders[piece.phase])
                    yield result

    def _activation(self, key: Key) -> Activation:
        wanted = self._reference.wanted[key]
        # A pipeline's stage has the model's name, and only some of its layers.
        module = wanted[0].module
        found = {
            rank: tensors[key]
            for rank, tensors in enumerate(self._tensors)
            if key in tensors and self._wanted_inside[module] <= self._inside[rank][module]
        }
        return Activation(wanted, self._reference.again(key), found)

    def backward(self, results: Sequence[TensorResult]) -> Iterator[TensorResult]:
        """Up to the first difference among the other results."""
        links, weights = defaultdict(list), defaultdict(list)
        for at, (key, pieces) in enumerate(self._wanted(Phase.BACKWARD)):
            call = self._first_calls.get(pieces[0].name)
            order = key[0], _BACKWARD, self._backwards(call), 1, at
            is_end = pieces[0].is_leaf or (call is not None and call.is_data)
            links[key[0]].append(Link(order, self._activation(key), is_end))
        for result in results:
            if result.piece.phase is Phase.GRADIENT:
                weights[result.piece.step].append(result)
        first = next((r.order for r in results if r.agreement is Agreement.DIFFERS), (math.inf,))
        self._comparer.locator.hurried = False
        for step in sorted(links):
            if (step, _BACKWARD) > first:
                return
            yield from compare_backward(
                self._comparer, sorted(links[step], key=lambda k: k.order), weights[step]
            )

    def activations(self) -> Iterator[TensorResult]:
        comparer = self._comparer
        # One module's output is often the next one's input.
        done: dict[object, tuple[TensorResult, int]] = {}
        for key, wanted in self._wanted(Phase.FORWARD):
            first, activation = wanted[0], self._activation(key)
            if not (whole := activation.found):
                fact = "no rank called it, or only in compiled code"
                if any(key in tensors for tensors in self._tensors):
                    fact = "no rank has the whole module"
                yield self._ordered(TensorResult(first, Agreement.UNMATCHED, fact=fact), first)
                continue
            content = tuple(
                tuple((piece.values, piece.placement) for piece in pieces)
                for pieces in (wanted, *whole.values())
            )
            if (content, tuple(whole)) not in done:
                done[content, tuple(whole)] = comparer.compare(activation)
            result, call = done[content, tuple(whole)]
            piece = wanted[call]
            # The ranks' line, since theirs is the code in doubt.
            own = whole[min(result.ranks or whole)]
            line, drew = own[min(call, len(own) - 1)].line, piece.after_draw or any(p.after_draw for p in own)
            in_training = all(each.in_training for each in wanted)
            shown = dataclasses.replace(piece, line=line, after_draw=drew, in_training=in_training)
            result = dataclasses.replace(result, piece=shown)
            if result.agreement is Agreement.DIFFERS and piece.is_output:
                comparer.locator.hurried |= not (result.may_be_local or result.is_statistic)
            yield self._ordered(result, piece)

    def records(self) -> Iterator[TensorResult]:
        # By the count in their names, since a stage that has no optimizer counts no steps.
        found: dict[str, dict[int, Piece]] = defaultdict(dict)
        for rank, tensors in enumerate(self._tensors):
            for (_, phase, name), pieces in tensors.items():
                if phase is Phase.RECORD and not self._hints.leaves_out(pieces[0]):
                    found[name][rank] = pieces[0]
        for key, (wanted, *_) in self._wanted(Phase.RECORD):
            by_rank = found.pop(wanted.name, {})
            rank, piece = next(iter(by_rank.items()), (0, None))
            if broken := tuple(rank for rank, own in by_rank.items() if _is_broken(own, wanted)):
                result = TensorResult(
                    wanted, Agreement.DIFFERS, ranks=broken, fact="it holds NaN or infinity"
                )
            elif piece is None:
                result = TensorResult(wanted, Agreement.DIFFERS, fact="no rank recorded it")
            elif piece.values.shape != wanted.values.shape:
                fact = f"its shape is {list(piece.values.shape)}, not {list(wanted.values.shape)}"
                result = TensorResult(wanted, Agreement.DIFFERS, ranks=(rank,), fact=fact)
            else:
                ours, theirs, noise = piece.values.load(), wanted.values.load(), self._reference.noise(key)
                if ours.numel() < FEW:
                    noise = dataclasses.replace(noise, level=2 * noise.level)
                whole = tuple(map(range, theirs.shape))
                result = judged(wanted, [fit(Part((rank,), ours), theirs, whole, noise)], noise)
                if ours.numel() == 1 and result.agreement is Agreement.DIFFERS:
                    result.cause = f"It is {ours.item():.7g} against {theirs.item():.7g}."
            yield self._ordered(result, wanted)
        for rank, piece in (next(iter(by_rank.items())) for by_rank in found.values()):
            fact = "the reference did not record it"
            yield TensorResult(piece, Agreement.DIFFERS, ranks=(rank,), fact=fact, order=(piece.step, _EXTRA))

    def unmatched(self) -> Iterator[TensorResult]:
        """What the user left out, and what only the ranks have."""
        wanted = self._reference.wanted
        for key, pieces in {k: v for tensors in (*self._tensors, wanted) for k, v in tensors.items()}.items():
            if self._hints.leaves_out(pieces[0]) and key[1] is not Phase.RESCALED:
                fact = LEFT_OUT
            elif key not in wanted and key[1] in (Phase.START, Phase.FORWARD) and not pieces[0].is_late:
                fact = "the reference has no such tensor"
            else:
                continue
            yield TensorResult(pieces[0], Agreement.UNMATCHED, fact=fact, order=(key[0], _EXTRA, 1))


def _is_used(history: WeightHistory, capture: Capture) -> bool:
    start, *later = history.pieces
    return start.module in capture.classes or any(
        piece.values.path if piece.phase in OF_GRADIENTS else piece.values != start.values for piece in later
    )


def _is_broken(record: Piece, wanted: Piece) -> bool:
    """An infinity that the reference has too is meant, as for the best loss so far."""
    values = record.values.load()
    meant = values == wanted.values.load() if record.values.shape == wanted.values.shape else False
    return not (values.isfinite() | meant).all()


def _require_values(comparison: Comparison, ran_backward: bool) -> None:
    """Equal starting weights and equal data show nothing, and equal outputs show nothing of training."""
    computed = [r for r in comparison.results if r.piece.phase is not Phase.START and not r.piece.is_data]
    training = [
        r for r in computed if r.piece.phase in (*OF_GRADIENTS, Phase.UPDATE) and not r.piece.is_buffer
    ]
    if broken := [r.piece for r in training if r.piece.phase is Phase.UPDATE and r.tolerance == math.inf]:
        raise UsageError(
            f"The reference's {broken[0].name} is NaN or infinite after step {broken[0].step}, "
            "so nothing after it can be compared. Fix the run on one rank first."
        )
    phases = OF_GRADIENTS if training else (Phase.BACKWARD,)
    gradients = [result for result in computed if result.piece.phase in phases]
    compared = (r.agreement is Agreement.AGREES or r.summed_over or r.may_be_local for r in gradients)
    if any(compared):
        return
    if ran_backward and not any(result.fact == LEFT_OUT for result in gradients):
        why = f"The first is {gradients[0].piece.label}: {gradients[0].fact}." if gradients else _UNSEEN
        raise UsageError(f"A backward pass ran, but no gradient could be compared. {why}")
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
