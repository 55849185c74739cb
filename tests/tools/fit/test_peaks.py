"""A prediction gives the peaks of a run that computes everything, on every rank."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import everyrank

WIDTH = 128


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 512), nn.Linear(512, WIDTH)
        self.recomputes = False

    def inner(self, x):
        return self.down(nn.functional.dropout(nn.functional.gelu(self.up(self.norm(x))), 0.1))

    def forward(self, x):
        return x + (checkpoint(self.inner, x, use_reentrant=False) if self.recomputes else self.inner(x))


def blocks():
    return nn.Sequential(Block(), Block()).cuda()


def train(model, step=None, **options):
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for _ in range(2):
        x = torch.randn(160, WIDTH, device="cuda")
        step(x) if step else model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def ddp_with_autocast(world):
    model = nn.parallel.DistributedDataParallel(blocks())

    def step(x):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(x).square().mean()
        loss.backward()

    train(model, step, fused=True)


def first_fsdp(world):
    train(FullyShardedDataParallel(nn.Sequential(*map(FullyShardedDataParallel, blocks()))))


def fsdp2_with_tensor_parallelism_and_checkpointing(world):
    mesh, model = init_device_mesh("cuda", (world.size // 2, 2), mesh_dim_names=("data", "tensor")), blocks()
    for block in model:
        block.recomputes = True
        parallelize_module(block, mesh["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        fully_shard(block, mesh=mesh["data"])
    train(fully_shard(model, mesh=mesh["data"]))


def pipeline(world, stages=2):
    mesh = init_device_mesh("cuda", (stages, world.size // stages), mesh_dim_names=("stage", "data"))
    at = mesh["stage"].get_local_rank()
    model = fully_shard(nn.Sequential(*(Block() for _ in range(1 + at))).cuda(), mesh=mesh["data"])
    stage = pipelining.PipelineStage(model, at, stages, world.device, group=mesh["stage"].get_group())
    schedule = pipelining.Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    train(model, lambda x: schedule.step(*[x][: at == 0], target=x if at == stages - 1 else None))


def context_parallelism(world):
    from torch.distributed.tensor.experimental import context_parallel

    mesh, model = init_device_mesh("cuda", (world.size,)), blocks()

    def step(x):
        with (
            context_parallel(mesh, buffers=[x], buffer_seq_dims=[0]),
            sdpa_kernel(SDPBackend.FLASH_ATTENTION),
        ):
            heads = model[0].up(x).view(1, len(x), 8, 64).transpose(1, 2).bfloat16()
            nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True).sum().backward()

    train(model, step)


def compiled(world):
    model = blocks()
    train(nn.parallel.DistributedDataParallel(torch.compile(model)))


def experts(world):
    """Its router is made to spread the tokens evenly, which a prediction takes for granted."""
    model = nn.ModuleList(Block() for _ in range(4)).cuda()

    def step(x):
        even = nn.functional.one_hot(torch.arange(len(x), device="cuda") % 4).float()
        chosen = (even + 0 * x.sum()).topk(1).indices.flatten()
        counts = torch.bincount(chosen, minlength=4)
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts)
        pieces = x[chosen.argsort()].split(arriving.tolist())
        sum(expert(piece).sum() for expert, piece in zip(model, pieces, strict=True)).backward()

    train(model, step)


def peaks_of(program, world):
    program(world)
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def computed_and_predicted(program, size):
    if program in (fsdp2_with_tensor_parallelism_and_checkpointing, pipeline) and torch.__version__ < "2.7":
        pytest.skip("this torch refuses the first, and its pipeline does not wait for FSDP's stream")
    computed = everyrank.run(
        functools.partial(peaks_of, program), size, virtual_gpus=2, nodes=size // 2, ignore="advice"
    )
    return computed, everyrank.assert_fits(program, size, virtual_gpus=2)


@pytest.mark.parametrize(
    "program",
    [
        ddp_with_autocast,
        first_fsdp,
        fsdp2_with_tensor_parallelism_and_checkpointing,
        context_parallelism,
        pipeline,
        compiled,
        experts,
    ],
)
def test_all_ranks_run(program, capsys):
    computed, predicted = computed_and_predicted(program, 2)
    assert predicted == computed
    assert ("upper bound" in capsys.readouterr().out) == (program is compiled)


@pytest.mark.parametrize(
    ("program", "ran"),
    [
        (ddp_with_autocast, "ranks 0, 9 ran"),
        (fsdp2_with_tensor_parallelism_and_checkpointing, "ranks 0, 9 ran"),
        (pipeline, "ranks 0, 4-5, 9 ran"),
    ],
)
def test_a_few_ranks_stand_in_for_the_others(program, ran, capsys):
    computed, predicted = computed_and_predicted(program, 10)
    # Rank 8 may have the last and smallest shard, and is given the peak of its fuller neighbour.
    assert predicted[8] >= computed[8]
    assert predicted[:8] + predicted[9:] == computed[:8] + computed[9:]
    assert ran in capsys.readouterr().out


def test_the_program_sees_the_predicted_figures(capsys):
    def program(world):
        print(
            "seen",
            torch.empty(30 << 30, dtype=torch.uint8, device="cuda").numel()
            == torch.cuda.max_memory_allocated(),
        )

    assert everyrank.assert_fits(program, 1) == [(30 << 30, 30 << 30)]
    assert "seen True" in capsys.readouterr().out
