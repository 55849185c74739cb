"""Which kernel serves ``scaled_dot_product_attention``, by the rules of torch's ``sdp_utils.cpp``.

It matters beyond memory: DTensor and context parallelism know the fused operators by name.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _SDPBackend as Backend

from everyrank._core.model.cards import Card
from everyrank._virtual_gpu.operators import kernel

_HALVES = (torch.float16, torch.bfloat16)
_USUAL_ORDER = torch._C._get_sdp_priority_order()
_MATH, _FLASH, _EFFICIENT, _CUDNN = range(4)
"""The values of `SDPBackend`."""


class _Call(NamedTuple):
    """It has the fields of torch's `SDPAParams`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None
    dropout: float
    is_causal: bool
    enable_gqa: bool


def install() -> None:
    vars(torch._C).update(
        _is_flash_attention_available=lambda: True,
        _can_use_flash_attention=functools.partial(_can_use, _FLASH),
        _can_use_mem_efficient_attention=functools.partial(_can_use, _EFFICIENT),
        _can_use_cudnn_attention=functools.partial(_can_use, _CUDNN),
    )


def reset(card: Card) -> None:
    cudnn_first = card.capability >= (9, 0) and torch.__version__ >= "2.9"
    order = sorted(_USUAL_ORDER, key=lambda backend: backend != _CUDNN) if cudnn_first else _USUAL_ORDER
    torch._C._set_sdp_priority_order(order)


@kernel("_fused_sdp_choice")
def _choose(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> int:
    call = _Call(query, key, value, mask, dropout, causal, enable_gqa)
    for backend in torch._C._get_sdp_priority_order():
        if backend == _MATH and torch.backends.cuda.math_sdp_enabled():
            return _MATH
        if backend in _OBSTACLES and _can_use(backend, call, False):
            return int(backend)
    for backend in _OBSTACLES:
        _can_use(backend, call, True)
    raise RuntimeError("No available kernel. Aborting execution.")


def _can_use(backend: int, call: Any, explain: bool) -> bool:
    obstacle = next(_OBSTACLES[backend](call), None)
    if obstacle and explain:
        warnings.warn(f"{Backend(backend).name} is not used, because {obstacle}.", stacklevel=2)
    return not obstacle


def _common(call: _Call, enabled: bool, dtypes: tuple[torch.dtype, ...], groups: bool) -> Iterator[str]:
    query, key, value = tensors = call.query, call.key, call.value
    if not enabled:
        yield "it has been disabled"
    if any(not each.is_cuda or each.dim() != 4 for each in tensors):
        yield "query, key and value must be CUDA tensors of 4 dimensions"
    if query.dtype not in dtypes or not query.dtype == key.dtype == value.dtype:
        yield f"it takes only {' or '.join(map(str, dtypes))}"
    if query.size(2) == 0 or key.size(2) == 0:
        yield "a sequence is empty"
    if query.size(3) != key.size(3) or any(each.stride(3) != 1 and each.size(3) != 1 for each in tensors):
        yield "query and key must have one width, and the last dimension must have a stride of 1"
    if not query.size(0) == key.size(0) == value.size(0):
        yield "the batch sizes differ"
    heads = query.size(1) % key.size(1) == 0 if groups and call.enable_gqa else query.size(1) == key.size(1)
    if not heads or key.size(1) != value.size(1):
        yield "the numbers of heads differ"


def _flash(call: _Call) -> Iterator[str]:
    yield from _common(call, torch.backends.cuda.flash_sdp_enabled(), _HALVES, groups=True)
    if call.attn_mask is not None:
        yield "it takes no attn_mask"
    if call.query.size(3) != call.value.size(3) or call.query.size(3) > 256:
        yield "the heads must have one width, of 256 at most"
    if call.is_causal and call.query.size(2) != call.key.size(2):
        yield "is_causal needs as many keys as queries"


def _efficient(call: _Call) -> Iterator[str]:
    enabled = torch.backends.cuda.mem_efficient_sdp_enabled()
    yield from _common(call, enabled, (*_HALVES, torch.float32), groups=False)
    multiple = 16 // call.query.dtype.itemsize
    if call.query.size(3) % multiple or call.value.size(3) % multiple:
        yield f"the heads' width must be a multiple of {multiple}"
    if call.attn_mask is not None and call.attn_mask.stride(-1) != 1:
        yield "the mask's last dimension must have a stride of 1"


def _cudnn(call: _Call) -> Iterator[str]:
    yield from _common(call, torch.backends.cuda.cudnn_sdp_enabled(), _HALVES, groups=True)
    if call.query.is_nested:
        yield "it takes no nested tensors"
    if any(width % 8 or width > 128 for width in (call.query.size(3), call.value.size(3))):
        yield "the heads' width must be a multiple of 8, and 128 at most"
    if call.key.size(2) == 1 or (call.dropout and call.query.size(2) == 1):
        yield "a sequence has only one element"
    if call.attn_mask is not None and (call.attn_mask.requires_grad or call.attn_mask.dim() not in (2, 4)):
        yield "the mask must have 2 or 4 dimensions, and need no gradient"
    if torch.get_deterministic_debug_mode() == 2:
        yield "it is not deterministic"


_OBSTACLES = {_EFFICIENT: _efficient, _FLASH: _flash, _CUDNN: _cudnn}
