"""Small programs for two ranks. Each is correct, unless it takes `wrong` and that is set."""

import copy
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import everyrank

LIMIT = 0.01


def network(middle=nn.Tanh):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), middle(), nn.Linear(16, 4))


def batches(world, steps=2, *shape):
    whole = torch.randn(steps, 12, *shape, 8, generator=torch.Generator().manual_seed(1))
    return whole[:, world.rank :: world.size]


def average(world, tensors, wrong=False):
    for tensor in tensors:
        dist.all_reduce(tensor)
        if not wrong:
            tensor /= world.size


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def fit(model, data, loss=lambda output: output.square().mean(), before=None, after=None, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for batch in data:
        optimizer.zero_grad()
        loss(model(batch)).backward()
        if before:
            before()
        optimizer.step()
        if after:
            after()


def _coefficient(model):
    return LIMIT / torch.stack([gradient.square().sum() for gradient in gradients(model)]).sum().sqrt()


def _in_place(model):
    coefficient = _coefficient(model).item()
    for parameter in model.parameters():
        parameter.grad.data *= coefficient


def _out_of_place(model):
    coefficient = _coefficient(model)
    for parameter in model.parameters():
        parameter.grad = coefficient * parameter.grad


def _through_a_buffer(model):
    flat = torch.cat([gradient.flatten() for gradient in gradients(model)]) * _coefficient(model)
    for gradient, part in zip(gradients(model), flat.split([128, 16, 64, 4]), strict=True):
        gradient.copy_(part.view_as(gradient))


CLIPPINGS = {
    "norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), LIMIT),
    "value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 1e-9, foreach=True),
    "foreach": lambda model: torch._foreach_mul_(gradients(model), _coefficient(model)),
    "in place": _in_place,
    "out of place": _out_of_place,
}


def reduced_by_hand_and_clipped(world, clip, wrong=False, dtype=torch.float32):
    model = network().to(dtype)
    fit(
        model, batches(world).to(dtype), before=lambda: (average(world, gradients(model), wrong), clip(model))
    )


def clipped_unseen(world, wrong=False):
    model, factor = DistributedDataParallel(network()), world.size if wrong else 1
    fit(model, batches(world), lambda y: factor * y.square().mean(), partial(_through_a_buffer, model))


def reduced_by_hand_and_clipped_unseen(world, wrong=False):
    reduced_by_hand_and_clipped(world, _through_a_buffer, wrong)


def norm_of_replicas(world, wrong=False):
    def clip():
        squares = torch.stack([gradient.square().sum() for gradient in gradients(model)]).sum()
        if wrong:
            dist.all_reduce(squares)
        for gradient in gradients(model):
            gradient.mul_(LIMIT / squares.sqrt())

    fit(model := DistributedDataParallel(network()), batches(world), before=clip)


def divided_by_tokens(world, wrong=False):
    """Until the division, the ranks' gradients are not the reference's."""

    def divide():
        for gradient in gradients(model):
            gradient.mul_((1 if wrong else world.size) / 12)

    fit(model := DistributedDataParallel(network()), batches(world), lambda y: y.square().sum(), divide)


def norm_of_millions(world):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 8192))
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (world.size,)))
    fit(model, batches(world), before=lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.05))


def reduced_in_the_step(world, wrong=False):
    class Reducing(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                dist.all_reduce(total := parameter.grad.clone())
                parameter -= 0.01 * total / total.norm()

    model, factor = network(), 1.5 if wrong and world.size > 1 else 1
    fit(
        model,
        batches(world),
        lambda y: factor * y.square().mean(),
        optimizer=Reducing(model.parameters(), {}),
    )


def autograd_grad(world, wrong=False):
    model = network()
    for batch in batches(world):
        average(world, torch.autograd.grad(model(batch).square().mean(), list(model.parameters())), wrong)


def stepped_by_hand(world, wrong=False):
    model = network()
    for batch in batches(world):
        model(batch).square().mean().backward()
        average(world, gradients(model), wrong)
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
            parameter.grad.zero_()


def clipped_before_the_reduction_and_stepped_by_hand(world, wrong=False):
    model = network()
    for batch in batches(world, 3):
        model.zero_grad()
        model(batch).square().mean().backward()
        if wrong:
            nn.utils.clip_grad_norm_(model.parameters(), LIMIT)
        average(world, gradients(model))
        if not wrong:
            nn.utils.clip_grad_norm_(model.parameters(), LIMIT)
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad, alpha=-1)


def padded_to_each_ranks_longest(world, wrong=False):
    model = DistributedDataParallel(network())
    rows = [torch.randn(length, 8) for length in (2, 8, 4, 7)][world.rank :: world.size]
    x = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    real = x.any(-1)
    fit(model, [x], lambda y: y[real].square().sum() / (real.sum() if wrong else 21 / world.size))


def input_gradient(world, wrong=False):
    torch.manual_seed(0)
    layer, x = nn.Linear(8, 8, bias=False), torch.randn(6, 8, requires_grad=True)
    layer.weight = nn.Parameter(layer.weight.chunk(world.size)[world.rank])
    layer(x).square().sum().backward()
    if not wrong:
        dist.all_reduce(x.grad)


class Damping(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor + x.detach() * (1 - self.factor)


def backward_without_parameters(world, wrong=False):
    model = network(partial(Damping, 1 / world.size if wrong else 1))
    fit(DistributedDataParallel(model), batches(world))


def saliency(world, wrong=False):
    model = network(partial(Damping, 0.3 if wrong else 1)).requires_grad_(False)
    x = batches(world)[0].requires_grad_()
    torch.autograd.grad(model(x).square().mean(), x)


def gradient_penalty(world):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in batches(world):
        optimizer.zero_grad()
        y = model(x := batch.clone().requires_grad_())
        [slope] = torch.autograd.grad(y.sum(), x, create_graph=True)
        (y.mean() + slope.square().mean()).backward()
        average(world, gradients(model))
        optimizer.step()


def average_of_weights(world, wrong=False):
    def update():
        for mean, parameter in zip(averaged.parameters(), model.parameters(), strict=True):
            mean.data = mean.data.lerp(parameter.data, 0.01 * (world.size if wrong else 1))

    averaged = copy.deepcopy(model := network())
    # What only some ranks keep, and never train, is no copy of this kind.
    _kept = [copy.deepcopy(model) for _ in range(world.rank)]
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    fit(DistributedDataParallel(model), batches(world, 3), after=update, optimizer=optimizer)


def average_in_a_list(world, wrong=False):
    def update():
        torch._foreach_lerp_(means, [p.data for p in model.parameters()], 0.01 * (world.size if wrong else 1))

    model = network()
    means, _first = ([parameter.detach().clone() for parameter in model.parameters()] for _ in range(2))
    fit(DistributedDataParallel(model), batches(world, 3), after=update)


def with_a_default_device(world, wrong=False):
    with torch.device("cpu"):
        reduced_by_hand_and_clipped(world, _in_place)
        autograd_grad(world, wrong)


def evaluated_average(world, wrong=False):
    model = network()
    rule = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9 ** (world.size if wrong else 1))
    averaged = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=rule)
    fit(DistributedDataParallel(model), batches(world, 3), after=lambda: averaged.update_parameters(model))
    if world.rank == 0:
        with torch.no_grad():
            averaged(torch.ones(2, 8))


def record_of_another_rank(world, wrong=False):
    fit(DistributedDataParallel(network()), batches(world, 1))
    everyrank.record("loss", float("nan") if wrong and world.rank else 1.0 + world.rank)


def packed_sequence(world):
    torch.manual_seed(0)
    lengths = torch.tensor([5, 5, 4, 4, 4, 3, 3, 2, 2, 2, 1, 1])[world.rank :: world.size]
    data = [nn.utils.rnn.pack_padded_sequence(x, lengths, True) for x in batches(world, 2, 5)]
    fit(DistributedDataParallel(nn.GRU(8, 6)), data, lambda output: output[1].square().mean())


class Router(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y, y.detach().std(0), y.mean(0), y.argmax(1).bincount(minlength=4)


def logged_statistics(world):
    torch.manual_seed(0)
    model = DistributedDataParallel(Router(8, 4))
    fit(model, batches(world), lambda output: output[0].square().mean())
    with torch.no_grad():
        model(batches(world)[0])


def torchscript(world):
    model = network()
    model[2] = torch.jit.script(model[2])
    fit(DistributedDataParallel(model), batches(world))


def torch_func(world):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loss(weights, sample):
        return torch.func.functional_call(model, weights, sample).square().mean()

    for batch in batches(world):
        weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
        for name, each in torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, batch).items():
            model.get_parameter(name).grad = each.mean(0)
        average(world, gradients(model))
        optimizer.step()
        torch.func.functional_call(model, weights, batch)


def masked_partial_sum(world):
    torch.manual_seed(0)
    mesh, model = dist.init_device_mesh("cpu", (world.size,)), nn.Embedding(8, 4)
    model.weight = nn.Parameter(distribute_tensor(model.weight.data, mesh, [Shard(0)]))
    words = distribute_tensor(torch.arange(8).view(2, 4), mesh, [Replicate()])
    fit(model, [words], lambda y: y.full_tensor().square().mean())


class Stages(nn.ModuleDict):
    def forward(self, x):
        for name, layer in self.items():
            x = x if name == "head" else layer(x).tanh()
        return x


def pipeline_with_the_head_in_its_loss(world, sharded=False):
    torch.manual_seed(0)
    model = Stages({name: nn.Linear(8, 8) for name in ("first", "second", "head")})
    for name in (("second", "head"), ("first",))[world.rank] if world.size > 1 else ():
        del model[name]
    if sharded:
        mesh = dist.init_device_mesh("cpu", (world.size, 1), mesh_dim_names=("pp", "dp"))["dp"]
        for module in (*(layer for name, layer in model.items() if name != "head"), model):
            fully_shard(module, mesh=mesh, reshard_after_forward=False)

    def loss(hidden, target):
        return F.mse_loss(model["head"](hidden), target) / world.size

    optimizer = torch.optim.AdamW(model.parameters())
    if world.size > 1:
        schedule = ScheduleGPipe(PipelineStage(model, world.rank, 2, torch.device("cpu")), 2, loss)
        schedule.scale_grads = False
    for x, y in torch.randn(2, 2, 4, 8):
        optimizer.zero_grad()
        if world.size == 1:
            loss(model(x), y).backward()
        else:
            schedule.step(*([] if world.rank else [x]), target=y)
        optimizer.step()


def padded_validation(world):
    model, rows = DistributedDataParallel(network()), torch.randn(21, 8)
    fit(model, batches(world), lambda y: nn.MSELoss()(y, torch.zeros_like(y)))
    with torch.no_grad():
        for x in DataLoader(rows, 4, sampler=DistributedSampler(rows, shuffle=False)):
            nn.MSELoss()(model(x), x[:, :4])


def evaluation(world, wrong=False):
    """Its batches have the reference's shape, as a statistic has."""
    model, rows = network(), torch.randn(6, 4, 8)
    with torch.no_grad():
        hook = model[1].register_forward_hook(lambda module, x, y: y * (world.size if wrong else 1))
        for x in rows[world.rank :: world.size]:
            model(x)
        hook.remove()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in (rows + 1)[world.rank :: world.size]:
        model(x).square().sum().backward()
    for gradient in gradients(model):
        dist.all_reduce(gradient)
    optimizer.step()
