"""A card runs recurrent modules through cuDNN: one kernel for a whole layer, and not many for each step.

That is faster here too. cuDNN also refuses some things that torch's own cells allow.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from everyrank._core.system.patching import wrap
from everyrank._virtual_gpu import kernels

Layer = Callable[..., tuple[Tensor, ...]]
"""From the input, the states and the weights to the output and the last states, on the CPU."""


def install() -> None:
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        wrap(torch._VF, name, _like_cudnn)


def _like_cudnn(plain: Any) -> Any:
    def run(input: Tensor, *others: Any) -> Any:
        traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
        if traced or type(input) not in (Tensor, nn.Parameter) or not input.is_cuda:
            return plain(input, *others)
        # A packed sequence has its batch sizes before the state, and no batch_first.
        packed = isinstance(others[2], list)
        given: Any = (*others, False) if packed else (None, *others)
        sizes, state, weights, biased, layers, dropout, training, both_ways, batch_first = given
        states = [state] if isinstance(state, Tensor) else list(state)
        tensors = [input, *states, *weights]
        if torch.is_autocast_enabled("cuda"):
            # Whichever dtype it was asked for.
            tensors = [each if each.dtype == torch.float64 else each.half() for each in tensors]
        mixed = len({(each.dtype, each.device) for each in tensors}) > 1
        if mixed or not input.numel() or not torch.backends.cudnn.enabled:
            return plain(input, *others)
        if not all(each.is_contiguous() for each in states):
            raise RuntimeError("rnn: hx is not contiguous")

        # A queued or captured kernel must keep no CUDA tensor.
        kinds = len(states)

        def layer(input: Tensor, *rest: Tensor) -> Any:
            arguments = (
                rest[0] if kinds == 1 else rest[:2],
                list(rest[kinds:]),
                biased,
                1,
                0.0,
                training,
                both_ways,
            )
            return plain(input, sizes, *arguments) if packed else plain(input, *arguments, False)

        output = tensors[0].transpose(0, 1) if batch_first else tensors[0]
        firsts = [each.chunk(layers) for each in tensors[1 : 1 + kinds]]
        weights, count, lasts = tensors[1 + kinds :], len(weights) // layers, []
        for at, first in enumerate(zip(*firsts, strict=True)):
            output = nn.functional.dropout(output, dropout, training and at > 0)
            own = weights[at * count : (at + 1) * count]
            output, *last = _apply(layer, training, kinds, output, *first, *own)
            lasts.append(last)
        return output.transpose(0, 1) if batch_first else output, *map(torch.cat, zip(*lasts, strict=True))

    return run


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, layer: Layer, training: bool, states: int, *given: Tensor
    ) -> tuple[Tensor, ...]:
        input, hidden, first_weight = given[0], given[1], given[1 + states]
        steps, directions = input.shape[:-1], len(hidden)
        results = [
            input.new_empty(*steps, directions * hidden.size(-1)),
            *map(torch.empty_like, given[1 : 1 + states]),
        ]
        kernels.launch("cudnn_rnn", functools.partial(_forward, layer, len(given)), given, results)
        # cuDNN keeps each step's gates for the backward pass. They are counted, and computed again.
        gates = input.new_empty(*steps, directions * len(first_weight)) if training else None
        context.layer, context.training = layer, training
        context.save_for_backward(gates, *given)
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        if not context.training:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        _, *given = context.saved_tensors
        gradients = list(map(torch.empty_like, given))
        run = functools.partial(_backward, context.layer, len(given))
        kernels.launch("cudnn_rnn_backward", run, [*given, *incoming], gradients)
        return None, None, None, *gradients


_apply: Any = _Layer.apply


def _forward(layer: Layer, count: int, *views: Tensor) -> None:
    with torch.no_grad():
        _copy(layer(*map(_wide, views[:count])), views[count:])


def _backward(layer: Layer, count: int, *views: Tensor) -> None:
    given = [_wide(view).detach().requires_grad_() for view in views[:count]]
    with torch.enable_grad():
        gradients = torch.autograd.grad(layer(*given), given, list(map(_wide, views[count:-count])))
    _copy(gradients, views[-count:])


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _copy(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
