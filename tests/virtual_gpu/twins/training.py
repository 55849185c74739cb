"""torch's own parallel training, on two ranks. It must train as one process does, with no finding."""

import copy
import gc
import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel


def _model():
    torch.manual_seed(0)
    return nn.Sequential(*[nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)]).cuda()


def _batch(step):
    return (torch.arange(64.0, device="cuda").view(8, 8) * (step + 1)).sin()


def _train(model, *, divide=True):
    """Nothing in the loop makes the host wait, since that would hide a race."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    for step in range(4):
        batch = _batch(step).chunk(2)[dist.get_rank()] if divide else _batch(step)
        model(batch).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return model(_batch(0)).float()


def _trains_alike(model, tolerance=1e-5, **how):
    torch.testing.assert_close(_train(model, **how), _train(_model(), divide=False), atol=tolerance, rtol=0)


def _fully_shard(model, **options):
    from torch.distributed.fsdp import fully_shard

    for module in (*model, model):
        fully_shard(module, **options)
    return model


def ddp():
    for view in (False, True):
        options = {"bucket_cap_mb": 1e-4, "gradient_as_bucket_view": view, "find_unused_parameters": view}
        _trains_alike(DistributedDataParallel(_model(), device_ids=[dist.get_rank()], **options))


def ddp_made_on_a_side_stream():
    model = _model()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        model = DistributedDataParallel(model)
    _trains_alike(model)


def ddp_with_hooks():
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    power = powerSGD_hook.PowerSGDState(
        None, matrix_approximation_rank=8, start_powerSGD_iter=2, min_compression_rate=0
    )
    hooks = [default_hooks.allreduce_hook, default_hooks.fp16_compress_hook, default_hooks.bf16_compress_hook]
    for state, hook in [*((None, hook) for hook in hooks), (power, powerSGD_hook.powerSGD_hook)]:
        model = DistributedDataParallel(_model(), bucket_cap_mb=1e-4)
        model.register_comm_hook(state, hook)
        _trains_alike(model, 0.02)


def fsdp1():
    from torch.distributed import fsdp

    for options in (
        {},
        {"use_orig_params": True, "forward_prefetch": True, "limit_all_gathers": False},
        {"cpu_offload": fsdp.CPUOffload(True), "device_id": dist.get_rank()},
        {
            "mixed_precision": fsdp.MixedPrecision(torch.bfloat16),
            "sharding_strategy": fsdp.ShardingStrategy.SHARD_GRAD_OP,
        },
    ):
        policy = fsdp.wrap.ModuleWrapPolicy({nn.Linear})
        model = fsdp.FullyShardedDataParallel(_model(), auto_wrap_policy=policy, **options)
        _trains_alike(model, 0.03 if "mixed_precision" in options else 1e-5)


def fsdp2():
    from torch.distributed import fsdp

    _trains_alike(_fully_shard(_model()))
    _trains_alike(_fully_shard(_model(), offload_policy=fsdp.CPUOffloadPolicy()))
    _trains_alike(
        _fully_shard(_model(), mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)), 0.03
    )
    _trains_alike(
        _fully_shard(_model(), mesh=init_device_mesh("cuda", (2, 1), mesh_dim_names=("copies", "shards")))
    )


def sharding_shows_in_the_peak_memory():
    def peak(wrap):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model = wrap(nn.Sequential(*[nn.Linear(128, 128) for _ in range(16)]))
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(1, 128, device="cuda")).sum().backward()
        optimizer.step()
        return torch.cuda.max_memory_allocated() - before

    peak(nn.Module.cuda)  # cuBLAS keeps the workspace that it first takes.
    assert 0.45 < peak(_fully_shard) / peak(nn.Module.cuda) < 0.65


def whole_steps_in_cuda_graphs():
    def losses(wrap, graphed):
        model, x = wrap(_model()), _batch(dist.get_rank())
        optimizer, graph = (
            torch.optim.AdamW(model.parameters(), fused=True, capturable=True),
            torch.cuda.CUDAGraph(),
        )

        def step():
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        # DDP times its first ten steps, which a capture does not allow.
        for _ in range(11):
            step()
        if not graphed:
            return [step().item() for _ in range(3)]
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            loss = step()
        return [graph.replay() or loss.item() for _ in range(3)]

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for wrap in (DistributedDataParallel, _fully_shard):
            torch.testing.assert_close(losses(wrap, True), losses(wrap, False))


def compiled_ddp():
    _trains_alike(torch.compile(DistributedDataParallel(_model())))


def random_shards_differ_and_replicas_agree():
    from torch.distributed import tensor

    torch.manual_seed(0)
    mesh = init_device_mesh("cuda", (2,))
    for placement, equal in ((tensor.Shard(0), False), (tensor.Replicate(), True)):
        own = tensor.rand(8, 8, device_mesh=mesh, placements=[placement]).to_local()
        dist.all_gather(both := [torch.empty_like(own) for _ in range(2)], own)
        assert torch.equal(*both) == equal


def objects_travel_under_the_detailed_debug_level():
    level = dist.get_debug_level()
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    dist.all_gather_object(ranks := [None, None], dist.get_rank())
    dist.set_debug_level(level)
    assert ranks == [0, 1]


def tensor_parallelism():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model, mesh = _model(), init_device_mesh("cuda", (2,))
    for at, (linear, _) in enumerate(model):
        parallelize_module(linear, mesh, (RowwiseParallel if at % 2 else ColwiseParallel)())
    _trains_alike(model, divide=False)


def pipelining():
    from torch.distributed import pipelining as pp

    def loss(output, target):
        return (output - target).square().sum()

    rank, device, plain = dist.get_rank(), torch.device("cuda", dist.get_rank()), _model()
    loss(plain(_batch(0)), _batch(1)).backward()
    for kind in (
        pp.ScheduleGPipe,
        pp.Schedule1F1B,
        pp.ScheduleInterleaved1F1B,
        pp.ScheduleInterleavedZeroBubble,
    ):
        model, count = _model(), 4 if "Interleaved" in kind.__name__ else 2
        parts = {at: model[at * 4 // count : (at + 1) * 4 // count] for at in range(rank, count, 2)}
        stages = [pp.PipelineStage(part, at, count, device) for at, part in parts.items()]
        unscaled = {"scale_grads": False} if torch.__version__ >= "2.7" else {}
        schedule = kind(stages if count == 4 else stages[0], 4, loss_fn=loss, **unscaled)
        for _ in range(2):
            model.zero_grad()
            schedule.step(target=_batch(1)) if rank else schedule.step(_batch(0))
        torch.testing.assert_close(model[3 * rank][0].weight.grad, plain[3 * rank][0].weight.grad)


def checkpoints():
    from torch.distributed import checkpoint

    model, other = _fully_shard(_model()), _fully_shard(_model())
    expected = _train(model)
    with tempfile.TemporaryDirectory() as own:
        folders = [own]
        dist.broadcast_object_list(folders)
        now, later = (os.path.join(folders[0], name) for name in ("now", "later"))
        checkpoint.save(model.state_dict(), checkpoint_id=now)
        host = dist.new_group(backend="gloo")
        checkpoint.async_save(model.state_dict(), checkpoint_id=later, process_group=host).result()
        for folder in (now, later):
            state = copy.deepcopy(other.state_dict())
            checkpoint.load(state, checkpoint_id=folder)
            other.load_state_dict(state)
            torch.testing.assert_close(other(_batch(0)), expected)
            other.reshard()
        dist.barrier()
