"""Prints how `cuda`, real or virtual, behaves where it may differ from the CPU: behaviours.py [TOPIC ...]

Each line is [topic, question, answer]. The answer to a question that gives a tensor is its dtype.
"""

import copy
import io
import json
import multiprocessing
import os
import pickle
import sys
import threading
import warnings
from functools import partial

import torch
import torch.nn.functional as F
from torch import bfloat16, cuda, half, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

MiB = 1 << 20
TOPICS = {}
races = []
"""What a virtual GPU has reported. On a real one a race shows in the data."""


def topic(function):
    TOPICS[function.__name__] = function
    return function


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def varied(*shape, dtype=torch.float32):
    steps = torch.arange(torch.Size(shape).numel(), device="cuda").view(shape)
    return ((steps * 7 % 11 + 1) / 12).to(dtype)


def values(*items):
    return torch.tensor(items, device="cuda")


def pinned(*shape, **options):
    return torch.ones(shape, **options).pin_memory()


def raw(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def keep_busy():
    cuda._sleep(200_000_000)


def waited(action, stream=None, prepare=lambda: None):
    """Whether the host has waited for the stream when the action returns. The first calls load kernels."""
    stream = stream or cuda.current_stream()
    for _ in range(2):
        prepare()
        action()
    prepare()
    cuda.synchronize()
    with cuda.stream(stream):
        keep_busy()
    busy = stream.record_event()
    return (action(), busy.query())[1]


def waiting(**actions):
    return {name: partial(waited, action) for name, action in actions.items()}


# Whether the host waits


@topic
def controls():
    x = ones(4)
    return waiting(add=lambda: x + 1, item=lambda: x[0].item(), cpu=x.cpu, sync=cuda.synchronize)


@topic
def waits_masked_assignment():
    x, mask, number, pair = ones(4), values(True, False, True, False), ones(), ones(2)
    return waiting(
        mask_scalar=partial(x.__setitem__, mask, 0.0),
        mask_cuda_0dim=partial(x.__setitem__, mask, number),
        mask_values=partial(x.__setitem__, mask, pair),
        masked_fill=partial(x.masked_fill, mask, 0.0),
        masked_fill_cuda_0dim=partial(x.masked_fill, mask, number),
        masked_scatter=partial(x.masked_scatter, mask, pair),
    )


@topic
def waits_indexing():
    x, places, pair = ones(4), values(0, 1), ones(2)
    return waiting(
        put_scalar=partial(x.__setitem__, places, 1.0),
        put_values=partial(x.__setitem__, places, pair),
        put_accumulate=partial(x.index_put_, (places,), pair, accumulate=True),
        set_element=partial(x.__setitem__, 0, 1.0),
        set_slice=partial(x.__setitem__, slice(2), 1.0),
        get_list=partial(x.__getitem__, [0, 1]),
        get_cpu_index=partial(x.__getitem__, places.cpu()),
        get_0dim=partial(x.__getitem__, places[0]),
        index_fill=partial(x.index_fill, 0, places, 1.0),
        fill_cuda_0dim=partial(x.fill_, pair[0]),
    )


@topic
def waits_linalg():
    matrix = varied(4, 4) @ varied(4, 4).T + torch.eye(4, device="cuda")
    names = ["svd", "svdvals", "eigh", "eigvalsh", "eig", "qr", "det", "slogdet", "inv", "inv_ex", "pinv"]
    names += ["cholesky", "cholesky_ex", "matrix_exp"]
    return waiting(**{name: partial(getattr(torch.linalg, name), matrix) for name in names})


@topic
def waits_random():
    chances, spread = varied(2, 8), ones(4)
    return waiting(
        multinomial_1=partial(chances.multinomial, 1),
        multinomial_replace=partial(chances.multinomial, 3, True),
        normal_tensor_std=partial(torch.normal, spread, spread),
        bernoulli=chances.bernoulli,
        poisson=partial(torch.poisson, chances),
        randperm=partial(torch.randperm, 100, device="cuda"),
        get_rng_state=cuda.get_rng_state,
        manual_seed=partial(cuda.manual_seed, 0),
    )


@topic
def waits_statistics():
    few, many, classes = varied(64), varied(5000), values(0, 1, 1)
    return waiting(
        histc_no_range=partial(few.histc, 4),
        histc_range=partial(few.histc, 4, 0, 1),
        bincount=partial(classes.bincount, minlength=4),
        median=few.median,
        mode=few.mode,
        mode_big=many.mode,
        quantile=partial(few.quantile, 0.5),
        isin_big=partial(torch.isin, many, many),
        sort=many.sort,
        topk=partial(many.topk, 3),
        nonzero_static=partial(few.nonzero_static, size=3),
        one_hot=partial(F.one_hot, classes, 4),
        repeat_int=partial(few.repeat_interleave, 2),
    )


@topic
def waits_embedding_and_losses():
    table, logits = ones(8, 4, requires_grad=True), ones(3, 4, requires_grad=True)
    few, many, bags = values(0, 1, 1), torch.arange(4000, device="cuda") % 8, values(0, 1)
    scores = varied(6, 1, 4).log_softmax(2)
    return waiting(
        backward_few=lambda: F.embedding(few, table).sum().backward(),
        backward_many=lambda: F.embedding(many, table).sum().backward(),
        max_norm=partial(F.embedding, few, ones(8, 4), max_norm=1.0),
        bag_backward=lambda: F.embedding_bag(few, table, bags).sum().backward(),
        cross_entropy=lambda: F.cross_entropy(logits, few).backward(),
        smoothing=partial(F.cross_entropy, logits, few, label_smoothing=0.1),
        ctc=partial(F.ctc_loss, scores, values([1, 2]), (6,), (2,), reduction="sum"),
        prod_backward=lambda: logits.prod().backward(),
    )


@topic
def waits_on_nothing():
    nothing, whole = ones(0), ones(2, dtype=torch.long)
    return waiting(
        cpu=nothing.cpu,
        cuda=torch.empty(0).cuda,
        nonzero=nothing.nonzero,
        masked=partial(nothing.__getitem__, nothing.bool()),
        unique=nothing.unique,
        equal_other_shape=partial(torch.equal, ones(2), ones(3)),
        equal_itself=partial(torch.equal, whole, whole),
    )


def copying(target, source):
    return partial(target.copy_, source, non_blocking=True)


@topic
def waits_pageable_to_device():
    sizes = {"bytes_16": 16, "kib_64": 64 << 10, "mib_1": MiB, "mib_4": 4 * MiB, "mib_64": 64 * MiB}
    return waiting(**{name: copying(ones(size // 4), torch.ones(size // 4)) for name, size in sizes.items()})


@topic
def waits_device_to_host():
    x, host, narrow = ones(8, 8), pinned(8, 8), pinned(8, 8, dtype=half)
    return waiting(
        pageable=copying(torch.ones(8, 8), x),
        pinned=copying(host, x),
        to_cpu=partial(x.to, "cpu", non_blocking=True),
        converted=copying(narrow, x),
        source_transposed=copying(host, x.T),
        both_transposed=copying(host.T, x.T),
        both_transposed_converted=copying(narrow.T, x.T),
        strided_target=copying(pinned(8, 16)[:, :8], x),
        broadcast_source=copying(host, x[0]),
        foreach=partial(torch._foreach_copy_, [host], [x], non_blocking=True),
    )


@topic
def waits_allocator():
    kept, fill_cache = [], partial(raw, 256 * MiB)
    return waiting(
        new_segment=lambda: kept.append(raw(64 * MiB)),
        new_pinned=lambda: kept.append(torch.empty(4 * MiB, pin_memory=True)),
        mem_get_info=cuda.mem_get_info,
        memory_stats=cuda.memory_stats,
    ) | {
        "empty_cache": partial(waited, cuda.empty_cache, prepare=fill_cache),
        "empty_cache_other_stream": partial(waited, cuda.empty_cache, cuda.Stream(), fill_cache),
    }


@topic
def default_stream_is_not_implicit():
    x, side, default = ones(4), cuda.Stream(), cuda.default_stream()
    cuda.synchronize()

    def total(stream):
        with cuda.stream(stream):
            return x.sum().item()

    return {
        "item_waits_for_side": partial(waited, partial(total, default), side),
        "default_sync_waits_for_side": partial(waited, default.synchronize, side),
        "upload_waits_for_side": partial(waited, torch.ones(4).cuda, side),
        "side_item_waits_for_default": partial(waited, partial(total, side), default),
    }


@topic
def waits_optimizers():
    def stepping(scaled=False, **options):
        weight, scaler = nn.Parameter(ones(4)), torch.amp.GradScaler(enabled=scaled)
        adam = torch.optim.Adam([weight], **options)
        return lambda: (scaler.scale(weight.sum()).backward(), scaler.step(adam), scaler.update())

    clipped = nn.Parameter(ones(4))
    clipped.grad = ones(4)
    return waiting(
        foreach=stepping(),
        fused=stepping(fused=True),
        capturable=stepping(capturable=True),
        scaled=stepping(scaled=True),
        scaled_fused=stepping(scaled=True, fused=True),
        clip=partial(nn.utils.clip_grad_norm_, [clipped], 1.0),
        foreach_mul_0dim=partial(torch._foreach_mul_, [ones(4)], ones()),
        foreach_add_0dim=partial(torch._foreach_add_, [ones(4)], ones(), alpha=1.0),
    )


@topic
def waits_storage_and_sparse():
    x, sparse = ones(4), ones(4, 4).to_sparse()
    return waiting(
        storage_element=lambda: x.untyped_storage()[0],
        storage_cpu=x.untyped_storage().cpu,
        storage_resize=lambda: ones(4).untyped_storage().resize_(64),
        assert_async=partial(torch._assert_async, x[0]),
        sparse_add=lambda: sparse + sparse,
        sparse_to_dense=sparse.to_dense,
        sparse_mm=partial(torch.sparse.mm, sparse, x[:, None]),
    )


# Streams, events and races


@topic
def query_while_busy():
    def asked(kind):
        keep_busy()
        ones(4)
        stream = cuda.current_stream()
        return (stream.record_event() if kind == "event" else stream).query()

    return {kind: partial(asked, kind) for kind in ("event", "stream")}


def timed(make, between=lambda: None, afterwards=lambda: None):
    start, end = make(), make()
    start.record()
    between()
    end.record()
    afterwards()
    return start.elapsed_time(end) >= 0


@topic
def elapsed_time_without_synchronize():
    return {
        "cuda_event": partial(timed, partial(cuda.Event, enable_timing=True), keep_busy),
        "torch_event": partial(timed, partial(torch.Event, "cuda", enable_timing=True), keep_busy),
    }


@topic
def elapsed_time_waits():
    start, end = (cuda.current_stream().record_event(cuda.Event(enable_timing=True)) for _ in range(2))
    end.synchronize()
    return {
        "by_record_event": lambda: start.elapsed_time(end) >= 0,
        "untimed_torch_event": partial(timed, partial(torch.Event, "cuda"), afterwards=cuda.synchronize),
    }


@topic
def event_attributes():
    fresh = cuda.Event()
    return {
        "device_before": lambda: str(fresh.device),
        "handle_before": lambda: fresh.cuda_event,
        "query_before": fresh.query,
        "repr_before": partial(repr, fresh),
        "is_torch_event": partial(isinstance, fresh, torch.Event),
        "device_after": lambda: str(cuda.current_stream().record_event().device),
        "interprocess_timed": lambda: cuda.Event(enable_timing=True, interprocess=True).record(),
    }


@topic
def stream_pool():
    one = cuda.Stream()
    return {
        "distinct": lambda: len({cuda.Stream().cuda_stream for _ in range(70)}),
        "range": cuda.Stream.priority_range,
        "priorities": lambda: [cuda.Stream(priority=each).priority for each in (1, 0, -1, -2, -3, -100)],
        "external_equal": lambda: cuda.ExternalStream(one.cuda_stream) == one,
        "default_handle": lambda: cuda.default_stream().cuda_stream,
    }


def reuses(freed, wanted, stream=None):
    """The second tensor needs no new segment, and keeps the first one's from being given back."""
    cuda.empty_cache()
    raw(freed)
    reserved = cuda.memory_reserved()
    with cuda.stream(stream):
        second = raw(wanted)
    grew = cuda.memory_reserved() > reserved
    cuda.empty_cache()
    del second
    return not grew and cuda.memory_reserved() == reserved


@topic
def new_tensor_first_written_on_a_side_stream():
    def corrupted():
        side = cuda.Stream()
        cuda.empty_cache()
        old, result = ones(MiB // 4), ones(MiB // 4)
        cuda.synchronize()
        keep_busy()
        result.copy_(old)
        del old
        new = torch.empty_like(result)
        with cuda.stream(side):
            new.fill_(5)
        cuda.synchronize()
        return bool(races) or result[0].item() == 5

    return {"same_address": partial(reuses, MiB, MiB), "corrupted": corrupted}


@topic
def which_allocations_reuse_a_block():
    large = 32 * MiB
    return {
        "same": partial(reuses, large, large),
        "small_after_large": partial(reuses, large, 512),
        "large_after_small": partial(reuses, 512, large),
        "other_stream": partial(reuses, large, large, cuda.Stream()),
    }


@topic
def pinned_source_is_read_late():
    def late(target, view=lambda whole: whole):
        host = pinned(8, 8)
        target.copy_(view(host))
        keep_busy()
        target.copy_(view(host), non_blocking=True)
        host.numpy().fill(2)
        return target.flatten()[0].item() == 2 or bool(races)

    return {
        "plain": partial(late, ones(8, 8)),
        "converted": partial(late, ones(8, 8, dtype=half)),
        "transposed": partial(late, ones(8, 8), torch.t),
        "both_transposed": partial(late, ones(8, 8).T, torch.t),
        "both_transposed_converted": partial(late, ones(8, 8, dtype=half).T, torch.t),
        "broadcast": partial(late, ones(8, 8), lambda whole: whole[0]),
        "zero_dim": partial(late, ones(), lambda whole: whole[0, 0]),
        "strided_target": partial(late, ones(8, 16)[:, :8]),
    }


@topic
def backward_streams():
    x, side, seen = ones(4, requires_grad=True), cuda.Stream(), {}

    def at_the_end():
        seen["callback_on_default"] = cuda.current_stream() == cuda.default_stream()

    def hook(gradient):
        seen["hook_on_forward_stream"] = cuda.current_stream() == side
        seen["own_thread"] = threading.current_thread() != threading.main_thread()
        torch.autograd.Variable._execution_engine.queue_callback(at_the_end)

    cuda.synchronize()
    with cuda.stream(side):
        doubled = 2 * x
        doubled.register_hook(hook)
        loss = doubled.sum()
    cuda.synchronize()
    loss.backward()
    return {name: partial(seen.get, name) for name in seen}


@topic
def record_stream_arguments():
    tensors = {"cpu": torch.ones(2), "pinned": pinned(2), "empty": ones(0), "sparse": ones(2).to_sparse()}
    questions = {name: partial(tensor.record_stream, cuda.Stream()) for name, tensor in tensors.items()}
    return questions | {"cpu_stream": partial(ones(2).record_stream, torch.Stream("cpu"))}


# What kernels take and give


@topic
def norms_with_mixed_dtypes():
    rows, image = varied(2, 4, dtype=bfloat16), varied(2, 4, 3, 3, dtype=bfloat16)
    wide, narrow = ones(4), ones(4, dtype=bfloat16)

    def batch_norm(statistic, weight):
        return F.batch_norm(image, statistic.clone(), statistic.clone(), weight, weight, training=True)

    return {
        "layer_norm_bf16_fp32": partial(F.layer_norm, rows, (4,), wide, wide),
        "layer_norm_fp16_fp32": partial(F.layer_norm, rows.half(), (4,), wide, wide),
        "layer_norm_fp32_bf16": partial(F.layer_norm, rows.float(), (4,), narrow, narrow),
        "group_norm_bf16_fp32": partial(F.group_norm, image, 2, wide, wide),
        "batch_norm_bf16_fp32": partial(batch_norm, wide, wide),
        "batch_norm_bf16_weight_fp32_stats": partial(batch_norm, wide, narrow),
        "batch_norm_fp32_weight_bf16_stats": partial(batch_norm, narrow, wide),
        "rms_norm_bf16_fp32": partial(F.rms_norm, rows, (4,), wide),
    }


@topic
def integer_kernels():
    matrix, vector, image = (ones(*shape, dtype=torch.long) for shape in ((2, 2), (2,), (1, 1, 4, 4)))
    return {
        "mv": partial(torch.mv, matrix, vector),
        "vdot": partial(torch.vdot, vector, vector),
        "addbmm": partial(torch.addbmm, matrix, matrix[None], matrix[None]),
        "addmv_": partial(vector.clone().addmv_, matrix, vector),
        "outer": partial(torch.outer, vector, vector),
        "conv2d": partial(F.conv2d, image, image),
        "avg_pool": partial(F.avg_pool2d, image, 2),
        "max_pool": partial(F.max_pool2d, image, 2),
        "histc": partial(vector.histc, 2, 0, 2),
        "bilinear_uint8": partial(F.interpolate, image.byte(), scale_factor=2, mode="bilinear"),
        "mm_empty": partial(torch.mm, matrix[:0], matrix),
        "floor_divide_by_zero": lambda: vector // (0 * vector),
        "remainder_by_zero": lambda: vector % (0 * vector),
    }


@topic
def half_kernels():
    x, volume = varied(4, 4, dtype=half), varied(1, 1, 4, 4, 4, dtype=half)
    image, grid = x[None, None], varied(1, 2, 2, 2, dtype=bfloat16)
    return {
        "fft": partial(torch.fft.rfft, x),
        "avg_pool3d": partial(F.avg_pool3d, volume, 2),
        "avg_pool3d_bf16": partial(F.avg_pool3d, volume.bfloat16(), 2),
        "cdist": partial(torch.cdist, x, x),
        "antialias": partial(F.interpolate, image, 2, mode="bilinear", antialias=True),
        "antialias_bf16": partial(F.interpolate, image.bfloat16(), 2, mode="bicubic", antialias=True),
        "histc": partial(x.histc, 2, 0, 1),
        "histc_bf16": partial(x.bfloat16().histc, 2, 0, 1),
        "multi_margin": partial(F.multi_margin_loss, x, values(0, 1, 2, 3)),
        "rrelu": partial(F.rrelu, x, training=True),
        "grid_sample_bf16": partial(F.grid_sample, image.bfloat16(), grid, align_corners=False),
        "unique_bf16": x.bfloat16().unique,
        "matrix_exp": x.matrix_exp,
        "polar": partial(torch.polar, x, x),
        "complex_half_exp": lambda: torch.complex(x, x).exp(),
    }


@topic
def products_with_another_result_type():
    x, small = varied(32, 32, dtype=bfloat16), ones(32, 32, dtype=torch.int8)
    return {
        "mm": partial(torch.mm, x, x, out_dtype=torch.float32),
        "addmm": partial(torch.addmm, x, x, x, out_dtype=torch.float32),
        "baddbmm": partial(torch.baddbmm, *[x[None]] * 3, out_dtype=torch.float32),
        "mm_fp32_to_half": partial(torch.mm, x.float(), x.float(), out_dtype=half),
        "int_mm": partial(torch._int_mm, small, small.T),
        "int_mm_few_rows": partial(torch._int_mm, small[:4], small.T),
        "softmax_bf16_to_float": partial(torch._softmax, x, 1, True),
    }


@topic
def losses_with_other_dtypes():
    x, labels = varied(2, 4), values(0, 1)

    def backward(loss, guess, truth):
        loss(guess.clone().requires_grad_(), truth).backward()

    return {
        "int32_target": partial(F.cross_entropy, x, labels.int()),
        "uint8_target": partial(F.cross_entropy, x, labels.byte()),
        "uint8_target_2d": partial(F.cross_entropy, varied(1, 4, 2, 2), ones(1, 2, 2).byte()),
        "half_with_fp32_weight": partial(F.cross_entropy, x.half(), labels, ones(4)),
        "mse_bf16_fp32": partial(backward, F.mse_loss, x.bfloat16(), x),
        "mse_fp32_double": partial(backward, F.mse_loss, x, x.double()),
        "smooth_l1_mixed": partial(backward, F.smooth_l1_loss, x.bfloat16(), x),
        "huber_mixed": partial(backward, F.huber_loss, x.bfloat16(), x),
        "bag_int32_offsets": partial(F.embedding_bag, labels, x, values(0).int()),
    }


@topic
def deterministic_algorithms():
    def strictly(action):
        torch.use_deterministic_algorithms(True)
        try:
            return action()
        finally:
            torch.use_deterministic_algorithms(False)

    def backward(shape, function, *arguments, **options):
        return lambda: function(varied(*shape).requires_grad_(), *arguments, **options).sum().backward()

    image = 1, 1, 2, 2
    actions = {
        "mm": partial(torch.mm, ones(4, 4), ones(4, 4)),
        "cumsum": partial(varied(8).cumsum, 0),
        "histc": partial(varied(8).histc, 2, 0, 1),
        "bincount_weights": partial(values(0, 1).bincount, ones(2)),
        "median_dim": lambda: varied(2, 3).median(1).values,
        "nll_loss_2d": partial(F.cross_entropy, varied(1, 4, 2, 2), ones(1, 2, 2).long()),
        "adaptive_avg_pool": backward((1, 1, 5, 5), F.adaptive_avg_pool2d, 2),
        "bilinear": backward(image, F.interpolate, scale_factor=2, mode="bilinear"),
        "bicubic": backward(image, F.interpolate, scale_factor=2, mode="bicubic"),
        "grid_sample": backward(image, F.grid_sample, varied(1, 2, 2, 2), align_corners=False),
        "reflection_pad": backward((1, 1, 4), F.pad, (1, 1), "reflect"),
        "empty_is_nan": lambda: torch.empty(2, device="cuda").isnan().all().item(),
    }
    return {name: partial(strictly, action) for name, action in actions.items()}


@topic
def attention_with_one_backend():
    def attend(backend, dtype=half, width=16, **options):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*[varied(1, 2, 8, width, dtype=dtype)] * 3, **options)

    flash = partial(attend, SDPBackend.FLASH_ATTENTION)
    efficient = partial(attend, SDPBackend.EFFICIENT_ATTENTION)
    return {
        "flash": flash,
        "flash_fp32": partial(flash, torch.float32),
        "flash_masked": partial(flash, attn_mask=ones(8, 8).bool()),
        "flash_wide": partial(flash, width=512),
        "flash_dropout": partial(flash, dropout_p=0.1),
        "efficient_double": partial(efficient, torch.float64),
        "efficient_width_7": partial(efficient, width=7),
        "efficient_fp32_mask": partial(efficient, attn_mask=ones(8, 8)),
        "mask_and_causal": partial(efficient, attn_mask=ones(8, 8).half(), is_causal=True),
        "flash_is_available": torch.backends.cuda.is_flash_attention_available,
    }


@topic
def attention_layouts():
    def by_position(dtype, groups=2, arrange=lambda tensor: tensor, **options):
        query, key = (arrange(varied(2, 8, heads, 16, dtype=dtype).transpose(1, 2)) for heads in (2, groups))
        return F.scaled_dot_product_attention(query, key, key, **options).transpose(1, 2).is_contiguous()

    questions = {"bf16_gqa": partial(by_position, bfloat16, 1, enable_gqa=True)}
    for name, dtype in (("bf16", bfloat16), ("fp32", torch.float32)):
        questions[name] = partial(by_position, dtype)
        questions[f"{name}_dropout"] = partial(by_position, dtype, dropout_p=0.1)
        questions[f"{name}_contiguous"] = partial(by_position, dtype, arrange=torch.Tensor.contiguous)
    return questions


@topic
def result_layouts():
    image = varied(2, 4, 4, 4).to(memory_format=torch.channels_last)
    volume = varied(2, 4, 3, 3, 3).to(memory_format=torch.channels_last_3d)
    sequence, weight, filters = varied(2, 5, 4).mT, ones(4), ones(4, 4, 3, 3)
    actions = {
        "conv": partial(F.conv2d, image, filters),
        "conv_double": partial(F.conv2d, image.double(), filters.double()),
        "conv3d": partial(F.conv3d, volume, ones(4, 4, 2, 2, 2)),
        "conv1d_transposed": partial(F.conv1d, sequence, ones(4, 4, 2)),
        "group_norm": partial(F.group_norm, image, 2, weight, weight),
        "batch_norm": partial(F.batch_norm, image, None, None, weight, weight, True),
        "batch_norm_transposed": partial(F.batch_norm, sequence, None, None, weight, weight, True),
        "reflect": partial(F.pad, image, [1] * 4, "reflect"),
        "replicate": partial(F.pad, image, [1] * 4, "replicate"),
        "pixel_shuffle": partial(F.pixel_shuffle, image, 2),
        "roll": partial(image.roll, 1, 2),
        "adaptive_max": partial(F.adaptive_max_pool2d, image, 2),
        "log_sigmoid": partial(F.logsigmoid, image),
        "nonzero": ones(3, 3).nonzero,
        "sort": lambda: varied(3, 4).T.sort(1).values,
        "svd_vh": lambda: torch.linalg.svd(varied(3, 3)).Vh,
    }
    return {name: lambda action=action: action().is_contiguous() for name, action in actions.items()}


@topic
def saved_statistics():
    x, weight = varied(2, 4, dtype=bfloat16).requires_grad_(), ones(4, dtype=bfloat16)
    return {
        "layer_norm": lambda: torch.native_layer_norm(x, (4,), weight, weight, 1e-5)[1],
        "batch_norm": lambda: torch.native_batch_norm(x, weight, weight, None, None, True, 0.1, 1e-5)[1],
        "rms_norm_node": lambda: type(F.rms_norm(x, (4,), weight).grad_fn).__name__,
        "dropout_node": lambda: type(F.dropout(x).grad_fn).__name__,
    }


@topic
def recurrent_modules():
    x = varied(3, 2, 4).requires_grad_()

    def twice():
        (slope,) = torch.autograd.grad(nn.GRU(4, 4).cuda()(x)[0].sum(), x, create_graph=True)
        slope.sum().backward()

    def mixed(layer, dtype):
        with torch.autocast("cuda", dtype):
            return layer(4, 4).cuda()(x)[0]

    return {
        "eval_backward": lambda: nn.LSTM(4, 4).cuda().eval()(x.detach())[0].sum().backward(),
        "double_backward": twice,
        "storages": lambda: len({p.untyped_storage().data_ptr() for p in nn.LSTM(4, 4).cuda().parameters()}),
        "lstm_fp16": partial(mixed, nn.LSTM, half),
        "lstm_bf16": partial(mixed, nn.LSTM, bfloat16),
        "gru_fp16": partial(mixed, nn.GRU, half),
        "strided_hidden": lambda: nn.GRU(4, 4, 2).cuda()(x, varied(2, 2, 4).transpose(0, 1))[0],
    }


@topic
def autocast_lists():
    wide, narrow = varied(4, 4), varied(4, 4, dtype=bfloat16)
    actions = {
        "linear": lambda: F.linear(wide, wide),
        "softmax": lambda: narrow.softmax(1),
        "sum": lambda: narrow.sum(),
        "pow": lambda: narrow**2,
        "layer_norm": lambda: F.layer_norm(narrow, (4,)),
        "rms_norm": lambda: F.rms_norm(narrow, (4,), ones(4)),
        "bce": lambda: F.binary_cross_entropy(wide, wide),
        "cat": lambda: torch.cat([wide, narrow]),
        "einsum": lambda: torch.einsum("ij,jk", wide, wide),
        "attention": lambda: F.scaled_dot_product_attention(*[wide[None, None]] * 3),
        "cell": lambda: nn.LSTMCell(4, 4).cuda()(wide)[0],
        "nearest": lambda: F.interpolate(narrow[None, None], scale_factor=2),
        "norm": lambda: narrow.norm(),
        "index_put": lambda: wide.clone().index_put_((values(0),), narrow[:1]),
    }
    return {name: torch.autocast("cuda", bfloat16)(action) for name, action in actions.items()}


@topic
def foreach():
    def version_after(action, *arguments):
        action([x := ones(4)], *arguments)
        return x._version

    unscale = torch._amp_foreach_non_finite_check_and_unscale_
    return {
        "add_version": partial(version_after, torch._foreach_add_, 1),
        "copy_version": partial(version_after, torch._foreach_copy_, [ones(4)]),
        "zero_version": partial(version_after, torch._foreach_zero_),
        "norm_of_empty": lambda: torch._foreach_norm([ones(0)])[0].item(),
        "unscale_bf16": partial(unscale, [ones(2, dtype=bfloat16)], 0 * ones(1), ones(1)),
    }


@topic
def grad_scaler_with_bfloat16():
    weight, scaler = nn.Parameter(ones(4, dtype=bfloat16)), torch.amp.GradScaler()
    scaler.scale(weight.float().sum()).backward()
    return {"step": partial(scaler.step, torch.optim.SGD([weight], lr=0.1))}


# Generators, memory and the device


@topic
def generator_offsets():
    def offset_after(action, *arguments):
        cuda.manual_seed(1)
        action(*arguments)
        return cuda.default_generators[0].get_offset()

    rand = partial(torch.rand, device="cuda")
    return {
        "rand": partial(offset_after, rand, 16),
        "rand_none": partial(offset_after, rand, 0),
        "rand_big": partial(offset_after, rand, 8 * MiB),
        "randperm": partial(offset_after, partial(torch.randperm, device="cuda"), 16),
        "dropout": partial(offset_after, F.dropout, ones(16)),
        "rrelu_eval": partial(offset_after, F.rrelu, ones(16)),
        "multinomial": partial(offset_after, torch.multinomial, ones(16), 1),
    }


@topic
def generator_relations():
    def drawn(draw, count, **options):
        torch.manual_seed(1)
        return draw(count, device="cuda", **options)

    def cpu_state_kept():
        before = torch.get_rng_state()
        F.dropout(ones(8))
        torch.randperm(8, device="cuda")
        nn.LSTM(2, 2, 2, dropout=0.5, device="cuda")(ones(2, 1, 2))
        return before.equal(torch.get_rng_state())

    fresh, normal = torch.Generator("cuda"), partial(drawn, torch.randn)
    return {
        "randn_prefix": lambda: normal(100)[:8].equal(normal(8)),
        "rand_prefix": lambda: drawn(torch.rand, 100)[:8].equal(drawn(torch.rand, 8)),
        "randn_bf16_is_rounded_fp32": lambda: normal(64).bfloat16().equal(normal(64, dtype=bfloat16)),
        "cpu_state_kept": cpu_state_kept,
        "device": lambda: str(fresh.device),
        "fresh_seed": fresh.initial_seed,
        "clone_state": lambda: fresh.clone_state().get_offset(),
        "graphsafe": lambda: fresh.graphsafe_get_state().get_offset(),
        "cpu_generator": partial(torch.rand, 2, device="cuda", generator=torch.Generator()),
    }


@topic
def memory_figures():
    def growth(figure, action):
        cuda.empty_cache()
        before = cuda.memory_stats()[f"{figure}.current"]
        return (action(), cuda.memory_stats()[f"{figure}.current"] - before)[1]

    def slack(size):
        return growth("allocated_bytes.all", partial(raw, size)) - size

    def workspace():
        torch._C._cuda_clearCublasWorkspaces()
        x = ones(8, 8)
        return growth("allocated_bytes.all", lambda: (x @ x).shape)

    return {
        "slack_1": partial(slack, 1),
        "slack_129_5_mib": partial(slack, 259 * MiB // 2),
        "reserved_after_free": partial(growth, "reserved_bytes.all", lambda: raw(256 * MiB).shape),
        "small_pool": partial(growth, "allocation.small_pool", ones),
        "cublas_workspace": workspace,
        "aligned_512": lambda: not any(each.data_ptr() % 512 for each in [ones(3) + 1 for _ in range(16)]),
        "keys": lambda: sorted({key.partition(".")[0] for key in cuda.memory_stats()}),
    }


@topic
def pinned_memory():
    def registered():
        x = torch.ones(1 << 16)
        cuda.cudart().cudaHostRegister(x.data_ptr(), x.nbytes, 1)
        return (x.is_pinned(), cuda.cudart().cudaHostUnregister(x.data_ptr()))[0]

    def write_finished_half():
        host = pinned(2, 8)
        finished = host[0].numpy().data
        host[1].copy_(ones(8), non_blocking=True)
        with io.FileIO(os.memfd_create("half"), "w") as file:
            return file.write(finished)

    return {
        "empty": lambda: torch.empty(0, pin_memory=True).is_pinned(),
        "clone": lambda: pinned(8).clone().is_pinned(),
        "resized": lambda: pinned(8).resize_(5000).is_pinned(),
        "shared": lambda: pinned(8).share_memory_().is_pinned(),
        "to_cpu": lambda: ones(2).to("cpu", non_blocking=True).is_pinned(),
        "host_register": registered,
        "write_finished_half_to_file": write_finished_half,
    }


@topic
def device_properties():
    card, backends = cuda.get_device_properties(0), torch.backends
    return {
        "fields": lambda: [name for name in dir(card) if not name.startswith("_")],
        "uuid_bytes": lambda: type(card.uuid.bytes).__name__,
        "cudnn": lambda: [backends.cudnn.is_available(), backends.cudnn.version() is not None],
        "is_built": backends.cuda.is_built,
        "fft_cache": lambda: backends.cuda.cufft_plan_cache.size >= 0,
        "peer_self": partial(cuda.can_device_access_peer, 0, 0),
        "accelerator_capability": lambda: sorted(torch.accelerator.get_device_capability()),
        "prefer_cublaslt": lambda: str(backends.cuda.preferred_blas_library()),
    }


@topic
def error_classes():
    return {
        "tensor_on_7": partial(torch.ones, 1, device="cuda:7"),
        "set_device_7": partial(cuda.set_device, 7),
        "generator_on_7": lambda: str(torch.Generator("cuda:7").device),
        "properties_7": partial(cuda.get_device_properties, 7),
        "too_big": partial(raw, 1 << 44),
        "numpy": ones(1).numpy,
        "still_works": ones(1).item,
    }


@topic
def interchange():
    x = ones(2)
    foreign = type("Foreign", (), {"__cuda_array_interface__": x.__cuda_array_interface__})()
    return {
        "dlpack": lambda: torch.from_dlpack(x).data_ptr() == x.data_ptr(),
        "array_interface": lambda: str(torch.as_tensor(foreign, device="cuda").device),
        "pickle": lambda: str(pickle.loads(pickle.dumps(x)).device),
        "deepcopy": lambda: str(copy.deepcopy(x).device),
        "apply_": partial(x.apply_, abs),
        "is_shared": x.is_shared,
        "quantize": partial(torch.quantize_per_tensor, x, 0.1, 0, torch.qint8),
    }


@topic
def transformer_fast_path():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).cuda().eval()
    padding = values([False, False, True], [False, False, False])
    encode = torch.no_grad()(partial(encoder, varied(2, 3, 8), src_key_padding_mask=padding))
    return {"zeros": lambda: not encode()[0, 2].any().item()}


def counts_with(visible):
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    return f"{cuda.device_count()} {cuda.is_available()} {torch._C._cuda_getDeviceCount()}"


@topic
def visible_devices():
    def in_a_fork(visible):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply(counts_with, [visible])

    return {
        each: partial(in_a_fork, each) for each in ("0,0", "0,-1", "0,9", "9,0", " 0", "0x", "0,", "GPU-")
    }


# These give kernels wrong arguments, which may leave a real card unusable, so they come last.


@topic
def cpu_scalars_as_arguments():
    x, number, index, true = ones(4), torch.tensor(1.0), torch.tensor(0), torch.tensor(True)
    return {
        "clamp": partial(x.clamp, min=number),
        "maximum": partial(x.maximum, number),
        "where": partial(torch.where, true, x, x),
        "lerp_weight": partial(x.lerp, x, number),
        "lerp_end": partial(x.lerp, number, 0.5),
        "addcmul_1": partial(x.addcmul, number, x),
        "addcmul_2": partial(x.addcmul, x, number),
        "addcdiv": partial(x.addcdiv, x, number),
        "masked_fill_mask": partial(x.masked_fill, true, 0),
        "index_select": partial(x.index_select, 0, index),
        "gather": partial(x.gather, 0, index),
        "embedding": partial(F.embedding, index, ones(2, 2)),
        "cross_entropy": partial(F.cross_entropy, x, index),
        "mse_loss": partial(F.mse_loss, x[0], number),
        "searchsorted": partial(torch.searchsorted, x, number),
        "equal": partial(x[0].equal, number),
        "allclose": partial(x[0].allclose, number),
        "addmm_bias": partial(number.addmm, ones(2, 2), ones(2, 2)),
    }


@topic
def cpu_tensors_as_arguments():
    x, places, host = ones(4), values(0, 1), torch.ones(4)
    return {
        "cat_empty": partial(torch.cat, [host[:0], x]),
        "put_one_value": partial(x.__setitem__, places, host[:1]),
        "put_mask_one_value": partial(x.__setitem__, x > 0, host[:1]),
        "put_cpu_mask": partial(x.__setitem__, host > 0, 0.0),
        "bernoulli_p": partial(x.clone().bernoulli_, host),
        "repeat_interleave": partial(x.repeat_interleave, host.long()),
        "cpu_indexed_by_cuda": lambda: host[places],
        "cpu_indexed_by_cuda_0dim": lambda: host[places[0]],
        "cpu_add_cuda_0dim": lambda: host + x[0],
        "cpu_0dim_add_": partial(host.sum().add_, x[0]),
        "foreach_mixed": lambda: len(torch._foreach_add([x, host], 1.0)),
    }


@topic
def fused_optimizers():
    def second_step(kind=torch.optim.AdamW, gradient=None, **converters):
        weight = nn.Parameter(varied(2, 3))
        optimizer = kind([weight], lr=0.1, fused=True)
        weight.grad = varied(2, 3)
        optimizer.step()
        weight.grad = weight.grad if gradient is None else gradient
        state, version = optimizer.state[weight], weight._version
        state.update({name: convert(state[name]) for name, convert in converters.items()})
        optimizer.step()
        return f"version +{weight._version - version}"

    return {
        "plain": second_step,
        "adagrad": partial(second_step, torch.optim.Adagrad),
        "transposed_gradient": partial(second_step, gradient=varied(3, 2).T),
        "double_state": partial(second_step, exp_avg=torch.Tensor.double),
        "step_on_cpu": partial(second_step, step=torch.Tensor.cpu),
    }


def answer(question):
    try:
        found = question()
    except Exception as error:
        return f"raises {type(error).__name__}: {str(error).partition(chr(10))[0][:90]}"
    return str(found.dtype).removeprefix("torch.") if isinstance(found, torch.Tensor) else found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if virtual := sys.modules.get("everyrank._virtual_gpu"):
        virtual.set_reporter(lambda finding: races.extend([finding] if finding.grade == "error" else []))
    # A fork can use CUDA only until its parent has.
    for name in sorted(sys.argv[1:] or TOPICS, key=lambda name: name != "visible_devices"):
        for key, question in TOPICS[name]().items():
            print(json.dumps([name, key, answer(question)]), flush=True)
            if cuda.is_initialized():
                cuda.synchronize()
            races.clear()
            if virtual:
                # The same lines are reported only once.
                virtual.races.reset()
