"""Which new interpreters get a fork."""

import os
import subprocess
import sys

import pytest

from everyrank._core.system import start_hook
from everyrank._launch.fast_spawn import proxy
from everyrank._launch.fast_spawn.commands import PythonCommand


def command(line, directory="/nowhere", **environment):
    words = line.split()
    argv = ["-m", *words[2:]] if words[0] == "-m" else words
    plain = {"unbuffered": False, "parent": 1, "leads_group": False, "inherits_files": False}
    described = {"environment": environment, "interpreter": proxy.interpreter(), **plain}
    return PythonCommand(argv, ["python", *words], sys.executable, [], str(directory), **described)


@pytest.mark.parametrize(
    ("child", "parent", "wanted"),
    [
        (command("/bin/torchrun train.py"), None, True),
        (command("-m torch.distributed.run train.py"), None, True),
        (command("/bin/accelerate launch train.py"), None, True),
        (command("/bin/accelerate env"), None, False),
        (command("-m pip show torchrun"), None, False),
        (command("train.py"), None, False),
        (command("train.py"), command("/bin/accelerate launch train.py"), True),
        (command("train.py", LOCAL_RANK="1"), None, True),
        (command("train.py", LOCAL_RANK="1"), command("train.py", LOCAL_RANK="0"), True),
        (command("tool.py", LOCAL_RANK="1"), command("train.py", LOCAL_RANK="1"), False),
    ],
)
def test_what_is_worth_forking(child, parent, wanted):
    assert child.is_worth_forking(parent) is wanted


def test_a_script_that_lightning_will_launch_again(tmp_path):
    (tmp_path / "train.py").write_text("import lightning as L\n")
    assert command("train.py", tmp_path).is_worth_forking(None)
    assert command("train.py", tmp_path).obstacle() is None


@pytest.mark.parametrize(
    ("line", "why"), [("-m pytest.__main__", "its plugins"), ("missing.py", "not a file")]
)
def test_what_no_fork_can_run(line, why):
    assert why in command(line).obstacle()


def test_an_interpreter_whose_monitor_is_gone_runs_its_command(tmp_path):
    (tmp_path / "rank.py").write_text("print('ran')")
    environment = {**os.environ, **start_hook.variables(os.environ), proxy.VARIABLE: f"gone-{os.getpid()}"}
    done = subprocess.run([sys.executable, tmp_path / "rank.py"], env=environment, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"ran\n", b"")
