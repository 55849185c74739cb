"""Attention on the host, which never holds all the scores. Tensors are [batch, head, position, width]."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_aten = torch.ops.aten
_SCORES_AT_ONCE = 1 << 22


class Settings(NamedTuple):
    scale: float | None
    dropout: float
    behind: int | None = None
    ahead: int | None = None
    """How far from its own position a query sees. Causal attention sees 0 ahead."""
    from_end: bool = False
    """Whether the last query has the position of the last key, and not the first that of the first."""


def forward(
    settings: Settings, seed: int, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output and the logsumexp, in float32."""
    query, key, value, bias = _widened(query, key, value, bias)
    if _cpu_has_kernel(settings, query, key, value):
        output, logsumexp = _aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, settings.ahead == 0, attn_mask=bias, scale=settings.scale
        )
        return output, logsumexp
    output, logsumexp = query.new_empty(*query.shape[:3], value.size(3)), query.new_empty(query.shape[:3])
    for rows, scores, kept in _blocks(settings, seed, query, key, bias):
        logsumexp[:, :, rows] = scores.logsumexp(3)
        output[:, :, rows] = _probabilities(scores, logsumexp[:, :, rows]).mul_(kept) @ value
    return output, logsumexp


def backward(
    settings: Settings,
    seed: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    output: Tensor,
    logsumexp: Tensor,
    gradient: Tensor,
    of_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of query, key and value, in float32. It fills `of_bias`."""
    groups = key.size(1)
    query, key, value, bias = _widened(query, key, value, bias)
    output, gradient = output.float(), gradient.float()
    if of_bias is None and _cpu_has_kernel(settings, query, key, value):
        # The CPU's kernel counts on the layout in which it makes this itself.
        logsumexp = logsumexp.transpose(1, 2).contiguous().transpose(1, 2)
        of_query, of_key, of_value = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(gradient, query, key, value, output, logsumexp, 0.0, settings.ahead == 0),
            attn_mask=bias,
            scale=settings.scale,
        )
    else:
        of_query, of_key, of_value = map(torch.zeros_like, (query, key, value))
        scale, expected = _scale(settings, query), (gradient * output).sum(3, keepdim=True)
        for rows, scores, kept in _blocks(settings, seed, query, key, bias):
            weights, incoming = _probabilities(scores, logsumexp[:, :, rows]), gradient[:, :, rows]
            of_value += (weights * kept).mT @ incoming
            of_scores = (incoming @ value.mT).mul_(kept).sub_(expected[:, :, rows]).mul_(weights)
            of_query[:, :, rows] = of_scores @ key * scale
            of_key += of_scores.mT @ query[:, :, rows] * scale
            if of_bias is not None:
                of_bias[:, :, rows] = of_scores
    return of_query, of_key.unflatten(1, (groups, -1)).sum(2), of_value.unflatten(1, (groups, -1)).sum(2)


def _widened(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    key, value = (each.float().repeat_interleave(query.size(1) // each.size(1), 1) for each in (key, value))
    if bias is not None:
        # A mask is usually one matrix, expanded for every head, and converting that would write each out.
        distinct = bias[tuple(slice(None if stride else 1) for stride in bias.stride())]
        bias = distinct.float().expand(*query.shape[:3], key.size(2))
    return query.float(), key, value, bias


def _cpu_has_kernel(settings: Settings, query: Tensor, key: Tensor, value: Tensor) -> bool:
    from_start = not settings.from_end or query.size(2) == key.size(2)
    plain = settings.behind is None and (settings.ahead is None or (settings.ahead == 0 and from_start))
    filled = query.numel() > 0 and key.numel() > 0
    return plain and filled and not settings.dropout and query.size(3) == value.size(3)


def _scale(settings: Settings, query: Tensor) -> float:
    return 1 / math.sqrt(query.size(3)) if settings.scale is None else settings.scale


def _blocks(
    settings: Settings, seed: int, query: Tensor, key: Tensor, bias: Tensor | None
) -> Iterator[tuple[slice, Tensor, Tensor | float]]:
    """Some queries at a time: their scores, and the factors of their dropout."""
    queries, keys = query.size(2), key.size(2)
    step = max(1, _SCORES_AT_ONCE // max(1, query.size(0) * query.size(1) * keys))
    own = torch.arange(queries, device="cpu")[:, None] + (keys - queries if settings.from_end else 0)
    generator = torch.Generator().manual_seed(seed)
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        scores = (query[:, :, rows] * _scale(settings, query)) @ key.mT
        if bias is not None:
            scores += bias[:, :, rows]
        distance = torch.arange(keys, device="cpu") - own[rows]
        if settings.ahead is not None:
            scores.masked_fill_(distance > settings.ahead, -math.inf)
        if settings.behind is not None:
            scores.masked_fill_(distance < -settings.behind, -math.inf)
        kept: Tensor | float = 1.0
        if chance := settings.dropout:
            kept = torch.empty_like(scores).bernoulli_(1 - chance, generator=generator).div_(1 - chance or 1)
        yield rows, scores, kept


def _probabilities(scores: Tensor, logsumexp: Tensor) -> Tensor:
    """A query that sees no key gets zeros."""
    return scores.sub_(logsumexp.masked_fill(logsumexp == -math.inf, 0)[..., None]).exp_()
