import textwrap
from pathlib import Path

import pytest
from support.project import without_greeting

import everyrank

JOIN = """import os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
"""


@pytest.fixture
def script(tmp_path):
    def write(text, name="train.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
        return tmp_path / name

    return write


def test_runs_as_under_torchrun(script, capsys):
    script("WORD = 'sibling'", "beside.py")
    path = script(
        JOIN
        + "import beside\n"
        + "total = torch.tensor(rank + 1); dist.all_reduce(total)\n"
        + "print(__name__, sys.argv[1:], beside.WORD, os.environ['LOCAL_RANK'], total.item())\n"
        + "print('aside', file=sys.stderr); dist.destroy_process_group(); sys.exit(0)"
    )
    outputs = everyrank.run_script(path, 3, args=["--name", Path("a b")])
    assert [without_greeting(output.stdout) for output in outputs] == [
        f"__main__ ['--name', 'a b'] sibling {rank} 6\n" for rank in range(3)
    ]
    assert outputs[2].stderr.endswith("aside\n")
    assert "[rank 2] __main__" in capsys.readouterr().out


def test_a_module_in_the_working_directory(script, tmp_path, monkeypatch):
    script("WORD = 'relative'", "kit/__init__.py")
    script("from . import WORD\nif __name__ == '__main__': print(WORD)", "kit/fit.py")
    monkeypatch.chdir(tmp_path)
    assert everyrank.run_script("kit.fit", 1, module=True)[0].stdout == "relative\n"


def test_ends_as_an_interpreter_does(script, tmp_path):
    path = script(
        """
        import atexit, sys, threading
        plain = open(sys.argv[1], "w")
        threading.Timer(0.1, plain.write, ["thread "]).start()
        atexit.register(plain.write, "atexit")
        """
    )
    everyrank.run_script(path, 1, args=[tmp_path / "log"])
    assert (tmp_path / "log").read_text() == "thread atexit"


def test_one_ranks_exception(script):
    with pytest.raises(everyrank.RankFailedError, match="Rank 1 of 2 failed: ZeroDivisionError") as caught:
        everyrank.run_script(script(JOIN + "1 / (1 - rank)\ndist.barrier()"), 2)
    assert 'train.py", line 4' in str(caught.value)


def test_one_ranks_exit_code(script):
    with pytest.raises(everyrank.RankCrashedError) as caught:
        everyrank.run_script(script("import os, sys; sys.exit(3 * int(os.environ['RANK']))"), 2)
    assert caught.value.outcomes[1].exit_code == 3


@pytest.mark.parametrize(
    ("path", "keywords", "message"),
    [
        ("missing.py", {}, "no script at .*missing.py"),
        ("kit.fit", {}, "For a module"),
        ("no_such_kit.fit", {"module": True}, "no module 'no_such_kit.fit'"),
        (print, {}, "must be a string or a path"),
        (__file__, {"args": "--epochs 2"}, "a list of words"),
        (__file__, {"args": ["--epochs", 2]}, "must be a string or a path, not 2"),
        (__file__, {"engine": "pool"}, "fork or spawn"),
        (__file__, {"timeuot": 1}, "Did you mean 'timeout'"),
    ],
)
def test_bad_input(path, keywords, message):
    with pytest.raises(everyrank.UsageError, match=message):
        everyrank.run_script(path, 2, **keywords)
