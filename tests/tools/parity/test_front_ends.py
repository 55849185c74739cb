"""`assert_parity` and `everyrank compare`, from the call to the report."""

import os
import signal
import subprocess
import sys
import tempfile
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import everyrank
from everyrank._front.cli.main import main
from everyrank._tools.parity import comparison

SCRIPT = """
import os, signal, sys, torch, torch.distributed as dist

device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if "--cuda" in sys.argv else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4)).to(device)
if "--plain" not in sys.argv:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for batch in torch.randn(2, 8, 8).to(device):
    optimizer.zero_grad()
    loss = model(batch[dist.get_rank() :: dist.get_world_size()]).square()
    (loss.sum() if "--sum" in sys.argv else loss.mean()).backward()
    optimizer.step()
if "--stay" in sys.argv:
    print("trained", flush=True)
    signal.pause()
if "--fail" in sys.argv:
    raise ValueError("on purpose")
dist.destroy_process_group()
"""


@pytest.fixture(autouse=True)
def captures_are_removed(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield
    assert list(folder.glob("everyrank-parity-*")) == []


def train(world, mistake=""):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).to(world.device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in torch.randn(2, 12, 8).to(world.device):
        optimizer.zero_grad()
        loss = model(batch[world.rank :: world.size]).square().mean() / world.size
        loss.backward()
        for name, parameter in model.named_parameters():
            if name != mistake:
                dist.all_reduce(parameter.grad)
        if mistake != "loss":
            dist.all_reduce(loss := loss.detach())
        everyrank.record("progress", {"loss": loss.item(), "samples": len(batch), "note": "fine"})
        optimizer.step()
    if mistake == "raise" and world.rank == 1:
        raise ValueError("on purpose")


def test_correct_training_passes_at_each_size_without_a_warning(capsys, tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        everyrank.assert_parity(train, sizes=(1, 2, 3), report=tmp_path / "parity.html")
    output = capsys.readouterr().out
    assert "2 ranks agrees" in output and "3 ranks agrees" in output and "records 6" in output
    assert caught == [] and (tmp_path / "parity.html").read_text().count("<h2>") == 2


def test_the_report_of_a_missing_sum():
    with pytest.raises(AssertionError) as caught:
        everyrank.assert_parity(train, sizes=(1, 2), args=("0.bias",))
    headline, place, line, measure, cause, *_ = str(caught.value).splitlines()
    assert headline == "The run on 2 ranks first differs from one process in 0 (Linear)."
    assert place == "  step 0, gradient: 0.bias"
    assert line.endswith(f"test_front_ends.py:{train.__code__.co_firstlineno + 6} in train")
    assert measure.startswith("  ranks 0-1: off by") and "where rounding explains" in measure
    assert cause.startswith("The sum over ranks 0-1 is right, but each has only its own term.")


def test_a_recorded_value_that_differs():
    with pytest.raises(AssertionError, match=r"(?s)in a recorded value.*loss.*recorded at.*It is .* against"):
        everyrank.assert_parity(train, sizes=(2,), kwargs={"mistake": "loss"})


def test_a_rank_that_fails_is_reported_as_by_run():
    with pytest.raises(everyrank.RankFailedError, match="on purpose"):
        everyrank.assert_parity(train, sizes=(2,), args=("raise",))


def inference(world, last=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    (model if last else model[0])(torch.randn(4, 8))


def test_a_pass_that_left_something_out_warns_and_never_raises():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("error")
        everyrank.assert_parity(lambda world: inference(world, False), sizes=(1,), reference=inference)
    [warning] = caught
    assert "1.output" in str(warning.message) and warning.filename == __file__


def test_comparing_nothing_is_an_error():
    with pytest.raises(everyrank.UsageError, match="Nothing was compared"):
        everyrank.assert_parity(lambda world: 1, sizes=(1, 2))


def generator(world):
    yield


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"fn": 3}, "takes a function"),
        ({"fn": generator}, "without `yield`"),
        ({"reference": "train"}, "takes a function"),
        ({"sizes": 4}, "several numbers"),
        ({"sizes": (1,)}, "more than one rank"),
        ({"sizes": (), "reference": train}, "more than one rank"),
        ({"sizes": (1, 0)}, "at least 1"),
        ({"args": "x"}, "must be a tuple"),
        ({"names": ["a"]}, "names must be a dict"),
        ({"layouts": {"a": 0}}, "layouts must be a dict"),
        ({"report": "absent/parity.html"}, "a folder that exists"),
        ({"engine": "thread"}, "fork or spawn"),
        ({"engine": "pool"}, "fork or spawn"),
        ({"atol": 0.1}, "keyword"),
    ],
    ids=lambda given: "-".join(given) if isinstance(given, dict) else "",
)
def test_bad_input(given, words):
    with pytest.raises(everyrank.UsageError, match=words):
        everyrank.assert_parity(**{"fn": train, **given})


@pytest.mark.ranks(1)
def test_it_is_refused_inside_a_rank(world):
    with pytest.raises(everyrank.UsageError, match="call it outside ranks"):
        everyrank.assert_parity(train)


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    (tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)

    def run(*words):
        try:
            status = main(["compare", *words])
        except SystemExit as leave:
            status = leave.code
        return status, "".join(capsys.readouterr())

    return run


def test_the_command_gives_the_reference_its_own_arguments(compare):
    status, output = compare("--device", "cpu", "--reference", "--plain", "train.py")
    assert status == 0 and "agrees with one process" in output, output
    assert output.splitlines()[-1].startswith("everyrank: observed 2 ranks") and "2 optimizer steps" in output
    status, output = compare("--device", "cpu", "--reference", "--plain --fail", "train.py")
    assert status == 1 and "A run on one rank failed, so nothing was compared" in output, output


def test_the_command_reports_a_difference(compare, tmp_path):
    status, output = compare("--device", "cpu", "--report", "parity.html", "train.py", "--sum")
    assert status == 1 and "It is 0.5 times the reference's throughout." in output, output
    assert "called at train.py:15 in <module>" in output
    assert "0.5 times" in (tmp_path / "parity.html").read_text()


def test_the_command_on_virtual_gpus(compare):
    status, output = compare("--virtual-gpus", "2", "train.py", "--cuda")
    assert status == 0 and "not on real ones" in output and "gradients 8" in output, output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=["SIGTERM", "SIGHUP"])
def test_a_signal_leaves_no_captures(tmp_path, number):
    (tmp_path / "train.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, "-m", "everyrank", "compare", "--device", "cpu", "train.py", "--stay"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    ) as command:
        assert b"trained" in command.stdout.readline() and list(tmp_path.glob("everyrank-parity-*/*/*"))
        command.send_signal(number)
    assert command.returncode == -number and list(tmp_path.glob("everyrank-parity-*")) == []


def failing_to_capture(world):
    from everyrank._tools.parity import capturing

    capturing._numbered = None
    train(world)
    print("ran to its end")


def test_our_own_crash_is_reported_as_ours(capsys, monkeypatch, compare):
    with pytest.raises(everyrank.WorldError, match="a fault in everyrank and not in your program") as caught:
        everyrank.assert_parity(failing_to_capture, sizes=(1, 2))
    assert type(caught.value) is everyrank.WorldError and "ignore" not in str(caught.value)
    assert "ran to its end" in capsys.readouterr().out and "gradients 8" in str(caught.value)

    monkeypatch.setattr(comparison, "assemble", None)
    status, output = compare("--device", "cpu", "train.py")
    assert status == 2 and "a fault in everyrank" in output and "agrees" not in output, output


def racing(world):
    torch.manual_seed(0)
    model, batch = nn.Linear(8, 8).cuda(), torch.randn(4, 8).cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        output = model(batch)
    output.sum().item()


def test_a_capture_hides_no_race_between_streams():
    with pytest.raises(everyrank.WorldError, match="stream"):
        everyrank.assert_parity(racing, sizes=(1, 2), virtual_gpus=2, check="strict")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ((), "name a script"),
        (("absent.py",), "There is no script"),
        (("-n", "1", "train.py"), "compare a run with itself"),
        (("-n", "many", "train.py"), "whole number"),
        (("--reference", "'", "train.py"), "cannot be split"),
        (("--name", "stage", "train.py"), "takes two names"),
        (("--report", ".", "train.py"), "must be a file"),
    ],
)
def test_the_command_refuses_bad_input(compare, words, complaint):
    status, output = compare(*words)
    assert status == 2 and complaint in output
