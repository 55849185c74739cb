"""The fused operators: flash, memory-efficient and cuDNN's. Each allocates what its kernel does on a card."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from everyrank._virtual_gpu import kernels
from everyrank._virtual_gpu.attention import arithmetic
from everyrank._virtual_gpu.attention.arithmetic import Settings
from everyrank._virtual_gpu.operators import kernel
from everyrank._virtual_gpu.refusals import refusing

_SINCE_2_7 = torch.__version__ >= "2.7"
_HALVES = (torch.float16, torch.bfloat16)

# These two launch the kernels, on tensors that are [batch, head, position, width].


def _attend(
    settings: Settings,
    seed: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    longest: float = math.inf,
    **inputs: Any,
) -> None:
    def run(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        logsumexp: Tensor,
        seed: Tensor | None = None,
        bias: Tensor | None = None,
        **packing: Tensor,
    ) -> None:
        output.zero_()
        logsumexp.zero_()
        for number, queries, keys in _sequences(seed, **packing):
            if (length := queries(query).size(2)) > longest:
                raise RuntimeError(
                    f"A sequence has {length} queries, which is more than max_seqlen_q. A GPU would leave "
                    "the output of the last ones unwritten."
                )
            results = arithmetic.forward(settings, number, queries(query), keys(key), keys(value), bias)
            queries(output).copy_(results[0])
            queries(logsumexp)[..., : results[1].size(2)].copy_(results[1][..., : logsumexp.size(2)])

    inputs["seed"] = seed if settings.dropout else None
    _launch("scaled_dot_product_attention", run, inputs, {"output": output, "logsumexp": logsumexp})


def _differentiate(
    settings: Settings, seed: Tensor, like: Callable[[Tensor], Tensor], of_bias: Tensor | None, **inputs: Any
) -> list[Tensor]:
    def run(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        logsumexp: Tensor,
        gradient: Tensor,
        of_query: Tensor,
        of_key: Tensor,
        of_value: Tensor,
        of_bias: Tensor | None = None,
        seed: Tensor | None = None,
        bias: Tensor | None = None,
        **packing: Tensor,
    ) -> None:
        for each in (of_query, of_key, of_value):
            each.zero_()
        for number, queries, keys in _sequences(seed, **packing):
            results = arithmetic.backward(
                *(settings, number, queries(query), keys(key), keys(value), bias, queries(output)),
                *(queries(logsumexp[..., : query.size(2)]), queries(gradient), of_bias),
            )
            for target, result in zip(
                (queries(of_query), keys(of_key), keys(of_value)), results, strict=True
            ):
                target.copy_(result)

    gradients = {f"of_{name}": like(inputs[name]) for name in ("query", "key", "value")}
    # The kernels add up the queries' gradient in float32.
    workspace = torch.empty_like(inputs["query"], dtype=torch.float32)
    inputs["seed"] = seed if settings.dropout else None
    _launch("the backward of scaled_dot_product_attention", run, inputs, {**gradients, "of_bias": of_bias})
    del workspace
    return list(gradients.values())


def _launch(name: str, run: Callable[..., None], reads: dict[str, Any], writes: dict[str, Any]) -> None:
    """`run` gets the tensors that are not None by their names, on the CPU."""
    seeds = {key: each for key, each in reads.items() if key == "seed" and each is not None and each.is_cpu}
    reads, writes = (
        {k: v for k, v in part.items() if v is not None and k not in seeds} for part in (reads, writes)
    )
    devices = sorted({str(each.device) for each in (reads | writes).values()})
    if len(devices) > 1:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {' and '.join(devices)}"
        )
    names = [*reads, *writes]
    kernels.launch(
        name,
        lambda *views: run(**dict(zip(names, views, strict=True)), **seeds),
        list(reads.values()),
        list(writes.values()),
    )


def _sequences(
    seed: Tensor | None,
    query_starts: Tensor | None = None,
    key_starts: Tensor | None = None,
    key_counts: Tensor | None = None,
    pages: Tensor | None = None,
) -> Iterator[tuple[int, Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]]:
    """For each sequence that is packed into the tensors: its seed, and what cuts out its queries and keys."""
    number = 0 if seed is None else int(seed.view(torch.int64).flatten()[0])
    if query_starts is None:
        yield number, lambda whole: whole, lambda whole: whole
        return
    for index, (start, end) in enumerate(itertools.pairwise(query_starts.tolist())):

        def queries(whole: Tensor, start: int = start, end: int = end) -> Tensor:
            return whole[:, :, start:end]

        def keys(whole: Tensor, index: int = index) -> Tensor:
            if pages is not None:
                whole = whole[pages[index]].transpose(0, 1).flatten(1, 2)[None]
            elif key_starts is not None:
                whole = whole[:, :, key_starts[index] : key_starts[index + 1]]
            return whole if key_counts is None else whole[:, :, : key_counts[index]]

        yield number + index, queries, keys


def _new_seed(query: Tensor, dropout: float, *shape: int) -> Tensor:
    seed = query.new_empty(shape, dtype=torch.int64)
    return seed.random_() if dropout else seed


def _swapped(tensor: Tensor) -> Tensor:
    """Between [batch, position, head, width] and [batch, head, position, width]."""
    return tensor.transpose(1, 2)


def _by_position(like: Tensor, width: int | None = None) -> Tensor:
    batch, heads, positions, own_width = like.shape
    return _swapped(like.new_empty(batch, positions, heads, width or own_width))


def _causal(causal: bool) -> int | None:
    return 0 if causal else None


# Flash attention. Packed sequences are [position, head, width].


def _flash_settings(dropout: float, causal: bool, options: dict[str, Any]) -> Settings:
    windows = (options.get(f"window_size_{side}") for side in ("left", "right"))
    behind, ahead = (None if size is None or size < 0 else size for size in windows)
    return Settings(options.get("scale"), dropout, behind, 0 if causal else ahead, from_end=True)


def _unpacked(tensor: Tensor) -> Tensor:
    return _swapped(tensor if tensor.dim() == 4 else tensor[None])


@kernel("_flash_attention_forward")
def _flash(query: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    output = torch.empty_like(query)
    logsumexp, state = _flash_into(output, query, *arguments, **options)
    return output, logsumexp, state, state.new_empty(()), query.new_empty(0)


@kernel("_flash_attention_forward_no_dropout_inplace")
def _flash_in_place(*arguments: Any, **options: Any) -> Tensor:
    return _flash_into(*arguments, **options)[0]


def _flash_into(
    output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    most_queries: int,
    most_keys: int,
    dropout: float,
    causal: bool,
    debug: bool,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    if query.dtype not in _HALVES or not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    if query.size(-1) % 8 or query.size(-1) > 256:
        raise RuntimeError("FlashAttention only supports head dimensions that are multiples of 8, up to 256")
    if any(each is not None and each.dtype != torch.int32 for each in (query_starts, key_starts)):
        raise RuntimeError("cu_seqlens_q and cu_seqlens_k must have dtype int32")
    if debug or options.get("alibi_slopes") is not None:
        refusing("Flash attention with ALiBi or a debug mask")()
    logsumexp = query.new_empty(_unpacked(query).shape[:3], dtype=torch.float32)
    # Before torch 2.7 the seed and the offset are two scalars.
    state = _new_seed(query, dropout, 2).view(torch.uint64) if _SINCE_2_7 else _new_seed(query, dropout)
    _attend(
        *(_flash_settings(dropout, causal, options), state, _unpacked(output), logsumexp),
        # The kernel is launched for whole blocks of queries.
        longest=math.inf if query_starts is None else most_queries + -most_queries % 128,
        query=_unpacked(query),
        key=_unpacked(key),
        value=_unpacked(value),
        query_starts=query_starts,
        key_starts=key_starts,
        key_counts=options.get("seqused_k"),
        pages=options.get("block_table"),
    )
    return logsumexp if query_starts is None else logsumexp[0], state


@kernel("_flash_attention_backward")
def _flash_backward(*arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    gradient, query, key, value, output, logsumexp, query_starts, key_starts, *_ = arguments
    *_, dropout, causal, state, _ = arguments
    gradients = _differentiate(
        *(_flash_settings(dropout, causal, options), state, torch.empty_like, None),
        query=_unpacked(query),
        key=_unpacked(key),
        value=_unpacked(value),
        output=_unpacked(output),
        gradient=_unpacked(gradient),
        logsumexp=logsumexp if query_starts is None else logsumexp[None],
        query_starts=query_starts,
        key_starts=key_starts,
    )
    return tuple(_swapped(each) if query_starts is None else _swapped(each)[0] for each in gradients)


@kernel("_scaled_dot_product_flash_attention")
def _flash_by_head(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    debug: bool = False,
    **options: Any,
) -> tuple[Any, ...]:
    lengths = query.size(2), key.size(2)
    output, logsumexp, *others = _flash(
        *map(_swapped, (query, key, value)), None, None, *lengths, dropout, causal, debug, **options
    )
    return _swapped(output), logsumexp, None, None, *lengths, *others


@kernel("_scaled_dot_product_flash_attention_backward")
def _flash_by_head_backward(*arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    return tuple(map(_swapped, _flash_backward(*map(_swapped, arguments[:5]), *arguments[5:], **options)))


# Memory-efficient attention. Its masks are numbered: none, causal from the start, causal from the end.


def _efficient_settings(dropout: float, mask: int, options: dict[str, Any]) -> Settings:
    behind = options["window_size"] - 1 if options.get("window_size") else None
    return Settings(options.get("scale"), dropout, behind, _causal(mask > 0), from_end=mask == 2)


@kernel("_efficient_attention_forward")
def _efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    most_queries: int | None,
    most_keys: int | None,
    dropout: float,
    mask: int,
    for_backward: bool = False,
    **options: Any,
) -> tuple[Any, ...]:
    if query.dtype not in (*_HALVES, torch.float32):
        raise RuntimeError("Only fp32, half & bf16 supported at the moment")
    if bias is not None and bias.dtype != query.dtype:
        raise RuntimeError("invalid dtype for bias - should match query's dtype")
    query, key, value = map(_swapped, (query, key, value))
    output, queries = _by_position(query, value.size(3)), query.size(2)
    padded = queries + -queries % 32 if for_backward else 0
    logsumexp = query.new_empty(*query.shape[:2], padded, dtype=torch.float32)
    seed = (
        _new_seed(query, dropout) if torch.cuda.is_current_stream_capturing() else _host_seed(query, dropout)
    )
    settings = _efficient_settings(dropout, mask, options)
    packing: dict[str, Any] = {"query_starts": query_starts, "key_starts": key_starts}
    _attend(settings, seed, output, logsumexp, query=query, key=key, value=value, bias=bias, **packing)
    return _swapped(output), logsumexp, seed, torch.empty_like(seed), queries, key.size(2)


def _host_seed(query: Tensor, dropout: float) -> Tensor:
    generator = torch.cuda.default_generators[query.get_device()]
    if dropout:
        generator.set_offset(generator.get_offset() + 4)
    return torch.tensor(hash((generator.initial_seed(), generator.get_offset())), device="cpu")


@kernel("_efficient_attention_backward")
def _efficient_backward(*arguments: Any, **options: Any) -> tuple[Tensor | None, ...]:
    gradient, query, key, value, bias, output, query_starts, key_starts, *_ = arguments
    *_, logsumexp, dropout, seed, _, mask, for_bias = arguments
    if logsumexp.size(2) < query.size(1):
        raise RuntimeError("LSE is not correctly aligned (strideH)")
    of_bias = None
    if for_bias:
        keys = bias.size(3)
        of_bias = bias.new_empty(*bias.shape[:3], keys + -keys % 16)[..., :keys]
    gradients = _differentiate(
        *(_efficient_settings(dropout, mask, options), seed, _by_position, of_bias),
        query=_swapped(query),
        key=_swapped(key),
        value=_swapped(value),
        output=_swapped(output),
        gradient=_swapped(gradient),
        logsumexp=logsumexp,
        bias=bias,
        query_starts=query_starts,
        key_starts=key_starts,
    )
    return *map(_swapped, gradients), of_bias


@kernel("_scaled_dot_product_efficient_attention")
def _efficient_by_head(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    for_backward: bool,
    dropout: float = 0.0,
    causal: bool = False,
    **options: Any,
) -> tuple[Tensor, ...]:
    query, key, value = map(_swapped, (query, key, value))
    output, *others, _, _ = _efficient(
        query, key, value, bias, None, None, None, None, dropout, int(causal), for_backward, **options
    )
    return _swapped(output), *others


@kernel("_scaled_dot_product_efficient_attention_backward")
def _efficient_by_head_backward(*arguments: Any, **options: Any) -> tuple[Tensor | None, ...]:
    bias, output, logsumexp, seed, offset, dropout, wanted, *causal = arguments[4:]
    *gradients, of_bias = _efficient_backward(
        *map(_swapped, arguments[:4]),
        *(bias, _swapped(output), None, None, logsumexp, dropout, seed, offset, int(any(causal)), wanted[3]),
        **options,
    )
    return *(_swapped(each) for each in gradients if each is not None), of_bias


# cuDNN's attention.


@kernel("_scaled_dot_product_cudnn_attention")
def _cudnn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    for_backward: bool,
    dropout: float = 0.0,
    causal: bool = False,
    debug: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    order = sorted(range(4), key=query.stride().__getitem__, reverse=True)
    shape = (*query.shape[:3], value.size(3))
    output = torch.empty_permuted(shape, order, dtype=query.dtype, device=query.device)
    logsumexp = query.new_empty(query.shape[:3], dtype=torch.float32)
    seed, settings = _new_seed(query, dropout), Settings(scale, dropout, ahead=_causal(causal))
    _attend(settings, seed, output, logsumexp, query=query, key=key, value=value, bias=bias)
    lengths = query.size(2), key.size(2)
    return output, logsumexp[..., None], None, None, *lengths, seed, torch.empty_like(seed), None


@kernel("_scaled_dot_product_cudnn_attention_backward")
def _cudnn_backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    gradient, query, key, value, output, logsumexp, seed, _, bias, *_, dropout, causal = arguments
    gradients = _differentiate(
        *(Settings(scale, dropout, ahead=_causal(causal)), seed, torch.empty_like, None),
        query=query,
        key=key,
        value=value,
        output=output,
        gradient=gradient,
        logsumexp=logsumexp.reshape(query.shape[:3]),
        bias=bias,
    )
    return tuple(gradients)
