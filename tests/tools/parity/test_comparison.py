"""What is captured and how it is judged, on programs whose ranks need no collective."""

import itertools
import math
import re
import sys
from functools import partial
from xml.etree import ElementTree

import pytest
import torch
from tools.parity.many_runs import without_ranks
from torch import nn

from everyrank import UsageError
from everyrank._tools.parity.error_plot import plot_page
from everyrank._tools.parity.explanation import explain
from everyrank._tools.parity.pieces import Phase
from everyrank._tools.parity.results import Agreement


@pytest.fixture
def compared(tmp_path):
    return lambda program, size=2, **more: without_ranks(program, size, tmp_path, **more)


def network(middle=nn.GELU, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 32), middle(), nn.Linear(32, 8))


def samples(*shape, seed=1):
    return torch.randn(*shape, 16, generator=torch.Generator().manual_seed(seed))


def train(model, batches, parts=1, optimizer=None, after_backward=lambda: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for batch in batches:
        optimizer.zero_grad()
        for part in batch.chunk(parts):
            (model(part).float().square().mean() / parts).backward()
        after_backward()
        optimizer.step()


def accumulating(world, dtype=torch.float32, seed=0, middle=nn.GELU):
    model = network(middle, seed).to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    train(model, samples(3, 32, seed=seed).to(dtype), world.size, optimizer)


def first(comparison):
    piece = comparison.having(Agreement.DIFFERS)[0].piece
    return piece.step, piece.phase, piece.name


@pytest.mark.parametrize("middle", [nn.GELU, nn.ReLU])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_rounding_alone_is_no_difference(compared, dtype, middle):
    for seed in range(2):
        comparison = compared(partial(accumulating, dtype=dtype, seed=seed, middle=middle), 2)
        assert not comparison.differs, explain(comparison)
        assert max(result.error for result in comparison.having(Agreement.AGREES)) > 0


@pytest.mark.parametrize("side", [1, -1])
def test_a_relu_that_rounding_tips_is_no_difference(compared, side):
    """One perturbation moves the input away from zero on one of the two sides."""

    def program(world):
        model, batches = network(nn.ReLU), samples(1, 8)
        with torch.no_grad():
            at_zero = -nn.functional.linear(batches[0], model[0].weight)[0, 0]
            model[0].bias[0] = at_zero + side * 2e-7
        if world.size > 1:
            model[0].register_forward_hook(lambda module, inputs, output: output - side * 4e-7)
        train(model, batches)

    comparison = compared(program)
    assert not comparison.differs, explain(comparison)
    assert max(result.error for result in comparison.having(Agreement.AGREES)) > 1e-3


def test_a_gather_in_the_wrong_order(compared):
    def program(world):
        model = network().bfloat16()
        model[0].register_forward_hook(lambda module, inputs, output: output.roll(16 * (world.size - 1), -1))
        train(model, samples(1, 8).bfloat16())

    assert "in another order along dimension 1" in explain(compared(program))


def test_tensors_that_rounding_routes_are_listed_and_not_judged(compared):
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.threshold, self.expert = nn.Parameter(torch.ones(32)), nn.Tanh()

        def forward(self, x):
            self.expert(x[:, self.threshold >= 1])
            return x

    comparison = compared(partial(accumulating, middle=Routed))
    assert not comparison.differs
    assert "1.expert.output: rounding alone moves it too far" in explain(comparison)


def test_clipping_does_not_move_the_blame(compared):
    def program(world):
        def clip():
            model[0].weight.grad *= 1.1 if world.size > 1 else 1
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)

        train(model := network(), samples(1, 8), after_backward=clip)

    report = explain(compared(program))
    assert "\n  step 0, gradient: 0.weight\n" in report and "That is before clipping at" in report


def test_batch_norm_over_part_of_the_batch(compared):
    comparison = compared(partial(accumulating, middle=partial(nn.BatchNorm1d, 32)))
    assert first(comparison) == (0, Phase.FORWARD, "1.output") and "SyncBatchNorm" in explain(comparison)


def test_the_report_counts_what_it_compared(compared):
    assert explain(compared(accumulating)).startswith(
        "The run on 2 ranks agrees with one process.\n"
        "Compared 52 tensors (starting weights 4, inputs and outputs 24, gradients 12, updates 12)."
    )


def test_different_weights(compared):
    report = explain(compared(lambda world: train(network(seed=world.rank), samples(1, 8))))
    assert report.startswith("The run on 2 ranks started from different weights than one process.")
    assert "rank 1: off by" in report and "from one seed" in report


@pytest.mark.parametrize(
    ("taken", "words"),
    [
        (lambda batch, rank: batch + rank, "rank 1: off by"),
        (lambda batch, rank: batch[:4], "no rank has 3 of the reference's 7 samples"),
        (lambda batch, rank: torch.cat([batch, batch[:1]])[rank::2], "took 1 of 7 samples more often"),
    ],
    ids=["other samples", "not divided", "padded"],
)
def test_different_data(compared, taken, words):
    def program(world):
        [batch] = samples(1, 7)
        train(network(), [taken(batch, world.rank) if world.size > 1 else batch])

    report = explain(compared(program))
    assert report.startswith("The run on 2 ranks saw different data") and words in report


def test_different_dropout_masks(compared):
    def program(world):
        model = network(nn.Dropout)
        torch.manual_seed(world.rank)
        train(model, samples(1, 8))

    report = explain(compared(program))
    assert "drew different dropout masks or noise than one process, in 1 (Dropout)" in report
    assert "Set dropout to 0" in report


def test_a_different_number_of_steps(compared):
    comparison = compared(lambda world: train(network(), samples(2, 8)[: world.size]))
    assert comparison.differs and "took 2 optimizer steps, and the reference 1" in explain(comparison)


def test_a_buffer_from_a_ranks_own_samples(compared):
    class Tracking(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(32))

        def forward(self, x):
            self.mean = x.detach().mean(0)
            return x

    comparison = compared(partial(accumulating, middle=Tracking))
    assert first(comparison) == (0, Phase.UPDATE, "1.mean") and "this buffer" in explain(comparison)


def test_a_parameter_that_the_optimizer_lacks(compared):
    def program(world):
        model = network()
        train(model, samples(1, 8), 1, torch.optim.SGD([*model.parameters()][world.size - 1 :], 0.1))

    assert first(compared(program)) == (0, Phase.UPDATE, "0.weight")


@pytest.mark.parametrize("error", [1, 1.01])
def test_training_without_an_optimizer(compared, error):
    def program(world):
        (network()(samples(8)).square().mean() * (error if world.size > 1 else 1)).backward()

    comparison = compared(program)
    assert comparison.differs == (error != 1) and "gradients 4" in explain(comparison)


@pytest.mark.parametrize("error", [1, 1.01])
def test_training_without_a_module(compared, error):
    def program(world):
        weight = samples(4).requires_grad_()
        optimizer = torch.optim.LBFGS([weight], max_iter=2)

        def loss():
            optimizer.zero_grad()
            (value := weight.square().sum() * (error if world.size > 1 else 1)).backward()
            return value

        optimizer.step(loss)

    comparison = compared(program)
    assert comparison.differs == (error != 1), explain(comparison)
    assert error == 1 or first(comparison) == (0, Phase.GRADIENT, "optimizer.parameter0")


@pytest.mark.parametrize("linked", [True, False], ids=["by attribute", "by value"])
@pytest.mark.parametrize("error", [1, 1.05])
def test_master_copies_go_by_their_parameters_names(compared, linked, error):
    def program(world):
        model = network(partial(nn.LayerNorm, 32)).bfloat16()
        masters = {own: own.detach().float() for own in model.parameters()}
        optimizer = torch.optim.AdamW(masters.values(), 0.01)
        for batch in samples(2, 32).bfloat16():
            for part in batch.chunk(world.size):
                (model(part).float().square().mean() / world.size).backward()
            for own, master in masters.items():
                master.grad, own.grad = own.grad.float(), None
                if linked:
                    own.main_param = master
            masters[model[1].weight].grad *= error if world.size > 1 else 1
            optimizer.step()
            for own, master in masters.items():
                own.data.copy_(master)

    comparison = compared(program)
    assert comparison.differs == (error != 1) and not comparison.is_incomplete, explain(comparison)
    assert error == 1 or first(comparison) == (0, Phase.GRADIENT, "1.weight")


def scaled(world, scale=2.0**8, error=1):
    model = network()
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 0.01), torch.amp.GradScaler("cpu", scale)
    for batch in samples(3, 32):
        optimizer.zero_grad()
        for part in batch.chunk(world.size):
            with torch.autocast("cpu", torch.float16):
                loss = model(part).float().square().mean()
            scaler.scale(loss).backward()
        for parameter in model.parameters():
            parameter.grad *= (error if world.size > 1 else 1) / world.size
        scaler.step(optimizer)
        scaler.update()


def test_float16_with_a_grad_scaler(compared):
    comparison = compared(scaled)
    assert not comparison.differs and not comparison.is_incomplete, explain(comparison)
    assert first(compared(partial(scaled, error=1.02))) == (0, Phase.GRADIENT, "2.bias")


def test_a_step_that_only_the_ranks_scaler_skips(compared):
    report = explain(compared(partial(scaled, scale=2.0**20), 16))
    assert report.startswith("The run on 16 ranks skipped other steps") and "init_scale" in report


def test_checkpointing_repeats_no_call(compared):
    def program(world):
        model = network()
        call = partial(torch.utils.checkpoint.checkpoint, model, use_reentrant=world.rank == 0)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        train(call if world.size > 1 else model, samples(2, 8).requires_grad_(), 1, optimizer)

    comparison = compared(program)
    assert not comparison.differs and not comparison.having(Agreement.UNMATCHED), explain(comparison)


def test_the_compiler_gets_the_graphs_that_it_would_without_us(compared):
    class Breaking(nn.Module):
        def forward(self, x):
            x = x.sin()
            torch._dynamo.graph_break()
            return x.cos()

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    def program(world):
        torch.compiler.reset()
        model = network(Breaking)
        train(torch.compile(model, backend=backend) if world else model, samples(2, 8))

    program(True)
    plain, graphs[:] = graphs[:], []
    comparison = compared(program, 1, reference=lambda world: program(None))
    assert not comparison.differs and "gradients 8" in explain(comparison)
    assert plain and [code.count("\n") for code in graphs] == [code.count("\n") for code in plain]


@pytest.mark.parametrize("names", [{"0": ""}, lambda name, rank: name[2:]], ids=["dict", "function"])
def test_names(compared, names):
    def program(world):
        train(network() if world.size == 1 else nn.Sequential(network()), samples(1, 8))

    assert "no rank has a weight of this name" in explain(compared(program))
    comparison = compared(program, names=names)
    assert not comparison.differs and "gradients 4" in explain(comparison), explain(comparison)


class Transposed(nn.Module):
    def __init__(self, plain):
        super().__init__()
        self.weight, self.bias = nn.Parameter(plain.weight.T.clone()), plain.bias

    def forward(self, x):
        return x @ self.weight + self.bias


def transposed(world):
    model = network()
    model[0] = Transposed(model[0]) if world.size > 1 else model[0]
    train(model, samples(2, 8))


def test_layouts(compared):
    assert "layouts=" in explain(compared(transposed))
    comparison = compared(transposed, layouts={"0.weight": lambda parts: [part.T for part in parts]})
    assert not comparison.differs and "gradients 8" in explain(comparison)


def test_what_is_left_out_is_listed(compared):
    comparison = compared(transposed, layouts={"0.weight": None})
    assert not comparison.differs and not comparison.is_incomplete
    assert "0.weight, 0.weight.grad: left out on request" in explain(comparison)


@pytest.mark.parametrize(
    ("hints", "words"),
    [
        ({"layouts": {"0.wieght": None}}, "No tensor's name matches '0.wieght'"),
        ({"layouts": {"0.weight": len}}, "must return one tensor"),
        ({"layouts": {"*": None}}, "could be compared|Nothing was compared"),
        ({"names": lambda name, rank: None}, "must return a module's name"),
    ],
)
def test_bad_hints(compared, hints, words):
    with pytest.raises(UsageError, match=words):
        compared(transposed, **hints)


def test_comparing_nothing_is_an_error(compared):
    with pytest.raises(UsageError, match="Nothing was compared"):
        compared(lambda world: None)


def test_a_backward_pass_whose_gradients_are_not_compared_is_an_error(compared):
    def program(world):
        model, scale = network().requires_grad_(False), torch.ones(8, requires_grad=True)
        (model(samples(8)) * scale).sum().backward()

    with pytest.raises(UsageError, match="A backward pass ran, but no gradient could be compared"):
        compared(program)
    assert not compared(accumulating, layouts={"*.grad": None}).differs


def test_an_output_that_is_wider_on_the_ranks_is_not_said_to_agree(compared):
    def program(world):
        model = network().requires_grad_(False)
        model[2].register_forward_hook(lambda module, inputs, output: output.repeat(1, world.size))
        model(samples(12)[world.rank :: world.size])

    comparison = compared(program)
    assert comparison.is_incomplete and "shape [6, 16] is no part of [12, 8]" in explain(comparison)


def test_the_work_grows_with_the_steps_and_no_faster(compared):
    def lines_run(steps):
        count = itertools.count()

        def trace(frame, event, value):
            if frame.f_globals.get("__name__", "").startswith("everyrank._tools"):
                next(count)
                return trace
            return None

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            compared(lambda world: train(nn.Linear(16, 2), samples(steps, 4)), 1)
        finally:
            sys.settrace(before)
        return next(count)

    assert lines_run(64) < 8.2 * lines_run(8)


def test_ranks_that_do_nothing_do_not_pass(compared):
    assert compared(lambda world: None, reference=accumulating).differs
    with pytest.raises(UsageError, match="Nothing could be compared"):
        compared(lambda world: None, reference=lambda world: nn.GELU()(samples(4)))


def test_a_reference_that_does_not_repeat_is_an_error(compared):
    seeds = iter(range(9))
    with pytest.raises(UsageError, match="Two runs of the reference saw different data"):
        compared(lambda world: train(network(), samples(1, 8, seed=next(seeds))))


def test_a_reference_that_overflows_is_an_error(compared):
    def program(world):
        model = network()
        train(model, samples(2, 8), after_backward=lambda: model[0].bias.grad.fill_(math.nan))

    with pytest.raises(UsageError, match=r"0\.bias is NaN or infinite after step 0"):
        compared(program)


def test_parts_of_a_sum_with_nothing_after_them_are_not_said_to_agree(compared):
    def program(world):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 32, bias=False), nn.Linear(32, 8, bias=False))
        for dim, layer in enumerate(model):
            layer.weight = nn.Parameter(layer.weight.chunk(world.size, dim)[world.rank])
        model(samples(8))

    comparison = compared(program)
    assert comparison.is_incomplete and "output: right only as a sum over ranks 0-1" in explain(comparison)


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    call = nn.Module.__call__
    with pytest.raises(UsageError, match=r"cannot be written to .*TMPDIR"):
        without_ranks(accumulating, 2, tmp_path / "absent")
    assert nn.Module.__call__ is call


def test_the_page_has_a_dot_for_each_error_and_keeps_names_as_text(compared):
    def program(world):
        model = nn.Sequential()
        model.add_module("<script>&", network())
        train(model, samples(2, 8), after_backward=lambda: model[0][0].bias.grad.mul_(world.size))

    comparison = compared(program)
    page = plot_page([comparison])
    assert "<script>" not in page and not re.search("src=|href=|url", page)
    plots = [ElementTree.fromstring(svg) for svg in re.findall("(?s)<svg.*?</svg>", page)]
    assert len(plots) == 2
    row = plots[0].find("g[@class='differs']")
    assert row.find("text").text == "gradient <script>&.0.bias"
    bar, dot = row.find("rect"), row.find("circle")
    assert float(dot.get("cx")) > float(bar.get("x")) + float(bar.get("width"))
