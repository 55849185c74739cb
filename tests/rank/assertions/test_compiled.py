"""`assert_compiles`, on backends that need no C++ compiler. examples/test_compile.py runs inductor."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from everyrank import UsageError, assert_compiles

pooled = pytest.mark.ranks(2, engine="pool")


def swapping(old, new):
    """A compiler with a bug."""

    def backend(graph, inputs):
        for node in graph.graph.nodes:
            if node.target == old:
                node.target = new
        graph.recompile()
        return graph

    return backend


@pooled
def test_returns_the_graphs_and_the_output(world):
    group = world.group
    x = torch.tensor([world.rank + 1.0], requires_grad=True)

    def step(x, *, scale):
        return functional.all_reduce(x.detach() * scale, "sum", group) * x

    compiled = assert_compiles(step, x, kwargs={"scale": 2}, backend="aot_eager", gradients=True)
    assert compiled.output.item() == 6 * x.item()
    assert "all_reduce" in compiled.graphs[0].code
    assert compiled.code == ()
    assert x.grad is None


@pooled
def test_other_values():
    x = torch.tensor([1.0, 2.0])
    with pytest.raises(
        AssertionError, match=r"(?s)output\['y'\] is not the same compiled as eager.*-1 times"
    ):
        assert_compiles(lambda x: {"y": torch.abs(x)}, x, backend=swapping(torch.abs, torch.neg))

    def in_place(x):
        x.abs_()

    with pytest.raises(AssertionError, match=r"args\[0\] is not the same"):
        assert_compiles(in_place, x, backend=swapping("abs_", "neg_"))
    assert x.tolist() == [1, 2]


@pooled
def test_other_gradients():
    layer, captured = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    x = torch.ones(2, requires_grad=True)
    cutting = swapping("clone", "detach")
    for fn, path in [
        (lambda x: x.clone() + x, r"args\[0\]\.grad"),
        (lambda x: layer(x.detach()).clone() + x, r"Linear\.weight\.grad"),
        (lambda x: captured.clone() + captured + x, r"<captured 1>\.grad"),
    ]:
        assert_compiles(fn, x, backend=cutting)
        assert_compiles(fn, x, backend="eager", gradients=True)
        with pytest.raises(AssertionError, match=f"{path} is not the same"):
            assert_compiles(fn, x, backend=cutting, gradients=True)


@pooled
def test_both_calls_start_from_the_same_state_and_leave_it():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout())
    gradient = model[0].weight.grad = torch.ones(2, 2)
    assert_compiles(lambda x: model(x), torch.randn(8, 2), backend="eager", gradients=True)
    assert model[1].num_batches_tracked == 0
    assert model[0].weight.grad is gradient
    assert model[0].bias.grad is None
    strided = torch.arange(8.0)[1::2]
    assert assert_compiles(lambda x: x * x.stride(0), strided, backend="eager").output.tolist() == [
        2,
        6,
        10,
        14,
    ]


@pooled
def test_dtensors(world):
    x = distribute_tensor(torch.randn(4, 2), init_device_mesh("cpu", (2,)), [Shard(0)]).requires_grad_()
    assert_compiles(lambda x: (x * x).sum(0), x, backend="aot_eager", gradients=True)


@pooled
def test_graph_breaks():
    def step(x):
        x = x + 1
        dist.barrier()
        return x * 2

    x = torch.ones(1)
    with pytest.raises(AssertionError, match=r"(?s)does not compile as one graph.*barrier"):
        assert_compiles(step, x, backend="eager")
    with pytest.raises(AssertionError, match="Graph breaks: 1, not the 2"):
        assert_compiles(step, x, backend="eager", graph_breaks=2)
    for breaks in (1, None):
        assert len(assert_compiles(step, x, backend="eager", graph_breaks=breaks).graphs) == 2
    torch.compile(step, backend="eager")(x)
    torch.compiler.reset()
    with pytest.raises(AssertionError, match="Nothing was compiled"):
        assert_compiles(lambda x: x, x, backend="eager", graph_breaks=None)


@pytest.mark.ranks(2, check="off")
def test_a_collective_that_is_never_awaited(world):
    name, raw = world.group.group_name, torch.ops._c10d_functional

    def hasty(x):
        return raw.all_reduce(x, "sum", name)

    assert_compiles(lambda x: raw.wait_tensor(hasty(x)), torch.ones(2), backend="aot_eager")
    with pytest.raises(
        AssertionError, match=r"(?s)never awaited 1 .*all_reduce .*test_compiled.py:\d+ in hasty"
    ):
        assert_compiles(hasty, torch.ones(2), backend="aot_eager")


@pytest.mark.ranks(2)
def test_shapes_on_fake_and_meta_tensors(world):
    def gathering(name, fake):
        @torch.library.custom_op(f"shapes::{name}", mutates_args=())
        def gather(x: torch.Tensor) -> torch.Tensor:
            pieces = [torch.empty_like(x) for _ in range(world.size)]
            dist.all_gather(pieces, x)
            return torch.cat(pieces)

        gather.register_fake(fake)
        return lambda x: gather(x) + 1

    x = torch.ones(3)
    assert_compiles(gathering("right", lambda x: x.new_empty(2 * len(x))), x, backend="eager")
    for name, fake, phrase in [
        ("short", lambda x: torch.empty_like(x), r"float32\[3\] on fake"),
        ("wide", lambda x: x.new_empty(6, dtype=torch.float64), r"float64\[6\] on fake"),
        (
            "meta",
            lambda x: x.new_empty(5 if x.device.type == "meta" and type(x) is torch.Tensor else 6),
            r"float32\[5\] on meta",
        ),
    ]:
        with pytest.raises(
            AssertionError, match=rf"shapes::{name} gives {phrase} tensors and float32\[6\] on real"
        ):
            assert_compiles(gathering(name, fake), x, backend="eager")


@pytest.mark.ranks(1)
def test_a_fake_kernel_that_raises_fails_though_the_compiler_never_calls_it():
    @torch.library.custom_op("shapes::broken", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_fake(lambda x: x.new_empty(x.shape[5]))
    hidden = torch.compiler.disable(lambda x: double(x))
    with pytest.raises(AssertionError, match=r"shapes::broken raises IndexError.* on fake tensors"):
        assert_compiles(lambda x: hidden(x + 1) + 1, torch.ones(3), backend="eager", graph_breaks=None)


@pooled
def test_misuse():
    x, layer = torch.ones(1), nn.Linear(1, 1).requires_grad_(False)
    for fn, keywords, phrase in [
        (lambda x: layer(x) + layer.bias.add_(1), {"backend": "eager"}, r"changes Linear\.bias"),
        (x, {}, "takes a function or a module"),
        (torch.compile(lambda x: x + 1, backend="eager"), {}, "compiled already"),
        (torch.sin, {"backend": "inducter"}, "Did you mean 'inductor'"),
        (torch.sin, {"graph_breaks": True}, "whole number"),
        (torch.sin, {"rtol": 1}, "both rtol and atol"),
        (torch.sin, {"gradients": True}, "no output requires a gradient"),
    ]:
        with pytest.raises(UsageError, match=phrase):
            assert_compiles(fn, x, **keywords)


def test_outside_a_rank():
    with pytest.raises(UsageError, match="only inside a rank"):
        assert_compiles(torch.sin, torch.ones(1))


@pooled
def test_arguments_keep_their_aliases_their_type_and_their_attributes():
    def through_an_alias(a, b):
        a.add_(1)
        return a + b

    x = torch.zeros(2)
    assert assert_compiles(through_an_alias, x, x[:], backend="eager").output.tolist() == [2, 2]
    assert x.tolist() == [0, 0]
    weight = nn.Parameter(torch.ones(2))
    weight.scale = 3
    assert assert_compiles(lambda p: p * p.scale, weight, backend="eager").output.tolist() == [3, 3]


@pooled
def test_gradients_reach_through_a_captured_result():
    leaf = torch.randn(4, requires_grad=True)
    captured = leaf.exp()
    x = torch.ones(4, requires_grad=True)
    found = assert_compiles(lambda x: x * captured, x, backend="aot_eager", gradients=True)
    assert torch.equal(found.output, captured) and leaf.grad is None


@pytest.mark.ranks(1)
def test_an_operator_whose_shapes_cannot_be_asked_for_does_not_pass():
    @torch.library.custom_op("shapes::unregistered", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    with pytest.raises(Exception, match="fake impl"):
        assert_compiles(lambda x: double(x) + 1, torch.ones(3), backend="eager")
