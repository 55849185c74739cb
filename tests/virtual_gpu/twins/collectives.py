"""Programs for three ranks, each on the GPU of its number, in a default group of NCCL's."""

import copy
from datetime import timedelta

import torch
import torch.distributed as dist
from virtual_gpu.twins.expectations import finds, raises

Op = dist.ReduceOp


def _own(*shape, dtype=torch.float32):
    return torch.full(shape or (4,), dist.get_rank() + 1, dtype=dtype, device="cuda")


def _neighbours():
    return (dist.get_rank() - 1) % 3, (dist.get_rank() + 1) % 3


def _reduced(tensor, op):
    dist.all_reduce(tensor, op)
    return tensor.tolist()


def it_is_nccl():
    assert dist.is_nccl_available() and dist.get_backend() == "nccl"
    assert torch.cuda.nccl.version() >= (2, 20)
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    assert isinstance(backend, dist.ProcessGroupNCCL) and backend.options._timeout == timedelta(minutes=10)


def options_are_kept():
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 4
    group = dist.new_group(pg_options=options)
    kept = group._get_backend(torch.device("cuda")).options
    assert kept.is_high_priority_stream and kept.config.max_ctas == 4
    if torch.__version__ >= "2.9":
        assert copy.deepcopy(kept).config.max_ctas == 4


def reductions():
    floats = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    for dtype in (torch.uint8, torch.int8, torch.int32, torch.int64, *floats):
        for op, value in {Op.SUM: 6, Op.PRODUCT: 6, Op.MIN: 1, Op.MAX: 3, Op.AVG: 2}.items():
            assert abs(_reduced(_own(1, dtype=dtype), op)[0] - value) < 0.02
    assert _reduced(_own(1, dtype=torch.int64) ** 2, Op.AVG) == [4]
    assert _reduced(_own(1, dtype=torch.float16) * 20000, Op.AVG)[0] < 41000
    assert _reduced(_own(1, dtype=torch.complex64) * 1j, Op.SUM) == [6j]
    assert _reduced(_own(1), dist._make_nccl_premul_sum(0.5)) == [3]
    assert _reduced(_own(1), dist._make_nccl_premul_sum(_own(1))) == [14]
    flags = torch.tensor([True, dist.get_rank() == 1, False], device="cuda")
    dist.all_reduce(flags)
    assert flags.view(torch.uint8).tolist() == [1, 1, 0]
    assert _reduced(_own(0), Op.SUM) == []


def rooted_calls():
    rank, x = dist.get_rank(), _own(2)
    dist.reduce(x, 1)
    assert x.tolist() == [[1, 1], [6, 6], [3, 3]][rank]
    dist.broadcast(x, 2)
    assert x.tolist() == [3, 3]
    pieces = [_own(2) for _ in range(3)] if rank == 1 else None
    dist.gather(_own(2), pieces, dst=1)
    dist.scatter(x, pieces and pieces[::-1], src=1)
    assert x.tolist() == [3 - rank] * 2


def gathers_and_scatters():
    rank, whole = dist.get_rank(), torch.zeros(3, 2, device="cuda")
    whole[rank] = rank + 1
    dist.all_gather_into_tensor(whole, whole[rank])
    assert whole.tolist() == [[1, 1], [2, 2], [3, 3]]
    columns = torch.zeros(2, 3, device="cuda")
    dist.all_gather(list(columns.unbind(1)), _own(2))
    assert columns.tolist() == [[1, 2, 3]] * 2
    part = _own(2)
    dist.reduce_scatter_tensor(part, whole)
    assert part.tolist() == [3 * rank + 3] * 2
    dist.reduce_scatter(part, list(columns.unbind(1)), Op.MAX)
    assert part.tolist() == [rank + 1] * 2


def uneven_shapes():
    rank = dist.get_rank()
    pieces = [_own(size) for size in range(3)]
    dist.all_gather(pieces, _own(rank))
    assert [piece.tolist() for piece in pieces] == [[], [2], [3, 3]]
    part = _own(rank)
    dist.reduce_scatter(part, pieces)
    assert part.tolist() == [[], [6], [9, 9]][rank]
    got = _own(3 * rank, 2)
    dist.all_to_all_single(got, _own(3, 2), [rank] * 3, [0, 1, 2])
    assert got[:, 0].tolist() == [[], [1, 2, 3], [1, 1, 2, 2, 3, 3]][rank]
    dist.all_to_all(pieces, [_own(rank) * peer for peer in range(3)])
    assert [piece.tolist() for piece in pieces] == [[], [2 * rank], [3 * rank] * 2]


def coalesced_calls():
    tensors, wholes = [_own(1), _own(2)], [_own(3), _own(6)]
    with dist._coalescing_manager():
        for whole, tensor in zip(wholes, tensors, strict=True):
            dist.all_gather_into_tensor(whole, tensor)
    with dist._coalescing_manager(device=tensors[0].device, async_ops=True) as batch:
        for whole, tensor in zip(wholes, tensors, strict=True):
            dist.reduce_scatter_tensor(tensor, whole)
    batch.wait()
    with dist._coalescing_manager():
        for tensor in tensors:
            dist.all_reduce(tensor)
    assert torch.cat(tensors).tolist() == [18] * 3


def objects_and_barriers():
    names = [None] * 3
    dist.all_gather_object(names, "x" * dist.get_rank())
    assert names == ["", "x", "xx"]
    dist.barrier()
    work = dist.barrier(async_op=True, device_ids=[dist.get_rank()])
    work.wait()
    assert work.is_completed()


def tags_are_ignored():
    first, second = _own(1), _own(1) * 10
    if dist.get_rank() == 0:
        dist.send(first, 1, tag=7)
        dist.send(second, 1, tag=8)
    elif dist.get_rank() == 1:
        dist.recv(first, 0, tag=8)
        dist.recv(second, 0, tag=7)
        assert (first.item(), second.item()) == (1, 10)


def a_batch_goes_round_a_ring():
    left, right = _neighbours()
    rank, got, echo = dist.get_rank(), _own(), _own() * 0
    ops = [
        (dist.isend, _own(), right),
        (dist.isend, _own(), rank),
        (dist.irecv, got, left),
        (dist.irecv, echo, rank),
    ]
    (work,) = dist.batch_isend_irecv([dist.P2POp(*op) for op in ops])
    work.wait()
    assert (got[0].item(), echo[0].item()) == (left + 1, rank + 1)


def wait_does_not_block_the_host():
    """Rank 0 waits for the call, and only then lets the others make it."""
    host, x = dist.new_group(backend="gloo"), _own()
    dist.all_reduce(x)
    if dist.get_rank():
        dist.barrier(host)
    work = dist.all_reduce(x, async_op=True)
    work.wait()
    dist.all_reduce(x)
    if not dist.get_rank():
        assert not work.is_completed() and not torch.cuda.current_stream().query()
        dist.barrier(host)
    assert x.tolist() == [54] * 4


def kernels_behind_a_collective_do_not_block_the_host():
    """Rank 0 trains a step on the result, and only then lets the others make the call."""
    host, seen = dist.new_group(backend="gloo"), []
    for late in (False, True):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout()
        ).cuda()
        rows = _own(dtype=torch.int64)
        steps, scale = torch.arange(4, device="cuda"), torch.tensor(2.0)
        if late and dist.get_rank():
            dist.barrier(host)
        dist.all_reduce(rows)
        loss = (model(rows - steps) + scale).exp().sum()
        scale.zero_()
        loss.backward()
        dist.all_reduce(model[0].weight.grad)
        model[0].weight.data.sub_(model[0].weight.grad, alpha=0.1)
        copied = loss.detach().to("cpu", non_blocking=True)
        if late and not dist.get_rank():
            dist.barrier(host)
        torch.cuda.synchronize()
        seen.append((copied, model.state_dict()))
    torch.testing.assert_close(*seen, atol=0, rtol=0)


@finds("freed-in-use")
def input_kept_only_until_the_wait(right):
    x, whole, side = _own(), _own(12), torch.cuda.Stream()
    work = dist.all_gather_into_tensor(whole, x, async_op=True)  # <-
    with torch.cuda.stream(None if right else side):
        work.wait()
    del x
    torch.zeros(4, device="cuda")  # <-


@finds("freed-in-use")
def the_tensor_is_kept_and_not_its_bytes(right):
    x, whole = _own(), _own(12)
    work = dist.all_gather_into_tensor(whole, x, async_op=True)  # <-
    if right:
        work.wait()
    x.untyped_storage().resize_(0)  # <-
    torch.zeros(4, device="cuda")  # <-
    work.wait()


if torch.__version__ < "2.8":  # It records its stream for them instead.
    del input_kept_only_until_the_wait, the_tensor_is_kept_and_not_its_bytes


@finds("uninitialised")
def unwritten_on_another_rank(right):
    x = torch.ones(4, device="cuda") if right or dist.get_rank() else torch.empty(4, device="cuda")
    dist.broadcast(x, 0)
    x.sum()  # <-


def futures_order_streams():
    future = dist.all_reduce(_own(), async_op=True).get_future()
    assert future.then(lambda done: done.value()[0] * 2).wait().tolist() == [12] * 4


def a_dropped_input_stays_valid():
    whole = _own(3 << 16)
    work = dist.all_gather_into_tensor(whole, _own(1 << 16), async_op=True)
    torch.zeros(1 << 16, device="cuda")
    work.wait()
    assert whole.sum().item() == 6 << 16


def a_backend_for_each_device():
    group = dist.new_group(backend="cpu:gloo,cuda:nccl")
    for x in (_own(1), _own(1).cpu()):
        dist.all_reduce(x, group=group)
        assert x.item() == 6


@finds("stream-race")
def result_used_before_wait(right):
    x = _own()
    work = dist.all_reduce(x, async_op=True)  # <-
    if right:
        work.wait()
    y = x * 2  # <-
    work.wait()
    assert y.tolist() == [12] * 4


@finds("stream-race")
def waited_for_on_another_stream(right):
    x, side = _own(), torch.cuda.Stream()
    work = dist.all_reduce(x, async_op=True)  # <-
    with torch.cuda.stream(None if right else side):
        work.wait()
    assert x.tolist() == [6] * 4  # <-


@finds("stream-race")
def bucket_refilled(right):
    main, side, bucket = torch.cuda.current_stream(), torch.cuda.Stream(), _own()
    for step in range(2):
        if right:
            main.wait_stream(side)
        bucket.fill_(step)  # <-
        side.wait_stream(main)
        with torch.cuda.stream(side):
            dist.all_reduce(bucket)  # <-
    main.wait_stream(side)
    assert bucket.tolist() == [3] * 4


@raises(RuntimeError, "No backend type associated with device type cpu")
def cpu_tensor(right):
    dist.broadcast(_own() if right else _own().cpu(), 0)


@raises(ValueError, "Tensors must be contiguous")
def transposed_tensor(right):
    x = _own(2, 3, 4, 5)
    dist.all_reduce(x.contiguous(memory_format=torch.channels_last) if right else x.transpose(0, 3))


@raises(ValueError, "Cannot use ReduceOp.BOR with NCCL")
def bitwise_reduction(right):
    dist.all_reduce(_own(dtype=torch.uint8), Op.MAX if right else Op.BOR)


@raises(TypeError, "Cannot use ReduceOp.AVG with boolean inputs")
def average_of_flags(right):
    dist.all_reduce(_own(dtype=torch.float32 if right else torch.bool), Op.AVG)


@raises(TypeError, "not supported for NCCL process group: Short")
def short_integers(right):
    dist.broadcast(_own(dtype=torch.int32 if right else torch.int16), 0)


@raises(TypeError, "PreMulSum Data type must be")
def premultiplied_integers(right):
    dist.all_reduce(_own(dtype=torch.float64 if right else torch.int64), dist._make_nccl_premul_sum(2.0))


@raises(ValueError, "must be equal to world_size times input tensor size")
def output_too_small(right):
    dist.all_gather_into_tensor(_own(6 if right else 5), _own(2))


@raises(RuntimeError, "Split sizes doesn't match total dim 0 size")
def splits_fall_short(right):
    dist.all_to_all_single(_own(3), _own(3 if right else 4), [1] * 3, [1] * 3)


@raises(RuntimeError, "does not support recvAnysource")
def receive_from_any_rank(right):
    if not right:
        dist.recv(_own())
    elif dist.get_rank() < 2:
        dist.recv(_own(), 1) if dist.get_rank() == 0 else dist.send(_own(), 0)


@raises(ValueError, "GLOO")
def monitored_barrier(right):
    dist.barrier() if right else dist.monitored_barrier()


@raises(dist.DistBackendError, "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device")
def one_device_for_all(right):
    dist.all_reduce(_own().to(dist.get_rank() if right else 0), group=dist.new_group())
