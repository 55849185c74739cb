"""Observing changes nothing in the program, and the user is told of what could not be observed."""

import gc
import pickle
import sys
import tempfile
import warnings
import weakref
from collections.abc import Mapping

import pytest
import torch
import torch.distributed as dist
from support.project import Project
from support.training import DDP, DataLoader, F, average, batches, codes, findings, mlp, nn, sgd, table, train

import everyrank
from everyrank._rules.advice import rules

PROGRAM = """
    import random, zlib
    import torch, torch.distributed as dist
    from torch._dynamo.utils import counters

    def show(graph, inputs):
        print("=", [getattr(node.target, "__name__", node.op) for node in graph.graph.nodes])
        return graph

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.manual_seed(0), random.seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    loader = torch.utils.data.DataLoader(torch.randn(16, 4), 4, shuffle=True)

    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        open(__file__).close()
        optimizer.step()

    for forward in (model, torch.compile(model, backend=show)):
        for x in loader:
            optimizer.zero_grad()
            forward(x).square().mean().backward()
            optimizer.step()
            scheduler.step()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x in loader:
        torch.compile(step, backend=show)(x)
    print("=", [weight.tolist() for weight in model.parameters()], [w._version for w in model.parameters()])
    print("=", zlib.crc32(bytes(torch.get_rng_state().tolist())), random.random())
    print("=", counters["stats"]["unique_graphs"], counters["stats"]["calls_captured"])
"""


def results(output):
    return [line for line in output.splitlines() if line.startswith("=")]


def test_weights_random_numbers_and_compiled_graphs_are_those_of_plain_python(tmp_path):
    plain = Project(tmp_path, program=PROGRAM).python("program.py")
    assert plain.code == 0 and len(results(plain.output)) >= 5, plain.output
    (outcome,) = everyrank.run_script(tmp_path / "program.py", 1)
    assert results(outcome.stdout) == results(plain.output)


def keeps_nothing_alive(world):
    gc.disable()
    model, scratch = mlp(), torch.ones(1)
    optimizer = sgd(model)
    train(model, batches(world.rank), optimizer)
    watched = [weakref.ref(one) for one in (model, model[0].weight, optimizer, scratch)]
    del model, optimizer, scratch
    gc.collect()
    assert [one() for one in watched] == [None] * 4


def open_is_still_open(world):
    class Holder:
        opener = open

    assert pickle.loads(pickle.dumps(open)) is open
    with Holder().opener(file=__file__, mode="rb"), tempfile.NamedTemporaryFile():
        pass


def a_store_written_in_python(world):
    class Store(dist.Store):
        def get(self, key):
            return b"value"

    # Older torch does not keep it alive.
    store = Store()
    assert dist.PrefixStore("prefix", store).multi_get(["key"]) == [b"value"]


@pytest.mark.parametrize("program", [keeps_nothing_alive, open_is_still_open, a_store_written_in_python])
def test_what_the_hooks_leave_as_it_was(program):
    assert everyrank.run(program, 2, check="all") == [None, None]


def under_a_profiler(world):
    sys.setprofile(profiler := lambda *_: None)
    train(DDP(mlp()), batches(0))
    assert sys.getprofile() is profiler
    sys.setprofile(None)


def test_a_profiler_hides_nothing():
    assert codes(under_a_profiler) == ["same-batches"]


class Buckets:
    """A batch sampler that counts its batches by making them."""

    def __iter__(self):
        yield from torch.randperm(16).view(4, 4).tolist()

    def __len__(self):
        return sum(1 for _ in self)


class Augmented(Mapping):
    def __len__(self):
        return 1

    def __iter__(self):
        return iter("x")

    def __getitem__(self, key):
        return torch.randn(4, 4)


def fit(inputs):
    torch.manual_seed(0)
    model = mlp()
    train(model, ((x, torch.ones(4, 1)) for x in inputs))
    return model[0].weight.tolist()


def a_length_that_draws(world):
    return fit(DataLoader(table(16).tensors[0], batch_sampler=Buckets()))


def a_batch_that_draws(world):
    return fit(batch["x"] for batch in DataLoader(range(16), 4, collate_fn=lambda _: Augmented()))


def a_snapshot_of_locals(world):
    snapshot = locals()
    model = mlp()
    for x, y in batches(0):
        train(model, [(x, y)])
    return sorted(snapshot)


def weights_that_are_swapped(world):
    train(model := mlp(), batches(world.rank))
    torch.__future__.set_swap_module_params_on_conversion(True)
    return model.double()[0].weight.tolist()


def a_hook_that_refers_to_its_owners(world):
    def make():
        optimizer = sgd(model := mlp())
        model[0].weight.owners = model, optimizer
        train(model, batches(world.rank), optimizer)
        return weakref.ref(model), weakref.ref(optimizer)

    watched = make()
    gc.collect()
    return [one() is None for one in watched]


def the_line_of_a_warning(world):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = DDP(mlp(), check_reduction=True)
        torch.optim.lr_scheduler.StepLR(sgd(model), 1).step()
    assert len(caught) == 2 and not any("everyrank/_" in one.filename for one in caught)


def hooked_modules_inside_a_compiled_function(world):
    class Layer(nn.Linear):
        def __call__(self, x):
            return super().__call__(x)

    graphs, model = [], nn.Sequential(Layer(4, 4), nn.Dropout(), nn.Linear(4, 1))
    model[2].register_forward_hook(lambda _, __, output: output / 2)
    forward = torch.compile(lambda x: model(x), backend=lambda graph, _: graphs.append(graph.code) or graph)
    train(model, batches(world.rank)[:2], optimizer := sgd(model))
    train(forward, batches(world.rank) * 6, optimizer)
    assert "linear" in graphs[0]
    return graphs, model[0].weight.tolist()


@pytest.mark.parametrize(
    "program",
    [
        a_length_that_draws,
        a_batch_that_draws,
        a_snapshot_of_locals,
        the_line_of_a_warning,
        weights_that_are_swapped,
        a_hook_that_refers_to_its_owners,
        hooked_modules_inside_a_compiled_function,
    ],
)
def test_the_result_is_that_without_advice(program):
    assert everyrank.run(program, 2) == everyrank.run(program, 2, ignore="advice")


def compiled_step(world):
    optimizer = sgd(model := DDP(mlp()))
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    train(model, batches(world.rank), optimizer)


def no_module_is_called(world):
    torch.manual_seed(0)
    optimizer = sgd(model := nn.Linear(4, 1))
    for x, y in batches(0):
        F.mse_loss(x @ model.weight.T + model.bias, y).backward()
        average(weight.grad for weight in model.parameters())
        optimizer.step()


def plain_tensors_updated_by_hand(world):
    weight = torch.zeros(4, 1, requires_grad=True)
    for x, y in batches(world.rank):
        F.mse_loss(x @ weight, y).backward()
        weight.data -= 0.1 * weight.grad


def torch_func(world):
    weight = torch.zeros(4, 1)
    for x, y in batches(world.rank):
        weight -= 0.1 * torch.func.grad(lambda weight, x, y: F.mse_loss(x @ weight, y))(weight, x, y)


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (compiled_step, "an optimizer's step is compiled"),
        (no_module_is_called, "no module was called"),
        (plain_tensors_updated_by_hand, "belong to no module or optimizer"),
        (torch_func, "torch.func"),
    ],
)
def test_a_gap_is_told(program, reason):
    with pytest.raises(everyrank.RankFailedError, match=reason) as caught:
        everyrank.run(program, 2, check="all")
    assert [finding.code for finding in caught.value.findings] == ["not-observed"]
    assert [outcome.status.value for outcome in caught.value.outcomes] == ["passed"] * 2


def two_mistakes(world, broken=""):
    from everyrank._rank.tap.training import digests

    if broken:
        setattr(digests, broken, None)
    model = DDP(mlp())
    train(model, DataLoader(table(), 4))
    model.module[0].weight.data[0, 0] += world.rank


@pytest.mark.parametrize(
    ("broken", "subject", "others"),
    [
        ("of_rows", "the loaders", ["same-batches", "replicas-drift"]),
        ("of_all", "the inputs of modules", ["same-batches", "replicas-drift"]),
        ("of_whole", "replicas", ["same-batches"]),
    ],
)
def test_our_fault_in_a_rank_ends_only_its_own_subject(broken, subject, others):
    *found, ours = findings(two_mistakes, broken)
    assert [finding.code for finding in found] == others
    assert ours.code == "not-observed" and f"everyrank itself failed, and did not check {subject}" in str(
        ours
    )
    assert "TypeError" in str(ours) and "ignore" not in str(ours)


def test_our_fault_in_a_rule_ends_only_that_rule(monkeypatch):
    monkeypatch.setattr(rules, "undivided", None)
    drift, ours = findings(two_mistakes)
    assert drift.code == "replicas-drift"
    assert "did not check the division of the data" in str(ours) and "ignore" not in str(ours)
