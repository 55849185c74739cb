"""A card runs recurrent modules through cuDNN, which refuses some things that torch's own cells allow."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_leaves, tree_map_only

from everyrank._core.system.patching import wrap


def install() -> None:
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        wrap(torch._VF, name, _like_cudnn)


def _like_cudnn(plain: Any) -> Any:
    def run(*arguments: Any) -> Any:
        if not arguments[0].is_cuda or not torch.backends.cudnn.enabled or torch.compiler.is_compiling():
            return plain(*arguments)
        # A packed sequence has its batch sizes before the state.
        state, training = (
            (arguments[2], arguments[7]) if isinstance(arguments[3], list) else (arguments[1], arguments[6])
        )
        if not all(each.is_contiguous() for each in tree_leaves(state)):
            raise RuntimeError("rnn: hx is not contiguous")

        def guarded(tensor: Tensor) -> Any:
            return _Input.apply(tensor, training) if tensor.requires_grad else tensor

        # Autocast gives cuDNN float16, whichever dtype it was asked for.
        with torch.autocast("cuda", torch.float16, enabled=torch.is_autocast_enabled("cuda")):
            return plain(*tree_map_only(Tensor, guarded, arguments))

    return run


class _Input(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, training: bool) -> Tensor:
        context.training = training
        return tensor

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if not context.training:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return gradient, None
