"""The CUDA extensions of DeepSpeed and flash_attn, where one of torch's operators computes the same.

The libraries' Python stays their own. The rest of each extension is refused by name.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import math
import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from everyrank._core.system.patching import when_imported, wrap
from everyrank._virtual_gpu.refusals import refusing


def install() -> None:
    when_imported("deepspeed.ops.op_builder.builder", _serve_deepspeed)
    if importlib.util.find_spec("flash_attn"):
        extension = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("flash_attn_2_cuda", None))
        vars(extension).update(
            fwd=_flash,
            varlen_fwd=_flash_packed,
            bwd=_flash_backward,
            varlen_bwd=_flash_packed_backward,
            fwd_kvcache=refusing("flash_attn_with_kvcache"),
        )
        sys.modules[extension.__name__] = extension


def _serve_deepspeed(builders: Any) -> None:
    def around_load(plain: Any) -> Any:
        def load(builder: Any, *arguments: Any, **keywords: Any) -> Any:
            if builder.name == "fused_adam":
                return SimpleNamespace(multi_tensor_adam=_adam)
            if _has_kernels(builder):
                refusing(f"DeepSpeed's CUDA extension {builder.name}")()
            return plain(builder, *arguments, **keywords)

        return load

    wrap(builders.OpBuilder, "load", around_load)
    # Its import asks this of each extension, and would warn for each that there is no nvcc.
    wrap(
        builders.CUDAOpBuilder,
        "is_compatible",
        lambda plain: (
            lambda builder, *arguments, **keywords: (
                builder.name == "fused_adam"
                if _has_kernels(builder)
                else plain(builder, *arguments, **keywords)
            )
        ),
    )


def _has_kernels(builder: Any) -> bool:
    """In some versions, the builders of the CPU's optimizers also derive from CUDA's."""
    bases = {base.__name__ for base in type(builder).__mro__}
    return "CUDAOpBuilder" in bases and "TorchCPUOpBuilder" not in bases


def _adam(chunk: int, overflow: Tensor, lists: list[list[Tensor]], *settings: Any) -> None:
    lr, beta1, beta2, eps, step, decoupled, corrects_bias, decay = settings
    # An extension writes behind autograd's back.
    gradients, weights, means, squares = ([tensor.data for tensor in each] for each in lists)
    steps = [
        torch.full((), step if corrects_bias else math.inf, dtype=torch.float32, device=weights[0].device)
    ]
    fused = torch._fused_adamw_ if decoupled else torch._fused_adam_
    tensors: Any = weights, gradients, means, squares, [], steps * len(weights)
    fused(
        *tensors,
        lr=float(lr),
        beta1=beta1,
        beta2=beta2,
        weight_decay=decay,
        eps=eps,
        amsgrad=False,
        maximize=False,
    )


# torch's operators are built from the same kernels. The arguments are those of flash_attn 2.7 and later.


def _flash(q: Tensor, k: Tensor, v: Tensor, out: None, alibi: Tensor | None, *others: Any) -> Any:
    dropout, scale, *others = others  # type: ignore[assignment]
    lengths = q.size(1), k.size(1)
    return _flash_packed(q, k, v, out, *[None] * 5, alibi, *lengths, dropout, scale, False, *others)


def _flash_packed(q: Tensor, k: Tensor, v: Tensor, out: None, *others: Any) -> tuple[Tensor, ...]:
    q_starts, k_starts, used, padding, pages, alibi, most_q, most_k, dropout, scale, _, *rest = others
    causal, left, right, softcap, probabilities, _ = rest
    _refuse(seqused_k=used, leftpad_k=padding, block_table=pages, alibi_slopes=alibi, softcap=softcap or None)
    _refuse(return_attn_probs=probabilities or None)
    result, logsumexp, state, _, unused = torch.ops.aten._flash_attention_forward(
        *(q, k, v, q_starts, k_starts, most_q, most_k, dropout, causal, False), **_options(scale, left, right)
    )
    return result, logsumexp, unused, state.view(torch.int64)


def _flash_backward(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, (alibi, dropout, scale, *others) = arguments[:9], arguments[9:]
    lengths = tensors[1].size(1), tensors[2].size(1)
    return _flash_packed_backward(*tensors, None, None, alibi, *lengths, dropout, scale, False, *others)


def _flash_packed_backward(*arguments: Any) -> tuple[Tensor, ...]:
    saved, targets, (q_starts, k_starts, _, most_q, most_k, dropout, scale, _, *rest) = (
        arguments[:6],
        arguments[6:9],
        arguments[9:],
    )
    causal, left, right, _, _, _, state = rest
    logsumexp = saved[-1]
    state = logsumexp.new_zeros(2, dtype=torch.int64) if state is None else state
    gradients = torch.ops.aten._flash_attention_backward(
        *(*saved, q_starts, k_starts, most_q, most_k, dropout, causal, state.view(torch.uint64), state[0]),
        **_options(scale, left, right),
    )
    filled = (new if old is None else old.copy_(new) for old, new in zip(targets, gradients, strict=True))
    # The last is a workspace, which callers drop.
    return *filled, logsumexp.new_empty(0)


def _options(scale: float, left: int, right: int) -> dict[str, Any]:
    return {"scale": scale, "window_size_left": left, "window_size_right": right}


def _refuse(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            refusing(f"flash_attn with {name}")()
