"""State that is in no state_dict(), and so needs more than a comparison of those to be named."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

import everyrank


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))

    def forward(self, rows, hidden=None):
        return self.layers(rows if hidden is None else rows + hidden)


def train(world, folder, how):
    torch.manual_seed(0)
    model, rows, done, hidden = Model(), torch.randn(5, 8, 4), 0, None
    first, second = (torch.optim.Adam(model.layers[at].parameters(), 0.1) for at in (0, 2))
    path = folder / f"{world.rank}.pt"
    if path.exists():
        done, weights, moments, more, averaged = torch.load(path)
        model.load_state_dict(weights)
        first.load_state_dict(moments)
        if how != "second":
            second.load_state_dict(more)
        if how in ("mode", "evaluation"):
            model.eval()(rows[0])
            model.train(how == "evaluation")
    average = copy.deepcopy(model)
    if done and world.rank == 0:
        average.load_state_dict(averaged)
    flat = parameters_to_vector(model.parameters()).detach() if how == "flat" else None
    for step in range(done, 4):
        if how == "frozen" and step == 1:
            model.layers[0].requires_grad_(False)
        for optimizer in (first, second):
            output = model(rows[step], hidden)
            output.sin().mean().backward()
            optimizer.step()
            model.zero_grad()
        if how == "hidden":
            hidden = output.detach()
        if how == "flat":
            flat.lerp_(parameters_to_vector(model.parameters()).detach(), 0.1)
        if how == "pending":
            model(rows[step + 1] * 2).sin().mean().backward()
        for kept, weight in zip(average.parameters(), model.parameters(), strict=True):
            kept.data.lerp_(weight.data, 0.1 if world.rank == 0 else 0)
        parts = model, first, second, average
        torch.save((step + 1, *(part.state_dict() for part in parts)), path)


@pytest.mark.parametrize(
    ("how", "state", "fact"),
    [
        ("second", "the optimizer's state", "that optimizer is second\n"),
        ("mode", "the model's mode", "training is False, and should be True"),
        ("frozen", "which weights are frozen", "layers.0.weight.requires_grad is True, and should be False"),
        ("hidden", "an input of the model", "input.1 is missing"),
        ("flat", "weights that the optimizer does not hold", "flat differs"),
        ("pending", "the accumulated gradients", "lacks the micro-batches that came before the save"),
    ],
)
def test_it_is_named(how, state, fact):
    with pytest.raises(AssertionError) as caught:
        everyrank.assert_resumes(train, 1, args=(how,), ignore="advice")
    report = str(caught.value)
    assert (f"run in {state}.\n" in report, fact in report) == (True, True), report
    assert "right at the restart" not in report


def test_an_average_on_one_rank_and_an_evaluation_at_the_restart_are_correct():
    everyrank.assert_resumes(train, 2, args=("evaluation",), ignore="advice")
