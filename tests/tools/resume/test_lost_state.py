"""Each mistake is found with the state that it loses, and the trainer without it passes."""

import re
from functools import partial

import pytest
import torch
from support.resumable import Trainer

import everyrank

MISTAKES = {
    "weights": ("the weights and the buffers", "0.weight is as in a run that has just begun"),
    "weights_on_rank_0": ("the weights", "rank 1: 0.weight is as in a run that has just begun"),
    "rounded": ("the weights and the buffers", "0.weight has been rounded to bfloat16"),
    "buffers": ("the buffers", "1.running_mean is as in a run that has just begun"),
    "optimizer": ("the optimizer's state", "0.weight.step is missing"),
    "optimizer_on_rank_0": ("the optimizer's state", "rank 1: 0.weight.step is missing"),
    "scheduler": (
        "the learning rate schedule",
        "optimizer.lr is 0.005, and should be 0.002",
    ),
    "slow_scheduler": ("the learning rate schedule", "StepLR.last_epoch is 0, and should be 3"),
    "scaler": ("the scaler", "scaler.scale is 16, and should be 32"),
    "average": ("weights that the optimizer does not hold", "model2 is the Sequential made at"),
    "shadow": (
        "weights that the optimizer does not hold",
        "self.shadow.0 is as in a run that has just begun",
    ),
    "torch_generator": ("a random generator", "torch's CPU generator is as in a run that has just begun"),
    "python_generator": ("a random generator", "Python's random is as in"),
    "numpy_generator": ("a random generator", "numpy.random is as in"),
    "own_generator": ("a random generator", "self.own is as in"),
    "generators_of_rank_0": ("a random generator", "rank 1: torch's CPU generator is rank 0's"),
    "data": ("the data", "step 3, ranks 0-1: the batch is that of step 0"),
    "micro_batches": ("the data", "the batch is made of those of steps 1 and 2"),
    "shuffle": ("the data", "the batch is that of step 0"),
    "shard": ("the data", "rank 1: the batch is that of step 3 on rank 0"),
    "hidden": ("the gradients", "Does the loss use a count"),
}


check = partial(everyrank.assert_resumes, ignore="advice")


def failure(trainer, size=1, **keywords):
    with pytest.raises(AssertionError) as caught:
        check(trainer, size, **keywords)
    return str(caught.value)


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_lost_state_is_named(mistake):
    state, fact = MISTAKES[mistake]
    report = failure(Trainer(mistake, random=state != "the data"), 2 if "rank" in fact else 1)
    assert report.startswith(f"The restart from step 3 differs from the unbroken run in {state}.\n"), report
    assert fact in report, report
    assert re.search(r"saved after 3 steps by rank 0 at \S*resumable.py:\d+\n", report), report
    assert re.search(r"loaded by (rank 0|ranks 0-1) at \S*resumable.py:\d+\n", report), report


def train_with_an_average(world, folder):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    average = {name: weight.clone() for name, weight in model.state_dict().items()}
    done = 0
    if (folder / "last.pt").exists():
        done, weights = torch.load(folder / "last.pt")
        model.load_state_dict(weights)
    for step in range(done, 4):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        for name, weight in vars(model.eval())["_parameters"].items():
            average[name].lerp_(weight.detach(), 0.1)
        torch.save((step + 1, model.state_dict()), folder / "last.pt")


def test_local_variables_are_seen_in_a_function_that_calls_eval_and_vars():
    assert "average.weight is as in a run that has just begun" in failure(train_with_an_average)


def test_a_restart_from_nothing_has_not_resumed():
    assert failure(Trainer("everything")).startswith("The restart began again from step 0")


def test_a_lost_count_of_steps():
    assert "took 6 steps, where 3 were left" in failure(Trainer("count"))


@pytest.mark.parametrize(
    ("trainer", "size", "how"),
    [
        (Trainer(), 2, "bit for bit"),
        (Trainer(wrapper="fsdp1"), 2, "bit for bit"),
        (Trainer(wrapper="fsdp2"), 2, "bit for bit"),
        (Trainer(wrapper="zero"), 2, "bit for bit"),
        # DDP has other buckets in its first step, and so adds in another order.
        (Trainer(autocast=True), 3, "within rounding"),
    ],
)
def test_a_correct_trainer_passes(trainer, size, how, capsys):
    if trainer.wrapper == "fsdp2" and torch.__version__ < "2.7":
        pytest.skip("FSDP2 does not run on the CPU")
    check(trainer, size)
    assert f"agrees with the unbroken run {how}" in capsys.readouterr().out


def test_rounding_hides_no_mistake():
    assert "in the gradients" in failure(Trainer("hidden"), 3)


def test_a_trainer_that_does_not_repeat_is_told_that():
    with pytest.raises(everyrank.UsageError, match="does not repeat itself even unbroken"):
        check(Trainer("unseeded"), 1)


@pytest.mark.parametrize(
    ("mistake", "word"),
    [
        ("data", "data"),
        ("torch_generator", "randomness"),
        ("optimizer", "optimizer"),
        ("scheduler", "schedule"),
        ("scaler", "scaler"),
        ("average", "model2.*"),
    ],
)
def test_what_is_left_out_may_be_lost(mistake, word):
    check(Trainer(mistake), 1, leave_out=word)


@pytest.mark.parametrize("mistake", ["buffers", "scheduler", "torch_generator", "average"])
def test_the_rest_is_still_checked_with_other_batches(mistake):
    report = failure(Trainer(f"data+{mistake}"), leave_out="data")
    assert f"in {MISTAKES[mistake][0]}.\n" in report, report


@pytest.mark.parametrize("mistake", ["micro_batches", "shuffle"])
def test_the_data_is_still_checked_with_other_masks_and_noise(mistake):
    report = failure(Trainer(f"torch_generator+own_generator+{mistake}"), leave_out="randomness")
    assert "in the data.\n" in report, report


@pytest.mark.parametrize(("wrapper", "size", "again"), [("fsdp2", 2, 3), ("fsdp1", 3, 2), ("zero", 1, 2)])
def test_a_restart_on_other_ranks_passes(wrapper, size, again, capsys):
    if "fsdp" in wrapper and torch.__version__ < "2.7":
        pytest.skip("FSDP2 does not run on the CPU, and FSDP cannot save an empty shard")
    check(Trainer(wrapper=wrapper, random=False), size, again_size=again)
    assert "agrees with the unbroken run within rounding" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("wrapper", "mistake", "fact"),
    [
        ("fsdp2", "shard_order", "in the weights.\n  step 3, ranks 0-2: 0.weight differs"),
        ("fsdp2", "optimizer", "in the optimizer's state.\n"),
        ("ddp", "optimizer_on_rank_0", "ranks 1-2: 0.weight.exp_avg is missing"),
        ("ddp", "data", "the batch is that of step 0"),
    ],
)
def test_a_mistake_on_other_ranks_is_named(wrapper, mistake, fact):
    if wrapper == "fsdp2" and torch.__version__ < "2.7":
        pytest.skip("FSDP2 does not run on the CPU")
    report = failure(Trainer(mistake, wrapper, random=False), 2, again_size=3)
    assert fact in report, report


def test_dropout_on_other_ranks_must_be_left_out():
    assert "Other ranks cannot draw the same numbers" in failure(Trainer(), 2, again_size=1)
    check(Trainer(), 2, again_size=1, leave_out="randomness")


def test_a_whole_save_survives_every_kill(capsys):
    check(Trainer(every=2), 1, kill_in_save=True)
    assert re.search(r"Killed at \d+ points of the second save", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("mistake", "point"),
    [
        ("in_place", "when rank 0 had begun last/generators0.pt"),
        ("marker_first", "just before rank 0 would write step4/generators0.pt"),
        ("removed_first", "just before rank 0 would write step4/generators0.pt"),
        ("no_barrier", "just before rank 1 would write step4/generators1.pt"),
    ],
)
def test_the_point_of_a_broken_save_is_named(mistake, point):
    report = failure(Trainer(mistake, every=2), 2 if "rank 1" in point else 1, kill_in_save=True)
    assert report.startswith("A kill in the second save leaves no whole checkpoint"), report
    assert f"killed {point}" in report, report
