"""A small language model, trained in parallel by hand and by torch's wrappers. `bug` plants one mistake."""

import functools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WORDS, WIDTH, HEADS, LENGTH, BATCH = 32, 32, 4, 8, 8


class Axis:
    """One direction of the grid of ranks."""

    def __init__(self, group=None):
        self.group = group
        self.size, self.rank = (group.size(), group.rank()) if group else (1, 0)

    def sum(self, tensor):
        if self.size > 1:
            dist.all_reduce(tensor := tensor.clone(memory_format=torch.contiguous_format), group=self.group)
        return tensor

    def part(self, tensor, dim):
        return tensor.chunk(self.size, dim)[self.rank]

    def gather(self, tensor, dim, order=1):
        parts = [torch.empty_like(tensor := tensor.contiguous()) for _ in range(self.size)]
        if self.size > 1:
            dist.all_gather(parts, tensor, group=self.group)
        return torch.cat(parts[::order], dim) if self.size > 1 else tensor


@functools.cache
def axes(layout):
    """From a text such as "dp2 tp2"."""
    sizes = {word[:2]: int(word[2:]) for word in layout.split()}
    found = dict.fromkeys(("dp", "pp", "cp", "tp"), Axis())
    if sizes:
        mesh = dist.init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        found.update({name: Axis(mesh.get_group(name)) for name in sizes})
    return found


class Passes(torch.autograd.Function):
    """Applies one function going forward, and another to the gradient."""

    @staticmethod
    def forward(context, tensor, forward, backward):
        context.backward_function = backward
        return forward(tensor).clone()

    @staticmethod
    def backward(context, gradient):
        return context.backward_function(gradient), None, None


def same(tensor):
    return tensor.clone()


class Column(nn.Linear):
    def shard(self, tp, bug, sections=1):
        self.tp, self.bug = tp, bug
        for name, whole in list(self.named_parameters()):
            setattr(self, name, nn.Parameter(torch.cat([tp.part(s, 0) for s in whole.chunk(sections)])))

    def forward(self, x):
        return super().forward(x if self.bug == "no backward sum" else Passes.apply(x, same, self.tp.sum))


class Row(nn.Linear):
    def shard(self, tp, bug):
        self.tp, self.bug = tp, bug
        self.weight = nn.Parameter(tp.part(self.weight, 1).clone())

    def forward(self, x):
        if self.bug == "bias on every rank":
            return Passes.apply(super().forward(x), self.tp.sum, same)
        y = F.linear(x, self.weight)
        for _ in range(1 + (self.bug == "summed twice")):
            y = Passes.apply(y, self.tp.sum, same)
        return y + self.bias


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.up = Column(WIDTH, 3 * WIDTH), Column(WIDTH, 2 * WIDTH)
        # Its output is each rank's part of a sum.
        self.mix = nn.Linear(WIDTH, WIDTH, bias=False)
        self.down = Row(2 * WIDTH, WIDTH)

    def shard(self, grid, bug):
        self.tp, self.cp, self.bug = grid["tp"], grid["cp"], bug
        self.qkv.shard(self.tp, "", 1 if bug == "qkv cut in one piece" else 3)
        self.up.shard(self.tp, bug)
        self.down.shard(self.tp, bug)
        self.mix.weight = nn.Parameter(self.tp.part(self.mix.weight, 1).clone())

    def forward(self, x):
        cp = self.cp
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, WIDTH // HEADS)).permute(2, 0, 3, 1, 4)
        back = (
            (lambda g: cp.part(g, 2))
            if self.bug == "gather without a sum"
            else lambda g: cp.part(cp.sum(g), 2)
        )
        k, v = (Passes.apply(t, lambda t: cp.gather(t, 2), back) for t in (k, v))
        mask = torch.ones(LENGTH, LENGTH).tril().bool()
        mask = mask[: q.shape[2]] if self.bug == "mask not offset" else cp.part(mask, 0)
        mixed = self.mix(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
        x = x + (mixed if self.bug == "no forward sum" else Passes.apply(mixed, self.tp.sum, same))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Head(Column):
    def forward(self, x):
        gather = functools.partial(self.tp.gather, dim=-1, order=-1 if self.bug == "gather reversed" else 1)
        return Passes.apply(super().forward(x), gather, lambda g: self.tp.part(g, -1))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = Head(WIDTH, WORDS, bias=False)


def batches(seed, steps):
    return torch.randint(WORDS, (steps, BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(seed))


def by_hand(world, layout="", dtype=torch.float32, seed=0, bug="", steps=2):
    """Every stage builds the whole model, and calls only its own layers."""
    grid = axes(layout)
    dp, pp, cp, tp = grid.values()
    torch.manual_seed(seed + world.rank * (bug == "a seed for each rank"))
    model = Model().to(dtype)
    for block in model.blocks:
        block.shard(grid, bug)
    model.head.shard(tp, bug if bug == "gather reversed" else "")
    rate = 0.02 if bug == "one rank's own rate" and world.rank == 1 else 0.01
    # Adam's squared gradients underflow in float16.
    optimizer = (torch.optim.SGD if dtype is torch.float16 else torch.optim.AdamW)(model.parameters(), rate)
    first, last = pp.rank == 0, pp.rank == pp.size - 1
    count = 2 if pp.size > 1 else 1
    for batch in batches(seed, steps):
        optimizer.zero_grad()
        for tokens in batch[0 if bug == "data not divided" else dp.rank :: dp.size].chunk(count):
            inputs, targets = cp.part(tokens[:, :-1], 1), cp.part(tokens[:, 1:], 1)
            if first:
                x = model.embed(inputs)
            else:
                received = torch.empty(*inputs.shape, WIDTH, dtype=dtype)
                dist.recv(received, group=pp.group, group_src=0)
                x = received.requires_grad_()
            for block in model.blocks[pp.rank : pp.rank + 1] if pp.size > 1 else model.blocks:
                x = block(x)
            if last:
                loss = F.cross_entropy(model.head(x).flatten(0, 1).float(), targets.flatten())
                (loss if bug == "micro-batches not averaged" else loss / count).backward()
            else:
                dist.send(x.detach(), group=pp.group, group_dst=1)
                dist.recv(gradient := torch.empty_like(x), group=pp.group, group_src=1)
                x.backward(gradient)
            if not first:
                dist.send(received.grad, group=pp.group, group_dst=0)
        for name, parameter in model.named_parameters():
            if parameter.grad is not None and (bug, name) != (
                "one gradient not reduced",
                "blocks.0.norm2.weight",
            ):
                parameter.grad = dp.sum(cp.sum(parameter.grad)) / (
                    1 if bug == "sum for mean" else dp.size * cp.size
                )
        if bug.startswith("slightly"):
            gradient = model.blocks[0].up.weight.grad
            error = torch.randn(gradient.shape) if bug == "slightly noisy" else 1
            gradient.copy_(gradient.float() * (1 + error * (0.01 if dtype is torch.float32 else 0.05)))
        optimizer.step()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def by_torch(world, wrapper="", seed=0, bug=""):
    torch.manual_seed(seed)
    # 33 rows make uneven shards.
    model = nn.Sequential(nn.Embedding(WORDS + 1, WIDTH), Residual(), Residual(), nn.Linear(WIDTH, WORDS + 1))
    if wrapper == "pipeline":
        return _pipeline(world, model, seed, bug)
    model, rank, size = _wrapped(world, model, wrapper)
    settings = {"lr": 0.1, "momentum": 0.9, "foreach": False}
    if wrapper == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **settings)
    else:
        optimizer = torch.optim.SGD(model.parameters(), **settings)
    for batch in batches(seed, 2):
        tokens = batch[rank::size]
        optimizer.zero_grad()
        (loss_of(model(tokens[:, :-1]), tokens[:, 1:]) * (1.01 if bug else 1)).backward()
        optimizer.step()


def _wrapped(world, model, wrapper):
    """The model, and this rank's place among those that divide the data."""
    if wrapper in ("fsdp", "fsdp and tp"):
        shape = (world.size, 1) if wrapper == "fsdp" else (2, 2)
        mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
        for block in model[1:3]:
            if wrapper != "fsdp":
                parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
            fully_shard(block, mesh=mesh["dp"])
        return fully_shard(model, mesh=mesh["dp"]), mesh["dp"].get_local_rank(), shape[0]
    if wrapper.startswith("flat"):
        options = {"device_id": torch.device("cpu"), "use_orig_params": wrapper == "flat views"}
        model[1] = FullyShardedDataParallel(model[1], **options)
        model = FullyShardedDataParallel(model, **options)
    elif wrapper:
        if wrapper == "checkpoint":
            model[1] = checkpoint_wrapper(model[1])
        if wrapper == "compile":
            model[1] = torch.compile(model[1], backend="aot_eager", fullgraph=True)
        model = nn.parallel.DistributedDataParallel(model)
    return model, world.rank, world.size


def _pipeline(world, model, seed, bug):
    layers = model[world.rank : world.rank + 1]
    # torch 2.6 cannot take a view as a stage's output.
    layers.register_forward_hook(lambda module, inputs, output: output.clone())
    stage = PipelineStage(layers, world.rank, world.size, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 4, loss_of)
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.1, momentum=0.9)
    for tokens in batches(seed, 2):
        optimizer.zero_grad()
        schedule.step(*[tokens[:, :-1].contiguous()] * (world.rank == 0), target=tokens[:, 1:])
        # Older versions of torch add up the micro-batches' gradients.
        for parameter in layers.parameters():
            parameter.grad *= (1.01 if bug else 1) / (1 if hasattr(schedule, "scale_grads") else 4)
        optimizer.step()
