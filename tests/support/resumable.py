"""A trainer that saves and restores everything, unless it is told to make one mistake."""

import copy
import dataclasses
import itertools
import os
import random
import shutil

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, DistributedSampler

ROWS, MICRO_BATCHES, EPOCH = 12, 2, 4
"""The rows are those of a micro-batch on all ranks together. An epoch is so many steps."""


@dataclasses.dataclass(frozen=True)
class Trainer:
    mistake: str = ""
    """Or several, joined by +."""
    wrapper: str = "ddp"
    """Or fsdp1, fsdp2 or zero."""
    random: bool = True
    """Whether it has dropout, noise and batch norm, with which no other number of ranks can agree."""
    autocast: bool = False
    steps: int = 6
    every: int = 3
    seed: int = 0

    def __call__(self, world, folder):
        _Run(self, world, folder).train()


class _Run:
    def __init__(self, trainer, world, folder):
        self.trainer, self.world, self.folder = trainer, world, folder
        self.mistakes = trainer.mistake.split("+")
        torch.manual_seed(trainer.seed)
        self.rows = torch.randn(ROWS * MICRO_BATCHES * EPOCH, 8)
        # Under FSDP each rank has its own statistics, of which a distributed checkpoint keeps one.
        norm = nn.LayerNorm(24) if trainer.wrapper.startswith("fsdp") else nn.BatchNorm1d(24)
        chance = [norm, nn.Dropout(0.2)] if trainer.random else []
        self.net = nn.Sequential(nn.Linear(8, 24), *chance, nn.Tanh(), nn.Linear(24, 4)).to(world.device)
        self.average = copy.deepcopy(self.net) if trainer.wrapper == "ddp" else nn.Identity()
        self.model = self._wrapped()
        weights = list(self.model.parameters())
        self.shadow = [weight.detach().clone() for weight in weights if trainer.wrapper == "ddp"]
        if trainer.wrapper == "zero":
            self.optimizer = ZeroRedundancyOptimizer(weights, torch.optim.AdamW, lr=0.01)
        else:
            self.optimizer = torch.optim.AdamW(weights, lr=0.01)
        if "slow_scheduler" in self.mistakes:
            self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 100)
        else:
            self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 1 / (step + 1))
        scales = trainer.wrapper == "ddp"
        self.scaler = torch.amp.GradScaler(world.device.type, 16.0, growth_interval=2, enabled=scales)
        self.own = torch.Generator().manual_seed(world.rank)
        torch.manual_seed(trainer.seed + 1 + world.rank)
        np.random.seed(trainer.seed + world.rank)
        self.done = 0

    def _wrapped(self):
        if self.trainer.wrapper == "fsdp1":
            return FullyShardedDataParallel(self.net, device_id=self.world.device, use_orig_params=True)
        if self.trainer.wrapper == "fsdp2":
            return fully_shard(self.net, mesh=init_device_mesh(self.world.device.type, (self.world.size,)))
        return nn.parallel.DistributedDataParallel(self.net)

    def _batches(self):
        epoch, taken = divmod(self.done, EPOCH)
        sampler = DistributedSampler(self.rows, rank=0 if "shard" in self.mistakes and self.done else None)
        loader = DataLoader(self.rows, ROWS // self.world.size, sampler=sampler, generator=torch.Generator())
        skipped = (
            0
            if "data" in self.mistakes
            else taken * (1 if "micro_batches" in self.mistakes else MICRO_BATCHES)
        )
        for epoch in itertools.count(epoch):  # noqa: B020
            sampler.set_epoch(0 if "shuffle" in self.mistakes and self.restarted else epoch)
            yield from itertools.islice(loader, skipped, None)
            skipped = 0

    def train(self):
        self.restarted = (self.folder / "latest").exists() and "everything" not in self.mistakes
        if self.restarted:
            self.load(self.folder / (self.folder / "latest").read_text())
        batches, first = self._batches(), self.done
        for step in range(0 if "count" in self.mistakes else self.done, self.trainer.steps):
            weight = 1 + 0.01 * (step - first if "hidden" in self.mistakes else step)
            for _ in range(MICRO_BATCHES):
                self.scaler.scale(self._loss(next(batches)) * weight).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.scheduler.step()
            self.optimizer.zero_grad()
            with torch.no_grad():
                for copies in (self.average.parameters(), self.shadow):
                    for average, weight in zip(copies, self.net.parameters(), strict=False):
                        average.lerp_(weight, 0.1)
            self.done = step + 1
            if self.done % self.trainer.every == 0:
                self.save()

    def _loss(self, x):
        wanted = x[:, :4].sin()
        if self.trainer.random:
            x = x + torch.randn(x.shape, generator=self.own) * (random.random() + np.random.rand()) / 10
        if "unseeded" in self.mistakes:
            x = x + int.from_bytes(os.urandom(4), "big") / 2**32
        with torch.autocast(self.world.device.type, torch.bfloat16, enabled=self.trainer.autocast):
            return (self.model(x.to(self.world.device)) - wanted.to(self.world.device)).square().mean()

    def _sharded_state(self):
        model, optimizer = state_dict.get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def save(self):
        name = "last" if "in_place" in self.mistakes else f"step{self.done}"
        target, rank = self.folder / name, self.world.rank
        if "removed_first" in self.mistakes and rank == 0 and (self.folder / "latest").exists():
            shutil.rmtree(self.folder / (self.folder / "latest").read_text())
        if "marker_first" in self.mistakes and rank == 0:
            self._mark(name)
        target.mkdir(exist_ok=True)
        generators = torch.get_rng_state(), random.getstate(), np.random.get_state(), self.own.get_state()
        torch.save(generators, target / f"generators{rank}.pt")
        state = {part: getattr(self, part).state_dict() for part in ("scheduler", "scaler", "average")}
        if self.trainer.wrapper == "zero":
            self.optimizer.consolidate_state_dict()
        if self.trainer.wrapper.startswith("fsdp"):
            dcp.save(self._sharded_state(), checkpoint_id=target / "shards")
        elif rank == 0:
            state |= {"model": self.net.state_dict(), "optimizer": self.optimizer.state_dict()}
        if rank == 0:
            torch.save({**state, "shadow": self.shadow, "done": self.done}, target / "state.pt")
        if "no_barrier" not in self.mistakes:
            dist.barrier()
        if rank == 0:
            self._mark(name)
        dist.barrier()

    def _mark(self, name):
        (self.folder / "latest.new").write_text(name)
        os.replace(self.folder / "latest.new", self.folder / "latest")

    def load(self, source):
        mistakes, rank = self.mistakes, self.world.rank
        state = torch.load(source / "state.pt", weights_only=False)
        self.done = state["done"]
        if self.trainer.wrapper.startswith("fsdp"):
            dcp.load(sharded := self._sharded_state(), checkpoint_id=source / "shards")
            model, optimizer = sharded.values()
            state_dict.set_state_dict(
                self.model, self.optimizer, model_state_dict=model, optim_state_dict=optimizer
            )
            self._damage_shards()
        else:
            self._load_whole(state)
        for part in ("scheduler", "scaler", "average"):
            if part not in mistakes and f"slow_{part}" not in mistakes:
                getattr(self, part).load_state_dict(state[part])
        if "shadow" not in mistakes:
            self.shadow = state["shadow"]
        if self.trainer.random:
            own = source / f"generators{rank}.pt"
            path = source / "generators0.pt" if "generators_of_rank_0" in mistakes else own
            setters = torch.set_rng_state, random.setstate, np.random.set_state, self.own.set_state
            saved = torch.load(path, weights_only=False)
            for name, restore, value in zip(("torch", "python", "numpy", "own"), setters, saved, strict=True):
                if f"{name}_generator" not in mistakes:
                    restore(value)

    @torch.no_grad()
    def _damage_shards(self):
        weight = self.net[0].weight
        if "optimizer" in self.mistakes:
            self.optimizer.state.clear()
        if "shard_order" in self.mistakes:
            weight.to_local().copy_(weight.full_tensor().chunk(self.world.size)[-1 - self.world.rank])

    def _load_whole(self, state):
        mistakes, model = self.mistakes, state["model"]
        if "rounded" in mistakes:
            model = {name: tensor.bfloat16() for name, tensor in model.items()}
        if "buffers" in mistakes:
            model = {name: model[name] for name, _ in self.net.named_parameters()}
        if "weights" not in mistakes and not ("weights_on_rank_0" in mistakes and self.world.rank):
            self.net.load_state_dict(model, strict=False)
        if "optimizer" in mistakes or ("optimizer_on_rank_0" in mistakes and self.world.rank):
            self.optimizer.param_groups[0]["lr"] = state["optimizer"]["param_groups"][0]["lr"]
        else:
            self.optimizer.load_state_dict(state["optimizer"])
