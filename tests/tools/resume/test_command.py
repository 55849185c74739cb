"""`everyrank resume`: its arguments, its statuses, how it stops a script, and the guard on other folders."""

import subprocess
import sys
import textwrap

import pytest
import torch

import everyrank
from everyrank._front.cli.main import main

SCRIPT = """
import argparse, os, pickle, shutil, signal, sys, tempfile, threading, time
import torch, torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--out")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--every", type=int, default=2)
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
rows, done, path, leaving = torch.randn(6, 2, 3, 4), 0, os.path.join(args.out, "last.pt"), []

def state():
    return step + 1, model.state_dict(), optimizer.state_dict()

def save():
    torch.save(state(), path)

def each_step():
    pass
{changes}
if args.resume:
    done, weights, momentum = torch.load(path)
    model.load_state_dict(weights)
    optimizer.load_state_dict(momentum)
for step in range(done, args.steps):
    optimizer.zero_grad()
    model(rows[step, dist.get_rank()]).square().mean().backward()
    each_step()
    optimizer.step()
    if dist.get_rank() == 0 and (leaving or (step + 1) % args.every == 0 or step + 1 == args.steps):
        save()
    if leaving:
        sys.exit(143)
"""
USUAL = ("--again", "--resume", "train.py", "--out", "{dir}")


@pytest.fixture
def resume(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def command(*words, changes=""):
        (tmp_path / "train.py").write_text(SCRIPT.format(changes=textwrap.dedent(changes)))
        status = main(["resume", *words])
        return status, "".join(capsys.readouterr())

    return command


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        (USUAL, 0, "The restart from step 2 agrees with the unbroken run bit for bit."),
        (("--stop-at", "5", *USUAL), 0, "The restart from step 4 agrees"),
        (("--first", "--steps 3", *USUAL, "--every", "9"), 0, "The restart from step 3 agrees"),
        (USUAL[2:], 1, "The restart began again from step 0, so it has not resumed."),
        (("--again=--odd", *USUAL[2:]), 1, "The restart failed."),
        ((*USUAL, "--every", "9"), 2, "The unbroken run first saves after 6 of its 6 steps"),
        ((*USUAL, "--odd"), 2, "That run failed, so nothing was compared."),
        ((*USUAL, "--steps", "1"), 2, "took 1 optimizer step"),
        (("--stop-at", "6", *USUAL), 2, "stop it after 1 to 5"),
        (("--kill-in-save", *USUAL, "--every", "9"), 2, "made 1 save"),
        (("--leave-out", "optimiser", *USUAL), 2, "Did you mean 'optimizer'?"),
        (("train.py", "--out", "mine"), 2, "as in: everyrank resume train.py --out {dir}"),
        (("--kill-in-save", *USUAL), 1, "killed when rank 0 had begun last.pt, at train.py:21"),
    ],
)
def test_statuses(resume, words, status, text):
    found, output = resume(*words)
    assert (found, text in output) == (status, True), output


def test_first_must_only_stop_it(resume):
    changes = "optimizer.param_groups[0]['lr'] = 1 / args.steps"
    status, output = resume("--first", "--steps 3", *USUAL, changes=changes)
    assert status == 2
    assert "with --first already differs from the unbroken run in the learning rate schedule" in output


@pytest.mark.parametrize("scale", [1, 1e-8])
def test_a_run_that_stops_repeating_late_is_told_that(resume, scale):
    """A small difference must not be taken for rounding, though the run that measures that has one too."""
    changes = f"""
        def each_step():
            if step == 4:
                model.module.bias.grad += {scale} * int.from_bytes(os.urandom(3), "big")
    """
    status, output = resume(*USUAL, changes=changes)
    assert (status, "does not repeat itself even unbroken" in output) == (2, True), output


def test_a_handler_of_sigterm_gets_to_save(resume):
    changes = "signal.signal(signal.SIGTERM, lambda *_: leaving.append(True))"
    status, output = resume(*USUAL, "--every", "9", changes=changes)
    assert (status, "from step 4 agrees" in output) == (0, True), output


def test_a_save_in_the_background_is_waited_for(resume):
    changes = """
        import copy
        begun = threading.Event()
        each_step = begun.set
        def save():
            begun.clear()
            def write(saved):
                if saved[0] < args.steps:
                    begun.wait()
                torch.save(saved, path)
            threading.Thread(target=write, args=[copy.deepcopy(state())]).start()
    """
    status, output = resume(*USUAL, "--every", "3", changes=changes)
    assert (status, "from step 3 agrees" in output) == (0, True), output


def test_what_has_no_effect_is_only_noted(resume):
    changes = """
        import random
        first_weights = []
        def each_step():
            random.random()
            if not first_weights:
                first_weights.extend(weight.detach().clone() for weight in model.parameters())
    """
    status, output = resume(*USUAL, changes=changes)
    assert (status, "with no effect that was seen: Python's random, first_weights.0" in output) == (
        0,
        True,
    ), output


@pytest.mark.parametrize(
    ("changes", "texts"),
    [
        (
            """
            seen = 0
            def each_step():
                global seen
                seen += 3
                model.module.bias.grad *= seen
            """,
            ["in the gradients.", "may be the cause: seen (0, not 6)."],
        ),
        (
            """
            class Slowing(torch.optim.SGD):
                def __init__(self, *args):
                    super().__init__(*args)
                    self.count = 0
                def step(self):
                    self.count += 1
                    model.module.bias.data /= self.count
            optimizer = Slowing(model.parameters(), 0.1)
            """,
            ["That was right at the restart.", "may be the cause: optimizer.count (0, not 2)."],
        ),
        (
            """
            model.module.register_buffer("scale", torch.ones(2), persistent=False)
            def each_step():
                model.module.bias.grad *= model.module.scale.add_(1)
            """,
            ["scale is as in a run that has just begun", "persistent=False"],
        ),
        (
            """
            import copy
            target = copy.deepcopy(model.module)
            def each_step():
                model.module.bias.grad += target.bias.detach()
                if step in (1, 3):
                    target.load_state_dict(model.module.state_dict())
            """,
            ["in weights that the optimizer does not hold.", "model2 is the Linear made at train.py:"],
        ),
    ],
    ids=["count", "optimizer", "buffer", "target"],
)
def test_state_that_shows_by_its_effect_is_named(resume, changes, texts):
    status, output = resume("-n", "1", *USUAL, changes=changes)
    assert (status, [text for text in texts if text not in output]) == (1, []), output


def test_a_log_of_tensors_is_no_save(resume):
    changes = """
        def each_step():
            torch.save(step, os.path.join(args.out, "losses.pt"))
        def save():
            torch.save(state(), f"{path}.new")
            os.replace(f"{path}.new", path)
    """
    status, output = resume("-n", "1", "--kill-in-save", *USUAL, changes=changes)
    assert (status, "whose save after 4 steps is cut short" in output) == (0, True), output


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("torch.save(state(), 'mine/new')", "write the checkpoint"),
        ("torch.save(state(), open('mine/new', 'wb'))", "write the checkpoint"),
        ("pickle.dump(state(), open('mine/best', 'wb'))", "overwrite the checkpoint"),
        (
            "import safetensors.torch as s; s.save_file(model.state_dict(), 'mine/new')",
            "write the checkpoint",
        ),
        ("torch.save(state(), path); shutil.move(path, 'mine/new')", "write the checkpoint"),
        ("torch.save(state(), path); shutil.copy(path, 'mine/best')", "overwrite the checkpoint"),
        ("shutil.rmtree('mine')", "remove the checkpoint"),
        ("os.rename('mine/best', path)", "remove the checkpoint"),
        ("open('mine/latest', 'w').write('2'); os.remove('mine/best')", "remove the checkpoint"),
        ("open('mine/latest').read(); open('mine/latest', 'w').write('2'); torch.save(1, path)", "runs left"),
    ],
)
def test_the_users_checkpoints_are_never_touched(resume, tmp_path, code, text):
    (mine := tmp_path / "mine").mkdir()
    torch.save(torch.ones(3), mine / "best")
    (mine / "latest").write_text("best")
    before = contents(mine)
    status, output = resume(*USUAL, changes=f"def save():\n    {code}")
    assert (status, text in output, "at train.py:26" in output) == (2, True, True), output
    assert contents(mine) == before


def test_a_checkpoint_with_a_plain_name_is_removed_again(resume, tmp_path):
    status, output = resume("-n", "1", *USUAL, changes="save = lambda: pickle.dump(state(), open('a', 'wb'))")
    assert (status, "It wrote the checkpoint" in output) == (2, True), output
    assert not (tmp_path / "a").exists()


def test_files_are_put_back_when_a_signal_ends_the_command(tmp_path):
    changes = "open('results.txt', 'w').close(); print('overwritten', flush=True); time.sleep(600)"
    (tmp_path / "train.py").write_text(SCRIPT.format(changes=changes))
    (tmp_path / "results.txt").write_text("mine")
    words = [sys.executable, "-m", "everyrank", "resume", "-n", "1", *USUAL]
    with subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as command:
        assert any("overwritten" in line for line in command.stdout)
        command.terminate()
    assert (tmp_path / "results.txt").read_text() == "mine"


def test_logs_and_temporary_files_are_allowed(resume, tmp_path):
    changes = """
        def save():
            print(step, file=open("log.txt", "a"))
            print(step, file=open("results.txt", "w"))
            if not os.path.exists(".cache"):
                os.mkdir(".cache")
                pickle.dump(step, open(".cache/fonts", "wb"))
            open(".cache/fonts").close()
            with tempfile.TemporaryDirectory() as folder:
                torch.save(state(), f"{folder}/last.pt")
                shutil.move(f"{folder}/last.pt", path)
    """
    (tmp_path / "results.txt").write_text("mine")
    status, output = resume(*USUAL, changes=changes)
    assert (status, (tmp_path / "results.txt").read_text()) == (0, "mine"), output


@pytest.mark.parametrize(
    ("keywords", "text"),
    [
        ({"stop_at": 0}, "stop_at must be"),
        ({"leave_out": 3}, "leave_out must be"),
        ({"kill_in_save": "no"}, "kill_in_save must be"),
        ({"engine": "thread"}, "needs fresh processes"),
    ],
)
def test_bad_keywords(keywords, text):
    with pytest.raises(everyrank.UsageError, match=text):
        everyrank.assert_resumes(lambda world, folder: None, 2, **keywords)
