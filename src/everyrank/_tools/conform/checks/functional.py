"""The collectives that return a new tensor, and their gradients."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed.nn.functional as differentiable
from torch import Tensor

from everyrank._core.compat.torch_groups import functional_collective as call
from everyrank._tools.conform.checks import reference
from everyrank._tools.conform.checks.collectives import uneven_pairs
from everyrank._tools.conform.checks.reference import join
from everyrank._tools.conform.checks.running_case import RunningCase


@dataclass
class _Promised:
    """A functional collective's result, which can be waited for as work is."""

    tensor: Any

    def wait(self) -> None:
        # Where torch returns a plain tensor, it has waited already.
        if hasattr(self.tensor, "wait"):
            self.tensor = self.tensor.wait()


def _expect(t: RunningCase, output: Tensor, expected: Tensor) -> _Promised:
    promised = _Promised(output)
    t.later(lambda: t.compare(promised.tensor, expected, "the result"))
    return promised


def functional_broadcast(t: RunningCase) -> _Promised:
    values = t.draw()
    return _expect(t, call("broadcast", t.give(values[t.rank]), t.root, t.group), values[t.root])


def functional_all_reduce(t: RunningCase) -> _Promised:
    values = t.draw(terms=t.size)
    output = call("all_reduce", t.give(values[t.rank]), t.op, t.group)
    return _expect(t, output, reference.all_reduce(values, t.op))


def functional_all_gather(t: RunningCase) -> _Promised:
    values = t.draw()
    return _expect(t, call("all_gather_tensor", t.give(values[t.rank]), 0, t.group), join(values))


def functional_reduce_scatter(t: RunningCase) -> _Promised:
    values = t.draw_pairs(terms=t.size)
    output = call("reduce_scatter_tensor", t.give(join(values[t.rank])), t.op, 0, t.group)
    return _expect(t, output, reference.reduce_scatter(values, t.op, t.rank))


def functional_all_to_all(t: RunningCase) -> _Promised:
    values = uneven_pairs(t)
    received, sent = reference.all_to_all(values, t.rank), values[t.rank]
    splits = [len(part) for part in received], [len(part) for part in sent]
    return _expect(t, call("all_to_all_single", t.give(join(sent)), *splits, t.group), join(received))


def _differentiate(
    t: RunningCase, real: Callable[[Tensor], Tensor], plain: Callable[[list[Tensor], int], Tensor]
) -> None:
    """The gradient must be the one that autograd finds through the reference, for the loss of all ranks."""
    with torch.enable_grad():
        inputs = [each.clone().requires_grad_() for each in t.draw(shape=(2 * t.size, 3), terms=t.size)]
        outputs = [plain(inputs, rank) for rank in range(t.size)]
        upstream = t.draw(shape=tuple(outputs[0].shape), terms=t.size)
        (gradient,) = torch.autograd.grad(outputs, inputs[t.rank], upstream, materialize_grads=True)

        tensor = t.place(inputs[t.rank].detach()).requires_grad_()
        # Arithmetic on the result is what waits for it.
        output = real(tensor) * 1
        output.backward(t.place(upstream[t.rank]))
    t.compare(output, outputs[t.rank].detach(), "the result")
    t.compare(None if tensor.grad is None else tensor.grad * 1, gradient, "the gradient")


def _cut(inputs: list[Tensor]) -> list[tuple[Tensor, ...]]:
    return [each.chunk(len(inputs)) for each in inputs]


def autograd_broadcast(t: RunningCase) -> None:
    _differentiate(
        t,
        lambda tensor: differentiable.broadcast(tensor, t.world_root, t.group),
        lambda inputs, _: inputs[t.root].clone(),
    )


def autograd_all_reduce(t: RunningCase) -> None:
    _differentiate(
        t,
        lambda tensor: differentiable.all_reduce(tensor, group=t.group),
        lambda inputs, _: reference.all_reduce(inputs, "sum").clone(),
    )


def autograd_all_gather(t: RunningCase) -> None:
    _differentiate(
        t,
        lambda tensor: call("all_gather_tensor_autograd", tensor, 0, t.group),
        lambda inputs, _: join(inputs),
    )


def autograd_reduce_scatter(t: RunningCase) -> None:
    _differentiate(
        t,
        lambda tensor: call("reduce_scatter_tensor_autograd", tensor, "sum", 0, t.group),
        lambda inputs, rank: reference.reduce_scatter(_cut(inputs), "sum", rank),
    )


def autograd_all_to_all(t: RunningCase) -> None:
    _differentiate(
        t,
        lambda tensor: call("all_to_all_single_autograd", tensor, None, None, t.group),
        lambda inputs, rank: join(reference.all_to_all(_cut(inputs), rank)),
    )
