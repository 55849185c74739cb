"""Observing changes nothing in the program, and the user is told of what could not be observed."""

import gc
import pickle
import sys
import tempfile
import weakref

import pytest
import torch
import torch.distributed as dist
from support.project import Project
from support.training import DDP, batches, mlp, sgd, train

import everyrank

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

    assert dist.PrefixStore("prefix", Store()).multi_get(["key"]) == [b"value"]


@pytest.mark.parametrize("program", [keeps_nothing_alive, open_is_still_open, a_store_written_in_python])
def test_what_the_hooks_leave_as_it_was(program):
    assert everyrank.run(program, 2, check="all") == [None, None]


def under_a_profiler(world):
    model = DDP(mlp())
    optimizer = sgd(model)
    sys.setprofile(profiler := lambda *_: None)
    train(model, batches(world.rank), optimizer)
    assert sys.getprofile() is profiler
    sys.setprofile(None)


def compiled_step(world):
    optimizer = sgd(model := DDP(mlp()))
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    train(model, batches(world.rank), optimizer)


def our_own_fault(world):
    from everyrank._rank.tap.training import digests

    if world.rank == 0:
        digests.of = None
    train(DDP(mlp()), batches(0))


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (under_a_profiler, "a profiler is running"),
        (compiled_step, "an optimizer's step is compiled"),
        (our_own_fault, "everyrank failed with TypeError"),
    ],
)
def test_a_gap_is_told(program, reason):
    with pytest.raises(everyrank.RankFailedError, match=reason) as caught:
        everyrank.run(program, 2, check="all")
    assert [finding.code for finding in caught.value.findings] == ["not-observed"]
    assert [outcome.status.value for outcome in caught.value.outcomes] == ["passed"] * 2
