"""Generates training programs. A `Program` is a `fn(world)` for 1 to 4 ranks, and `programs` draws them.

Without a fault or dropout, each computes the same training on any number of ranks, from the same starting
weights and data in every dtype. So its run on one rank in float64 is the truth.
"""

import contextlib
import dataclasses
import functools
import gc
import inspect
import random
import weakref
from collections import Counter
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint, data

ROWS, WIDTH, BLOCKS = 12, 6, 4
"""The rows are those of one micro-batch, on all ranks together."""
MOST_NORM = 0.05
"""So small that clipping always acts."""

CHOICES = {
    "loader": ("list", "iterable", "sampler", "shuffled", "batch_sampler"),
    "workers": (0, 0, 0, 1),
    "wrapper": ("ddp", "fsdp1", "fsdp2", "pipeline", "by_hand"),
    "optimizer": ("sgd", "adamw", "zero", "flat", "flat_sharded"),
    "accumulation": (1, 2, 3),
    "clipping": (None, "norm", "by_hand"),
    "checkpointing": (None, None, "full", "reentrant", "selective"),
    "compile": (False, False, False, False, True),
}
FAULTS = {
    "factor": "The gradients are summed over the ranks, where a mean belongs.",
    "one_gradient": "From `fault_step` on, one gradient is 1% too large on every rank, before clipping.",
    "norm_twice": "The squared norm by which gradients are clipped is counted once for each rank.",
    "same_data": "Every rank takes rank 0's rows.",
    "unreduced": "From `fault_step` on, the gradients are not reduced.",
    "lone_step": "From `fault_step` on, only rank 0 steps.",
    "learning_rate": "From `fault_step` on, the last rank has another learning rate.",
    "one_element": "After `fault_step`, the last rank changes one element of one weight.",
    "not_finite": "In `fault_step`, one input of the last rank is NaN.",
}
"""On one rank none of them acts."""


class Result(NamedTuple):
    weights: dict
    """Whole, by their plain names. A pipeline's stage has only its own."""
    losses: list
    norms: list
    """Of each step's whole gradient, once reduced and before clipping."""
    generators: tuple
    calls: dict
    """How often each method of the program's classes was called."""
    alive: list
    """What had outlived its last use: after each step, and at the end."""


@dataclasses.dataclass(frozen=True)
class Program:
    loader: str = "sampler"
    workers: int = 0
    wrapper: str = "ddp"
    optimizer: str = "sgd"
    accumulation: int = 1
    clipping: str | None = None
    checkpointing: str | None = None
    compile: bool = False
    dtype: torch.dtype = torch.float32
    width: int = WIDTH
    dropout: float = 0.0
    steps: int = 3
    seed: int = 0
    fault: str | None = None
    fault_step: int = 0
    """Counted from 0."""

    def __call__(self, world):
        # Without the collector, an object dies at the same point in every run.
        gc.disable()
        try:
            run = _Run(self, world)
            result, watched = run.train(), run.watched
            del run
            gc.collect()
            result.alive.append(_alive(watched))
            return result
        finally:
            gc.enable()

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def replicated(self):
        """Whether every rank holds all weights."""
        return self.wrapper in ("ddp", "by_hand")

    @property
    def possible(self):
        # A sharded optimizer communicates in its step, so that a lone step would hang.
        sharded = self.optimizer in ("zero", "flat_sharded")
        return not (
            (self.optimizer not in ("sgd", "adamw") and not self.replicated)
            or (self.loader == "list" and self.workers)
            or (self.checkpointing == "reentrant" and self.wrapper == "pipeline")
            or (self.fault in ("unreduced", "lone_step", "one_element") and not self.replicated)
            or (self.fault == "norm_twice" and self.clipping != "by_hand")
            or (self.fault == "lone_step" and sharded)
            or (self.fault == "same_data" and self.wrapper == "pipeline")
        )

    def __str__(self):
        changed = (one.name for one in dataclasses.fields(self) if getattr(self, one.name) != one.default)
        return ",".join(f"{name}={getattr(self, name)}" for name in changed)


def programs(count, seed, **fixed):
    """Always the same for one seed. A keyword fixes a field, or as a tuple gives the choices for it."""
    choices = CHOICES | {name: one if isinstance(one, tuple) else (one,) for name, one in fixed.items()}
    chance, drawn = random.Random(seed), []
    while len(drawn) < count:
        # The wrapper is drawn first, or those that allow few optimizers would be rare.
        wrapper = choices["wrapper"][len(drawn) % len(choices["wrapper"])]
        for _ in range(1000):
            fields = {name: chance.choice(some) for name, some in choices.items()} | {"wrapper": wrapper}
            if (program := Program(**{"seed": chance.randrange(1000), **fields})).possible:
                drawn.append(program)
                break
        else:
            raise ValueError(f"No program with the wrapper {wrapper} fits {fixed}.")
    return drawn


_calls = Counter()


def _counting(*names):
    def counted(name, method):
        @functools.wraps(method)
        def wrapper(*args, **kwargs):
            _calls[name] += 1
            return method(*args, **kwargs)

        return wrapper

    def decorate(kind):
        for name in names:
            setattr(kind, name, counted(f"{kind.__name__}.{name}", getattr(kind, name)))
        return kind

    return decorate


@_counting("__len__", "__getitem__")
class Table(data.Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


@_counting("__iter__")
class Stream(data.IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


@_counting("__len__", "__iter__")
class Batches(data.BatchSampler):
    pass


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.linear, self.drop = nn.LayerNorm(width), nn.Linear(width, width), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.drop(self.linear(self.norm(x)).tanh())


def _save_products(context, op, *args, **kwargs):
    policy = checkpoint.CheckpointPolicy
    return policy.MUST_SAVE if op is torch.ops.aten.addmm.default else policy.PREFER_RECOMPUTE


@_counting("forward", "parameters", "named_parameters", "named_modules", "state_dict", "__repr__")
class Net(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.blocks = nn.ModuleDict({str(at): Block(program.width, program.dropout) for at in range(BLOCKS)})
        self.checkpointing = program.checkpointing

    def forward(self, x):
        options = {"use_reentrant": self.checkpointing == "reentrant"}
        if self.checkpointing == "selective":
            contexts = checkpoint.create_selective_checkpoint_contexts
            options["context_fn"] = functools.partial(contexts, _save_products)
        for name, block in self.blocks.items():
            # A reentrant checkpoint needs an input that has a gradient.
            x = checkpoint.checkpoint(block, x, **options) if self.checkpointing and name != "0" else block(x)
        return x


def _alive(watched):
    return sorted(name for name, reference in watched.items() if reference() is not None)


def _whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class _Run:
    def __init__(self, program, world):
        _calls.clear()
        self.program, self.rank, self.size, self.device = program, world.rank, world.size, world.device
        self.fault = program.fault if world.size > 1 else None
        self.last = world.rank == world.size - 1
        self.watched, self.schedule, self.flat = {}, None, None
        torch.manual_seed(program.seed)
        self.net = Net(program).to(world.device, program.dtype)
        self.model = self._wrapped(self.net)
        self.weights = list(self.model.parameters())
        self.optimizer = self._optimizer()
        self.trained = self.weights if self.flat is None else [self.flat]
        self.loader = self._loader()
        torch.manual_seed(program.seed + 1 + world.rank)
        self._watch(net=self.net, optimizer=self.optimizer, weight=self.weights[0])

    def _watch(self, **objects):
        self.watched |= {name: weakref.ref(one) for name, one in objects.items()}

    def _wrapped(self, net):
        wrapper = self.program.wrapper
        for block in net.blocks.values() if self.program.compile else ():
            block.compile(backend="aot_eager")
        if wrapper == "ddp":
            return DistributedDataParallel(net)
        if wrapper == "fsdp1":
            from torch.distributed.fsdp import FullyShardedDataParallel, wrap

            return FullyShardedDataParallel(
                net,
                auto_wrap_policy=wrap.ModuleWrapPolicy({Block}),
                device_id=self.device,
                use_orig_params=self.program.compile or self.program.seed % 2 == 1,
            )
        if wrapper == "fsdp2":
            from torch.distributed import device_mesh, fsdp

            mesh = device_mesh.init_device_mesh(self.device.type, (self.size,))
            for module in (*net.blocks.values(), net):
                fsdp.fully_shard(module, mesh=mesh)
        if wrapper == "pipeline" and self.size > 1:
            from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

            for at in range(BLOCKS):
                if at * self.size // BLOCKS != self.rank:
                    del net.blocks[str(at)]
            scales = "scale_grads" in inspect.signature(ScheduleGPipe).parameters
            self.schedule = ScheduleGPipe(
                PipelineStage(net, self.rank, self.size, self.device),
                2,
                loss_fn=lambda output, y: self._loss(output, y) / 2,
                **({"scale_grads": False} if scales else {}),
            )
        return net

    def _optimizer(self):
        kind = self.program.optimizer
        if kind == "sgd":
            return torch.optim.SGD(self.weights, lr=0.1, momentum=0.9)
        if kind == "adamw":
            return torch.optim.AdamW(self.weights, lr=0.01)
        if kind == "zero":
            from torch.distributed.optim import ZeroRedundancyOptimizer

            return ZeroRedundancyOptimizer(self.weights, torch.optim.SGD, lr=0.1, momentum=0.9)
        flat = self._flattened(self.weights)
        self.flat = nn.Parameter(flat.chunk(self.size)[self.rank].clone() if kind == "flat_sharded" else flat)
        return torch.optim.SGD([self.flat], lr=0.1, momentum=0.9)

    def _flattened(self, tensors):
        flat = torch.cat([tensor.detach().flatten() for tensor in tensors])
        return F.pad(flat, (0, -len(flat) % self.size))

    def _loader(self):
        program = self.program
        shards, shard = (1, 0) if program.wrapper == "pipeline" else (self.size, self.rank)
        shard = 0 if self.fault == "same_data" else shard
        shape = 2, ROWS * program.accumulation * program.steps, program.width
        x, y = torch.randn(shape, generator=torch.Generator().manual_seed(program.seed)).to(program.dtype)
        rows, own = ROWS // shards, slice(shard, None, shards)
        if program.loader == "list":
            return list(zip(x[own].split(rows), y[own].split(rows), strict=True))
        if program.loader == "iterable":
            dataset, options = Stream(x[own], y[own]), {"batch_size": rows}
        else:
            dataset = Table(x, y)
            sampler = data.DistributedSampler(dataset, shards, shard, shuffle=program.loader == "shuffled")
            options = {"batch_size": rows, "sampler": sampler}
            if program.loader == "batch_sampler":
                options = {"batch_sampler": Batches(sampler, rows, drop_last=False)}
        loader = data.DataLoader(dataset, num_workers=program.workers, **options)
        self._watch(dataset=dataset, loader=loader)
        return loader

    def _loss(self, output, y):
        factor = self.size if self.fault == "factor" else 1
        return F.mse_loss(output, y) * factor / self.program.accumulation

    def train(self):
        batches, losses, norms, alive = iter(self.loader), [], [], []
        for step in range(self.program.steps):
            fault = self.fault if step >= self.program.fault_step else None
            begins = step == self.program.fault_step and self.last
            for left in reversed(range(self.program.accumulation)):
                poisoned = fault == "not_finite" and begins
                losses += self._backward(*next(batches), not left and fault != "unreduced", poisoned)
            if fault == "one_gradient":
                self._enlarge_a_gradient()
            self._reduce(fault != "unreduced")
            norms.append(self._clip())
            if fault == "learning_rate" and begins:
                self.optimizer.param_groups[0]["lr"] *= 2
            if fault != "lone_step" or self.rank == 0:
                self._step()
            if fault == "one_element" and begins:
                weight = random.Random(self.program.seed).choice(self.weights).data.view(-1)
                weight[random.Random(self.program.seed).randrange(len(weight))] += 0.25
            self.model.zero_grad()
            self.optimizer.zero_grad()
            alive.append(_alive(self.watched))
        del batches
        calls = dict(_calls)
        generators = torch.get_rng_state().tolist(), random.getstate()
        return Result(self._whole_weights(), losses, norms, generators, calls, alive)

    def _backward(self, x, y, reduces, poisoned):
        x, y = x.to(self.device, copy=True), y.to(self.device, copy=True)
        if poisoned:
            (x if self.schedule is None else y)[0, 0] = float("nan")
        self._watch(x=x)
        if self.schedule is not None:
            losses = []
            self.schedule.step(*([x] if self.rank == 0 else []), target=y, losses=losses)
            return [sum(losses).item()] if losses else []
        unreduced = self.program.wrapper == "ddp" and not reduces
        with self.model.no_sync() if unreduced else contextlib.nullcontext():
            output = self.model(x)
            loss = self._loss(output, y)
            loss.backward()
        self._watch(output=output, loss=loss)
        return [loss.item()]

    def _enlarge_a_gradient(self):
        if (gradient := self.weights[-1].grad) is not None:
            gradient.mul_(1.01)

    def _reduce(self, reduces):
        by_hand = self.program.wrapper == "by_hand" and reduces
        gradients = [weight.grad for weight in self.weights]
        if self.flat is not None:
            gradients = [self._flattened(gradients)]
        for gradient in gradients if by_hand else ():
            dist.all_reduce(gradient)
            gradient /= self.size
        if self.flat is not None:
            sharded = self.program.optimizer == "flat_sharded"
            self.flat.grad = gradients[0].chunk(self.size)[self.rank].clone() if sharded else gradients[0]

    def _clip(self):
        program = self.program
        gradients = [tensor.grad for tensor in self.trained if tensor.grad is not None]
        # gloo's thread lets go of a tensor that it has reduced in its own time.
        if program.wrapper != "by_hand":
            self._watch(gradient=gradients[0])
        split = program.wrapper in ("fsdp1", "pipeline") or program.optimizer == "flat_sharded"
        if program.clipping == "norm" and program.wrapper == "fsdp1":
            return self.model.clip_grad_norm_(MOST_NORM).item()
        if program.clipping == "norm" and not split:
            return _whole(nn.utils.clip_grad_norm_(self.trained, MOST_NORM)).item()
        squares = sum(_whole(gradient.square().sum()) for gradient in gradients)
        if split:
            dist.all_reduce(squares)
        norm = (squares * (self.size if self.fault == "norm_twice" else 1)).sqrt()
        if program.clipping == "norm":
            nn.utils.clip_grads_with_norm_(self.trained, MOST_NORM, norm)
        for gradient in gradients if program.clipping == "by_hand" else ():
            gradient.mul_(min(1.0, MOST_NORM / (norm.item() + 1e-6)))
        return norm.item()

    @torch.no_grad()
    def _step(self):
        self.optimizer.step()
        if (flat := self.flat) is None:
            return
        if self.program.optimizer == "flat_sharded":
            dist.all_gather(shards := [torch.empty_like(flat) for _ in range(self.size)], flat.detach())
            flat = torch.cat(shards)
        at = 0
        for weight in self.weights:
            weight.copy_(flat[at : at + weight.numel()].view_as(weight))
            at += weight.numel()

    def _whole_weights(self):
        gathers = self.program.wrapper == "fsdp1"
        with self.model.summon_full_params(self.model) if gathers else contextlib.nullcontext():
            return {
                name.replace("_fsdp_wrapped_module.", ""): _whole(weight.detach()).to("cpu", copy=True)
                for name, weight in self.net.named_parameters()
            }
