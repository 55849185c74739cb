"""Small training programs. Each of `BUGS` takes `bug`, and marks the line that the advice must cite."""

import contextlib
import copy
import functools
import os
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

import everyrank

BUGS, CORRECT = {}, {}


def findings(program, *args, size=2, **keywords):
    try:
        everyrank.run(program, size, args=args, check="all", **keywords)
    except everyrank.RankFailedError as error:
        assert error.findings, error
        return error.findings
    return ()


def codes(program, *args, **keywords):
    return [finding.code for finding in findings(program, *args, **keywords)]


def wrong(code, *phrases, size=2, **keywords):
    return lambda program: BUGS.setdefault(program.__name__, (program, code, phrases, size, keywords))[0]


def correct(size=2, **keywords):
    return lambda program: CORRECT.setdefault(program.__name__, (program, size, keywords))[0]


def table(rows=32, seed=7):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x.sum(1, keepdim=True))


def batches(rank, size=2, rows=32):
    x, y = table(rows)[rank::size]
    return list(zip(x.split(4), y.split(4), strict=True))


def mlp(*middle, outputs=1):
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, outputs))


def sgd(*modules, **options):
    return torch.optim.SGD([one for module in modules for one in module.parameters()], lr=0.05, **options)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(model, data, optimizer=None):
    optimizer = optimizer or sgd(model)
    for x, y in data:
        update(optimizer, F.mse_loss(model(x), y))


def average(tensors, group=None):
    with torch.no_grad():
        for tensor in tensors:
            dist.all_reduce(tensor, group=group)
            tensor /= dist.get_world_size(group)


def tensor_parallel(model, mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    return parallelize_module(model, mesh, {"0": ColwiseParallel(), str(len(model) - 1): RowwiseParallel()})


class Sum(torch.autograd.Function):
    forward = staticmethod(lambda _, x: (dist.all_reduce(x := x.clone()), x)[1])
    backward = staticmethod(lambda _, gradient: gradient)


@wrong("replicas-drift", "went round DDP", "at step 1")
def forward_through_module(world, folder, bug):
    model = DDP(mlp())
    optimizer = sgd(model)
    for x, y in batches(world.rank):
        output = model.module(x) if bug else model(x)  # <-
        update(optimizer, F.mse_loss(output, y))


@wrong("replicas-drift", "went round DDP", "at step 1")
def forward_through_module_in_a_closure(world, folder, bug):
    model = DDP(mlp())
    optimizer = sgd(model)

    def closure(x, y):
        optimizer.zero_grad()
        F.mse_loss((model.module if bug else model)(x), y).backward()  # <-

    for batch in batches(world.rank):
        optimizer.step(functools.partial(closure, *batch))


@wrong("replicas-drift", "under no_sync")
def no_sync_on_the_last_micro_batch(world, folder, bug):
    model = DDP(mlp())
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches(world.rank)):
        with model.no_sync() if step % 2 == bug else contextlib.nullcontext():  # <-
            F.mse_loss(model(x), y).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()


@wrong("replicas-drift", "DDP does not", "head.weight", 'ignore="replicas-drift:head.*"')
def head_outside_ddp(world, folder, bug):
    torch.manual_seed(0)
    body = DDP(mlp(outputs=3))
    head = nn.Linear(3, 1)  # <-
    head = head if bug else DDP(head)
    optimizer = sgd(body, head)
    for x, y in batches(world.rank):
        update(optimizer, F.mse_loss(head(body(x)), y))


@wrong("replicas-drift", "from the start", "DDP does not", "head.weight")
def head_outside_ddp_with_a_seed_for_each_rank(world, folder, bug):
    body = DDP(mlp(outputs=3))
    head = nn.Linear(3, 1)  # <-
    head = head if bug else DDP(head)
    train(lambda x: head(body(x)), batches(world.rank), sgd(body, head))


@wrong("replicas-drift", "alpha differs", "never reduced")
def constant_weight_with_a_loss_of_its_own(world, folder, bug):
    model, alpha = DDP(mlp()), torch.zeros(1, requires_grad=True)
    optimizer, own = sgd(model), torch.optim.SGD([alpha], lr=0.1)
    for x, y in batches(world.rank):
        update(optimizer, loss := F.mse_loss(model(x), y))
        (alpha * loss.item()).sum().backward()
        average([] if bug else [alpha.grad])
        own.step()  # <-


@wrong("replicas-drift", "were frozen when DDP wrapped")
def weights_that_are_unfrozen_inside_ddp(world, folder, bug):
    (net := mlp())[0].requires_grad_(False)
    model = DDP(net)  # <-
    train(model, batches(world.rank), optimizer := sgd(net))
    net.requires_grad_(True)
    train(model if bug else DDP(net), batches(world.rank)[:2], optimizer)


@wrong("replicas-drift", "ran under no_sync")
def a_last_step_with_too_few_micro_batches(world, folder, bug):
    optimizer = sgd(model := DDP(mlp()))
    for at, (x, y) in enumerate(batches(world.rank, rows=88), 1):
        steps = at % 2 == 0 or at == 11
        with model.no_sync() if at % 2 and (bug or not steps) else contextlib.nullcontext():  # <-
            F.mse_loss(model(x), y).backward()
        if steps:
            optimizer.step()
            optimizer.zero_grad()


@wrong("replicas-drift", "Only rank 0 loaded them")
def best_weights_loaded_on_one_rank_for_an_evaluation_on_all(world, folder, bug):
    best = copy.deepcopy((model := DDP(mlp())).state_dict())
    train(model, batches(world.rank))
    if world.rank == 0 or not bug:
        model.load_state_dict(best)  # <-
    average([model.module(torch.ones(4)).detach()])


@wrong("replicas-drift", "temperature differs", "DDP does not")
def weight_of_the_loss_outside_ddp(world, folder, bug):
    model, temperature = DDP(mlp()), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*model.parameters(), temperature], lr=0.05)  # <-
    for x, y in batches(world.rank):
        optimizer.zero_grad()
        F.mse_loss(model(x) * temperature, y).backward()
        average([] if bug else [temperature.grad])
        optimizer.step()


@wrong("replicas-drift", "never reduced", "norm.weight")
def replica_inside_tensor_parallelism(world, folder, bug):
    model = nn.ModuleDict({"up": nn.Linear(4, 4), "down": nn.Linear(4, 1, bias=False)})
    model["norm"] = nn.LayerNorm(4)  # <-
    nn.init.zeros_(model["up"].bias)
    optimizer = sgd(model)
    for x, y in batches(0):
        optimizer.zero_grad()
        F.mse_loss(Sum.apply(model["down"](model["up"](model["norm"](x)).tanh())), y).backward()
        for weight in [] if bug else model["norm"].parameters():
            dist.all_reduce(weight.grad)
        optimizer.step()


@wrong("replicas-drift", "never reduced")
def gradients_never_averaged_by_hand(world, folder, bug):
    torch.manual_seed(0)
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches(world.rank):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        average([] if bug else [weight.grad for weight in model.parameters()])
        optimizer.step()  # <-


@wrong("replicas-drift", "the learning rate was 0.05 on rank 0, 0.005", "at step 3")
def scheduler_fed_a_local_loss(world, folder, bug):
    model = DDP(mlp())
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    for step, batch in enumerate(batches(world.rank)):
        train(model, [batch], optimizer)
        loss = torch.tensor(9.0 + step * (2 * world.rank - 1))
        average([] if bug else [loss])
        scheduler.step(loss)  # <-


@wrong("replicas-drift", "the learning rate", "between steps 32 and 64")
def scheduler_that_parts_late(world, folder, bug):
    model = DDP(mlp())
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 40 + 40 * world.rank * bug)
    for batch in batches(world.rank) * 17:
        train(model, [batch], optimizer)
        scheduler.step()  # <-


@wrong("replicas-drift", "optimizer's state was not", "loaded on rank 0")
def state_loaded_on_one_rank(world, folder, bug):
    model = DDP(mlp())
    train(model, batches(world.rank), first := torch.optim.Adam(model.parameters()))
    optimizer = torch.optim.Adam(model.parameters())
    if world.rank == 0 or not bug:
        optimizer.load_state_dict(first.state_dict())  # <-
    train(model, batches(world.rank), optimizer)


@wrong("replicas-drift", "before step 1", "something else changed them")
def weights_loaded_on_one_rank(world, folder, bug):
    model = DDP(mlp())
    if world.rank == 0 or not bug:
        nn.init.ones_(model.module[0].weight)
    optimizer = sgd(model)
    for x, y in batches(world.rank):
        F.mse_loss(model(x), y).backward()
        optimizer.step()  # <-


@wrong("replicas-drift", "Rank 0 took 4 steps, rank 1 took 0 steps")
def only_rank_0_steps(world, folder, bug):
    optimizer = sgd(model := DDP(mlp()))
    for x, y in batches(world.rank):
        F.mse_loss(model(x), y).backward()
        if world.rank == 0 or not bug:
            optimizer.step()  # <-


@wrong("replicas-drift", "The learning rate differed")
def learning_rate_that_parts_between_observed_steps(world, folder, bug):
    optimizer = sgd(model := DDP(mlp()))
    for step, (x, y) in enumerate((batches(world.rank) * 2)[:7]):
        optimizer.param_groups[0]["lr"] = 0.01 if bug and step == 5 and world.rank else 0.05
        F.mse_loss(model(x), y).backward()
        optimizer.step()  # <-


@wrong("replicas-drift", "went round DDP")
def few_rows_of_a_large_embedding(world, folder, bug):
    optimizer = sgd(model := DDP(nn.Embedding(5000, 64)))
    for step in range(3):
        rows = torch.tensor([7 + 2 * step + world.rank])
        update(optimizer, (model.module if bug else model)(rows).sum())  # <-


@wrong("replicas-drift", "never reduced")
def gradients_averaged_after_the_step(world, folder, bug):
    torch.manual_seed(0)
    optimizer = sgd(model := mlp())
    for x, y in batches(world.rank):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        average([] if bug else [weight.grad for weight in model.parameters()])
        optimizer.step()  # <-
        average([weight.grad for weight in model.parameters()])


@wrong("replicas-drift", "never reduced")
def drift_that_a_broadcast_hides_for_a_while(world, folder, bug):
    optimizer = sgd(model := DDP(mlp()))
    for step, (x, y) in enumerate(batches(world.rank)):
        for weight in model.parameters() if step == 2 else ():
            dist.broadcast(weight.data, 0)
        update(optimizer, F.mse_loss((model.module if bug else model)(x), y))  # <-


@wrong("replicas-drift", "rank 1 took 0 steps", same_seed=True)
def only_rank_0_steps_under_a_wrapper_that_does_not_shard(world, folder, bug):
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

    options = {"sharding_strategy": ShardingStrategy.NO_SHARD, "use_orig_params": True}
    optimizer = sgd(model := FullyShardedDataParallel(mlp(), device_id=world.device, **options))
    for x, y in batches(world.rank):
        F.mse_loss(model(x), y).backward()
        if not (bug and world.rank):
            optimizer.step()  # <-


@wrong("replicas-drift", "from the start", "Broadcast the weights")
def weights_that_a_wrapper_replicates_and_never_made_equal(world, folder, bug):
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

    torch.manual_seed(world.rank * bug)
    options = {"sharding_strategy": ShardingStrategy.NO_SHARD, "use_orig_params": True}
    model = nn.Linear(4, 1)  # <-
    train(FullyShardedDataParallel(model, device_id=world.device, **options), batches(world.rank))


@wrong("replicas-drift", "the learning rate was", size=4, same_seed=True)
def learning_rate_that_differs_between_the_replicas_of_hybrid_shards(world, folder, bug):
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

    mesh = init_device_mesh("cpu", (2, 2))
    options = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "device_mesh": mesh}
    model = FullyShardedDataParallel(mlp(), device_id=world.device, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 / (1 + bug * (world.rank // 2)))  # <-
    train(model, batches(world.rank, 4, 48), optimizer)


@wrong("replicas-drift", "rank 1 took 0 steps")
def only_rank_0_trains(world, folder, bug):
    optimizer = sgd(model := DDP(mlp()))
    for x, y in [] if bug and world.rank else batches(world.rank):
        F.mse_loss((model.module if bug else model)(x), y).backward()
        optimizer.step()  # <-


@wrong("replicas-drift", "went round DDP")
def drift_that_the_program_measures(world, folder, bug):
    optimizer = sgd(model := DDP(torch.jit.trace(mlp(), torch.ones(4))))
    for x, y in batches(world.rank):
        update(optimizer, F.mse_loss((model.module if bug else model)(x), y))  # <-
    average([weight.detach().clone() for weight in model.parameters()])


@wrong("replicas-drift", "from the start", "Broadcast the weights")
def gradients_averaged_for_weights_that_were_never_equal(world, folder, bug):
    torch.manual_seed(world.rank * bug)
    optimizer = sgd(model := nn.Linear(4, 1))  # <-
    for x, y in batches(world.rank):
        F.mse_loss(model(x), y).backward()
        average(weight.grad for weight in model.parameters())
        optimizer.step()


def descend(model, loss):
    model.zero_grad()
    loss.backward()
    for weight in model.parameters():
        weight.data -= 0.05 * weight.grad


@wrong("replicas-drift", "No optimizer steps them")
def updates_by_hand_that_go_round_ddp(world, folder, bug):
    model = DDP(mlp())
    for x, y in batches(world.rank):
        descend(model, F.mse_loss((model.module if bug else model)(x), y))  # <-


@wrong("same-batches")
def updates_by_hand_on_the_same_batches(world, folder, bug):
    model = DDP(mlp())
    for x, y in batches(0 if bug else world.rank):
        descend(model, F.mse_loss(model(x), y))  # <-


@wrong("same-batches", "does not use that sampler")
def sampler_that_the_loader_is_not_given(world, folder, bug):
    sampler = DistributedSampler(data := table())  # <-
    train(DDP(mlp()), DataLoader(data, 4, sampler=None if bug else sampler))


@wrong("same-batches", "The DistributedSampler gives them one shard")
def sampler_told_one_rank(world, folder, bug):
    sampler = DistributedSampler(data := table(), 2, 0 if bug else world.rank)  # <-
    train(DDP(mlp()), DataLoader(data, 4, sampler=sampler))


@wrong("same-batches")
def same_batches_with_masks_of_their_own(world, folder, bug):
    optimizer = sgd(model := DDP(mlp(nn.Dropout(0.5))))
    for x, y in batches(0 if bug else world.rank):
        update(optimizer, F.mse_loss(model(x), y))  # <-


@wrong("same-randomness", "the seed is set")
def one_seed_for_all(world, folder, bug):
    torch.manual_seed(0 if bug else world.rank)  # <-
    train(DDP(mlp(nn.Dropout(0.5))), batches(world.rank))


@wrong("shuffle-repeats", "the sampler is made")
def set_epoch_forgotten_with_workers_that_end(world, folder, bug):
    optimizer, data = sgd(model := DDP(mlp())), table()
    sampler = DistributedSampler(data)  # <-
    loader = DataLoader(data, 4, sampler=sampler, num_workers=1)
    for epoch in range(2):
        sampler.set_epoch(0 if bug else epoch)
        train(model, loader, optimizer)


@wrong("not-finite", "The loss is not finite on rank 1, first in step 3", "The weights are finite")
def a_loss_that_is_not_finite(world, folder, bug):
    optimizer = sgd(model := DDP(mlp()))
    for step, (x, y) in enumerate(batches(world.rank), 1):
        F.mse_loss(model(x), y / (not (bug and step == 3 and world.rank))).backward()  # <-
        optimizer.step()


class Root(nn.Linear):
    """Its output is finite, and where `scale` is zero its gradient is not."""

    scale = 1.0

    def forward(self, x):
        return (super().forward(x).square() * self.scale).sqrt()


@wrong("not-finite", "The gradient of 1.bias is not finite on ranks 0-1, first in step 37")
def a_gradient_that_is_not_finite_and_is_clipped(world, folder, bug):
    root = Root(8, 8)  # <-
    optimizer = sgd(model := DDP(mlp(root)))
    for step, (x, y) in enumerate(batches(world.rank) * 10, 1):
        root.scale = 0.0 if bug and step == 37 else 1.0
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


@wrong("not-finite", "The weight 1.weight is not finite on ranks 0-1, first before step 1")
def a_weight_that_is_never_initialised(world, folder, bug):
    norm = nn.LayerNorm(8)  # <-
    nn.init.constant_(norm.weight, torch.nan if bug else 1.0)
    train(DDP(mlp(norm)), batches(world.rank))


@wrong("not-finite", "The weight", "first by the end")
def a_last_step_that_overflows(world, folder, bug):
    model = DDP(nn.Linear(4, 1))  # <-
    train(model, batches(world.rank)[:1], torch.optim.SGD(model.parameters(), lr=torch.inf if bug else 0.1))


def save_distributed(state, folder, later=False):
    import torch.distributed.checkpoint as dcp

    return (
        dcp.async_save(state, checkpoint_id=folder).result()
        if later
        else dcp.save(state, checkpoint_id=folder)
    )


@wrong("checkpoint-key-differs", "data.position differs", 'ignore="checkpoint-key-differs:data.position"')
def a_position_for_each_rank_under_one_key(world, folder, bug):
    data = {"position" if bug else f"position{world.rank}": world.rank, "rows": [1, 2]}
    save_distributed({"model": DDP(mlp()).state_dict(), "data": data}, folder)  # <-


@wrong("checkpoint-key-differs", "generator differs")
def generators_under_one_key_of_an_asynchronous_save(world, folder, bug):
    key = "generator" if bug else f"generator{world.rank}"
    save_distributed({key: torch.get_rng_state()}, folder, later=True)  # <-


@wrong("same-batches", "ranks 0-1 train")
def no_sampler_and_one_seed(world, folder, bug):
    torch.manual_seed(0)
    data = table()
    loader = DataLoader(data, 4, shuffle=bug, sampler=None if bug else DistributedSampler(data))  # <-
    train(DDP(mlp()), loader)


@wrong("same-batches")
def batches_drawn_by_hand_from_one_seed(world, folder, bug):
    torch.manual_seed(0 if bug else world.rank)
    model, data = DDP(mlp()), table()
    optimizer = sgd(model)
    for _ in range(3):
        x, y = data[torch.randint(32, (4,))]
        update(optimizer, F.mse_loss(model(x), y))  # <-


@wrong("same-batches")
def no_sampler_under_fsdp(world, folder, bug):
    from torch.distributed import fsdp

    model, data = mlp(), table()
    fsdp.fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    train(model, DataLoader(data, 4, sampler=None if bug else DistributedSampler(data)))  # <-


@wrong("same-batches", "ranks 0, 2, ranks 1, 3", size=4, nodes=2)
def local_rank_picks_the_shard(world, folder, bug):
    data, rank = table(64), int(os.environ["LOCAL_RANK" if bug else "RANK"])
    train(DDP(mlp()), DataLoader(data, 4, sampler=DistributedSampler(data, 4, rank)))  # <-


@wrong("shards-overlap", "ranks 0 and 1 both train on rows")
def no_sampler_and_a_seed_for_each(world, folder, bug):
    data = table()
    loader = DataLoader(data, 4, shuffle=bug, sampler=None if bug else DistributedSampler(data))  # <-
    train(DDP(mlp()), loader)


@wrong("shards-overlap")
def seed_of_the_sampler_differs(world, folder, bug):
    data = table(65)
    sampler = DistributedSampler(data, seed=world.rank * bug)
    train(DDP(mlp()), DataLoader(data, 4, sampler=sampler, num_workers=1))  # <-


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return map(table(96).__getitem__, self.rows)


@wrong("shards-overlap", "of the stream of rank 0")
def streams_that_overlap(world, folder, bug):
    first = world.rank * (24 if bug else 48)
    train(DDP(mlp()), DataLoader(Stream(range(first, first + 48)), 4))  # <-


@wrong("same-batches")
def no_sampler_and_noise_for_each_rank(world, folder, bug):
    loader = DataLoader(data := table(), 4, sampler=None if bug else DistributedSampler(data))  # <-
    train(DDP(mlp()), ((x + torch.randn(4, 4), y) for x, y in loader))


@wrong("same-batches")
def no_sampler_for_the_nodes_of_one_graph(world, folder, bug):
    (x, y), nodes, optimizer = table().tensors, torch.arange(32), sgd(model := DDP(mlp()))
    for some in DataLoader(nodes, 4, sampler=None if bug else DistributedSampler(nodes)):  # <-
        update(optimizer, F.mse_loss(model(x)[some], y[some]))


@wrong("same-randomness", "for a module's input")
def same_noise_for_a_generator(world, folder, bug):
    generator, critic = DDP(mlp(outputs=4)), DDP(mlp())
    optimizer = sgd(generator, critic)
    torch.manual_seed(0 if bug else world.rank)
    for x, _ in batches(world.rank):
        fake = generator(torch.randn(4, 4))  # <-
        update(optimizer, critic(torch.cat([x, fake])).square().mean())


@wrong("rows-left-out", "2 of the 4 shards")
def sampler_told_too_many_ranks(world, folder, bug):
    data = table(64)
    train(DDP(mlp()), DataLoader(data, 4, sampler=DistributedSampler(data, 4 if bug else 2)))  # <-


@wrong("shuffle-repeats")
def set_epoch_forgotten(world, folder, bug):
    model, data = DDP(mlp()), table()
    loader = DataLoader(data, 4, sampler=DistributedSampler(data), num_workers=1, persistent_workers=True)
    optimizer = sgd(model)
    for epoch in range(2):
        loader.sampler.set_epoch(0 if bug else epoch)
        for x, y in loader:  # <-
            update(optimizer, F.mse_loss(model(x), y))


@wrong("split-differs")
def random_split_on_each_rank(world, folder, bug):
    generator = torch.default_generator if bug else torch.Generator().manual_seed(1)
    data, _ = random_split(table(40), [32, 8], generator)  # <-
    train(DDP(mlp()), DataLoader(data, 4, sampler=DistributedSampler(data)))


@wrong("same-randomness", "in dropout")
def same_dropout_masks(world, folder, bug):
    torch.manual_seed(0 if bug else world.rank)
    model = DDP(mlp(nn.Dropout(0.5)))
    optimizer = sgd(model)
    for x, y in batches(world.rank)[:3]:
        update(optimizer, F.mse_loss(model(x), y))  # <-


@wrong("same-randomness", "in randn_like")
def same_noise(world, folder, bug):
    torch.manual_seed(0 if bug else world.rank)
    model = DDP(mlp(outputs=4))
    optimizer = sgd(model)
    for x, _ in batches(world.rank):
        noise = torch.randn_like(x)  # <-
        update(optimizer, F.mse_loss(model(x + noise), noise))


@wrong("inputs-differ", "Tensor-parallel ranks 0-1")
def tensor_parallel_ranks_get_their_own_batches(world, folder, bug):
    model = tensor_parallel(mlp(), init_device_mesh("cpu", (2,)))
    optimizer = sgd(model)
    for x, y in batches(world.rank * bug):
        update(optimizer, F.mse_loss(model(x), y))  # <-


@wrong("file-race", "both write last.pt")
def every_rank_saves_to_one_path(world, folder, bug):
    if bug or world.rank == 0:
        torch.save(torch.ones(1), folder / "last.pt")  # <-
    dist.barrier()


def save(path):
    torch.save(torch.ones(1), path)


@wrong("file-race", "called from")
def every_rank_calls_a_helper_that_saves(world, folder, bug):
    if bug or world.rank == 0:
        save(folder / "last.pt")  # <-


@wrong("file-race", "Rank 1 reads vocabulary, which rank 0 writes")
def read_with_no_barrier(world, folder, bug):
    if world.rank == 0:
        (folder / "vocabulary").write_text("a b c")
    if not bug:
        dist.barrier()
    with contextlib.suppress(FileNotFoundError), open(folder / "vocabulary") as file:  # <-
        file.read()


@wrong("file-race", "Rank 2 reads", size=3)
def barrier_in_another_group(world, folder, bug):
    first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
    if world.rank == 0:
        with open(folder / "data", "w"):  # <-
            pass
    if world.rank < 2:
        dist.barrier(first)
    if world.rank > 0 and not bug:
        dist.barrier(second)
    if world.rank == 2:
        with contextlib.suppress(FileNotFoundError), open(folder / "data"):
            pass


@wrong("file-on-other-node", "node 0 alone", "ranks 2-3", size=4, nodes=2)
def file_of_the_other_node(world, folder, bug):
    if int(os.environ["RANK" if bug else "LOCAL_RANK"]) == 0:
        with open(folder / "tokens", "w"):
            pass
    dist.barrier()
    with open(folder / "tokens"):  # <-
        pass


@wrong("folder-by-clock")
def folder_named_by_the_clock(world, folder, bug):
    name = [f"run-{time.time() + world.rank:.0f}-{world.rank * 3 + 1000}"]
    if not bug:
        dist.broadcast_object_list(name)
    (folder / name[0]).mkdir(exist_ok=True)
    torch.save(torch.ones(1), folder / name[0] / f"shard{world.rank}.pt")  # <-


class Spare(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x):
        return self.used(x)


@wrong("unused-parameters", "spare.weight, spare.bias")
def unused_parameters(world, folder, bug):
    model = DDP(Spare(), find_unused_parameters=not bug)  # <-
    for x, _ in batches(world.rank):
        model(x).sum().backward()


@wrong("unused-parameters", "spare.weight, spare.bias", ignore="replicas-drift")
def unused_parameters_in_a_single_step(world, folder, bug):
    train(DDP(Spare(), find_unused_parameters=not bug), batches(world.rank)[:1])  # <-


@wrong("reduced-too-often", "2 times in a step")
def accumulation_without_no_sync(world, folder, bug):
    model = DDP(mlp())
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches(world.rank)):
        with contextlib.nullcontext() if bug or step % 2 else model.no_sync():
            F.mse_loss(model(x), y).backward()  # <-
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()


@correct()
def accumulation_that_clips_each_micro_batch(world, folder):
    model = DDP(mlp())
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches(world.rank)):
        F.mse_loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 100.0)
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()


def local_sgd(world, period, steps):
    model = DDP(mlp())
    optimizer = sgd(model, momentum=0.9)
    for step, batch in enumerate((batches(world.rank) * 20)[:steps], 1):
        with model.no_sync():
            train(model, [batch], optimizer)
        if step % period == 0:
            average(model.parameters())


@correct()
def local_sgd_that_ends_with_its_first_averaging(world, folder):
    local_sgd(world, 4, 4)


@correct()
def local_sgd_that_ends_between_rare_averagings(world, folder):
    local_sgd(world, 25, 70)


@correct(same_seed=True)
def experts_that_differ_by_rank(world, folder):
    router, experts = DDP(nn.Linear(4, 4)), mlp()
    optimizer = sgd(router, experts)
    for x, y in batches(world.rank):
        dist.all_to_all_single(theirs := torch.empty(4, 4), x.contiguous())
        update(optimizer, F.mse_loss(experts(theirs + router(x)), y))


@correct(same_seed=True)
def experts_that_ddp_is_told_to_ignore(world, folder):
    model = mlp()
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["2.weight", "2.bias"])
    train(DDP(model), batches(world.rank))


@correct(same_seed=True, ignore="replicas-drift:experts.*")
def experts_that_are_silenced_by_name(world, folder):
    router, experts = DDP(nn.Linear(4, 4)), mlp()
    optimizer = sgd(router, experts)
    for x, y in batches(world.rank):
        update(optimizer, F.mse_loss(experts(router(x)), y))


@correct(same_seed=True)
def tensor_parallelism_with_one_batch_and_seed(world, folder):
    model = tensor_parallel(mlp(nn.Dropout(0.1)), init_device_mesh("cpu", (2,)))
    train(model, DataLoader(table(16), 4, shuffle=True))


@correct(size=4, same_seed=True)
def fsdp_with_tensor_parallelism(world, folder):
    from torch.distributed import fsdp

    mesh, data = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), table()
    model = tensor_parallel(mlp(outputs=2), mesh["tp"])
    fsdp.fully_shard(model, mesh=mesh["dp"])
    loader = DataLoader(data, 4, sampler=DistributedSampler(data, 2, mesh["dp"].get_local_rank()))
    train(model, ((x, y.expand(4, 2)) for x, y in loader))


@correct(same_seed=True)
def pipeline_stages_from_one_seed(world, folder):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    stage = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    schedule = ScheduleGPipe(PipelineStage(stage, world.rank, 2, world.device), 2, loss_fn=F.mse_loss)
    optimizer = sgd(stage)
    for x, _ in DataLoader(table(16), 4):
        optimizer.zero_grad()
        schedule.step(x) if world.rank == 0 else schedule.step(target=x)
        optimizer.step()


@correct()
def sharded_optimizer(world, folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DDP(mlp())
    train(model, batches(world.rank), ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))


@correct()
def subclass_whose_step_calls_its_base(world, folder):
    class Averaging(torch.optim.SGD):
        def step(self):
            super().step()
            average(self.param_groups[0]["params"])

    torch.manual_seed(0)
    sgd(model := mlp())
    train(model, batches(world.rank), Averaging(model.parameters(), lr=0.1))


@correct()
def statistics_of_batch_norm_and_an_average_on_rank_0(world, folder):
    model = DDP(mlp(nn.BatchNorm1d(8)), broadcast_buffers=False)
    kept, optimizer = copy.deepcopy(model.module), sgd(model)
    for batch in batches(world.rank):
        train(model, [batch], optimizer)
        for mean, weight in (
            zip(kept.parameters(), model.parameters(), strict=True) if world.rank == 0 else ()
        ):
            mean.data.lerp_(weight.data, 0.1)
    if world.rank == 0:
        model.module.load_state_dict(kept.state_dict())


@correct()
def one_validation_set_and_a_padded_last_batch(world, folder):
    model, data = DDP(mlp()), table(33)
    loader, optimizer = DataLoader(data, 4, sampler=DistributedSampler(data)), sgd(model)
    next(iter(loader))
    for epoch in range(2):
        with torch.no_grad():
            for x, _ in DataLoader(table(8), 4):
                model(x)
        loader.sampler.set_epoch(epoch)
        train(model, loader, optimizer)


@correct()
def a_dataset_and_a_split_for_each_rank(world, folder):
    data, _ = random_split(table(40, seed=world.rank), [32, 8])
    train(DDP(mlp()), DataLoader(data, 4, shuffle=True))


@correct(same_seed=True)
def one_global_batch_that_each_rank_cuts(world, folder):
    x_and_y = ((x.chunk(2)[world.rank], y.chunk(2)[world.rank]) for x, y in DataLoader(table(), 8, True))
    train(DDP(mlp()), x_and_y)


@correct()
def streams_that_draw_from_few_rows(world, folder):
    train(DDP(mlp()), DataLoader(Stream(torch.randint(96, (80,)).tolist()), 4))


@correct()
def a_perturbation_that_is_trained_for_each_batch(world, folder):
    optimizer = sgd(model := DDP(mlp()))
    for x, y in batches(world.rank):
        delta = torch.zeros_like(x, requires_grad=True)
        (-F.mse_loss(model.module(x + delta), y)).backward(inputs=[delta])
        torch.optim.SGD([delta], lr=0.1).step()
        update(optimizer, F.mse_loss(model(x + delta.detach()), y))


@correct()
def classes_that_are_divided_among_the_ranks(world, folder):
    body, head = DDP(mlp(outputs=3)), nn.Linear(3, 1)
    optimizer = sgd(body, head)
    for x, _ in batches(world.rank):
        features = body(x)
        dist.all_gather(every := [torch.empty(4, 3) for _ in range(2)], features.detach())
        every[world.rank] = features
        update(optimizer, head(torch.cat(every)).square().mean())


@correct()
def best_weights_loaded_and_evaluated_on_rank_0(world, folder):
    best = copy.deepcopy((model := DDP(mlp())).state_dict())
    train(model, batches(world.rank))
    if world.rank == 0:
        model.load_state_dict(best)
    dist.broadcast(model.module(torch.ones(4)).detach(), 0)
    dist.barrier()


@correct()
def uneven_inputs_under_join(world, folder):
    model = DDP(mlp())
    with model.join():
        train(model, batches(world.rank)[: 2 + 2 * world.rank])


@correct()
def an_error_of_ddp_that_the_test_expects(world, folder):
    with contextlib.suppress(RuntimeError):
        train(DDP(Spare()), batches(world.rank))
        raise AssertionError("DDP did not object")


@correct(size=3)
def a_file_for_each_rank_and_a_log_in_turn(world, folder):
    (own := folder / f"rank{world.rank}").mkdir()
    torch.save(torch.ones(1), own / "shard.pt")
    for turn in range(world.size):
        if turn == world.rank:
            with open(folder / "log", "a") as log:
                log.write("done\n")
        dist.barrier()
    torch.load(folder / f"rank{(world.rank + 1) % 3}" / "shard.pt")


@correct()
def files_ordered_by_a_send_a_lock_and_a_store(world, folder):
    import fcntl

    if world.rank == 0:
        (folder / "sent").write_text("")
        dist.send(torch.ones(1), 1)
        (folder / "stored").write_text("")
        dist.FileStore(str(folder / "store")).set("ready", "")
    else:
        dist.recv(torch.ones(1), 0)
        (folder / "sent").read_text()
        dist.FileStore(str(folder / "store")).wait(["ready"])
        (folder / "stored").read_text()
    dist.barrier()
    fcntl.flock(lock := os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    (folder / "cache").write_text("")
    os.close(lock)


@correct()
def distributed_checkpoint(world, folder):
    import torch.distributed.checkpoint as dcp

    state = DDP(mlp()).state_dict()
    dcp.save(state, checkpoint_id=folder)
    dcp.load(state, checkpoint_id=folder)


@correct()
def a_lock_file(world, folder):
    import fcntl

    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)


@correct()
def minibatch_indices_into_each_ranks_own_rollouts(world, folder):
    x, y = table(seed=world.rank).tensors
    train(DDP(mlp()), ((x[rows], y[rows]) for rows in DataLoader(range(32), 8, shuffle=True)))


def inner_loops(world, rounds, fresh, by_hand):
    torch.manual_seed(0)
    fast = copy.deepcopy(model := mlp())
    for _ in range(rounds):
        fast = copy.deepcopy(model) if fresh else fast
        fast.load_state_dict(model.state_dict())
        for x, y in batches(world.rank) if by_hand else ():
            descend(fast, F.mse_loss(fast(x), y))
        train(fast, [] if by_hand else batches(world.rank))
        for slow, quick in zip(model.parameters(), fast.parameters(), strict=True):
            average([change := (quick - slow).detach()])
            slow.data += change


@correct()
def inner_loops_on_fresh_copies(world, folder):
    inner_loops(world, 3, fresh=True, by_hand=False)


@correct()
def inner_loops_by_hand_on_one_copy(world, folder):
    inner_loops(world, 3, fresh=False, by_hand=True)


@correct()
def positions_that_are_embedded_first(world, folder):
    positions, model = DDP(nn.Embedding(32, 4)), DDP(mlp())
    optimizer = sgd(positions, model)
    for length in range(4, 9):
        update(optimizer, model(positions(torch.arange(length)) + torch.randn(length, 4)).square().mean())


@correct()
def data_that_enters_after_the_only_module(world, folder):
    optimizer = sgd(positions := DDP(nn.Embedding(32, 4)))
    for length in range(4, 9):
        update(optimizer, F.mse_loss(positions(torch.arange(length)), torch.randn(length, 4)))


@correct()
def a_reference_that_every_rank_trains_on_all_the_data(world, folder):
    reference = copy.deepcopy((model := DDP(mlp())).module)
    optimizers = sgd(reference), sgd(model)
    for x, y in batches(0, size=1):
        losses = F.mse_loss(reference(x), y), F.mse_loss(model(x[world.rank :: 2]), y[world.rank :: 2])
        for optimizer, loss in zip(optimizers, losses, strict=True):
            update(optimizer, loss)


@correct()
def gradients_of_the_same_inputs_and_no_training(world, folder):
    model = DDP(mlp())
    for x, y in batches(0):
        F.mse_loss(model(x), y).backward()


def scaled(world, **options):
    model, scaler = DDP(mlp()), torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-40)
    optimizer = torch.optim.Adam(model.parameters(), **options)
    for x, y in batches(world.rank):
        optimizer.zero_grad()
        scaler.scale(100 * F.mse_loss(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2.0**87


@correct()
def steps_that_a_scaler_skips(world, folder):
    scaled(world)


@correct()
def steps_that_a_fused_optimizer_skips_for_its_scaler(world, folder):
    scaled(world, fused=True)


@correct()
def a_step_that_the_program_skips_for_its_gradient(world, folder):
    optimizer = sgd(model := DDP(mlp(root := Root(8, 8))))
    for step, (x, y) in enumerate(batches(world.rank)):
        root.scale = float(step != 1)
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()


@correct()
def a_cast_on_rank_0_after_the_training(world, folder):
    train(model := DDP(mlp()), batches(world.rank))
    if world.rank == 0:
        model.half()
