"""Stage by failure: each cell has the right verdict and names the rank, and the next test runs."""

import itertools

import pytest
from support.project import Project

from everyrank._launch.supervisor.connection import KEPT_BYTES

FAULTS = """
    import os, signal, sys, threading

    class Stubborn(Exception):
        def __init__(self, text, lock):
            super().__init__(text)
            self.lock = lock

    def strike(stage):
        wanted, _, failure = os.environ.get("FAULT", "").partition(" ")
        if wanted != stage or os.environ["RANK"] != "1":
            return
        if failure == "exception":
            raise ValueError("planted")
        if failure == "unpicklable":
            raise Stubborn("planted", threading.Lock())
        if failure == "exit":
            sys.exit(0)
        if failure == "_exit":
            os._exit(0)
        if failure.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, failure))
        while failure == "loop":
            pass
        if failure == "output":
            os.write(1, b"first" + b"x" * 8_000_000 + b"last")
"""

TESTS = """
    import os, pickle
    import pytest, torch, torch.distributed as dist
    import everyrank, faults

    def striking(name, stage):
        real = getattr(dist, name)
        def wrapper(*args, **kwargs):
            faults.strike(stage)
            return real(*args, **kwargs)
        setattr(dist, name, wrapper)

    striking("init_process_group", "rendezvous")
    striking("destroy_process_group", "destroy")
    if os.environ.get("FAULT"):
        faults.strike("import")

    @pytest.fixture
    def resource():
        faults.strike("fixture")
        dist.barrier()
        yield
        faults.strike("teardown")
        dist.barrier()

    def cell(engine, stage, failure):
        timeout = 2 if failure in ("loop", "SIGSTOP") else 120
        mark = pytest.mark.ranks(engine=engine, timeout=timeout, env={"FAULT": f"{stage} {failure}"})
        return pytest.param(stage, marks=mark, id=f"{engine}-{stage}-{failure}")

    @pytest.mark.parametrize("stage", [cell(*cell_) for cell_ in CELLS])
    def test_cell(world, resource, stage):
        faults.strike("body")
        work = dist.all_reduce(torch.ones(1_000_000), async_op=True)
        faults.strike("collective")
        work.wait()
        dist.barrier()

    @pytest.mark.ranks(2)
    def test_after(world):
        dist.barrier()
"""

STAGES = {
    "import": ("error", "while importing"),
    "rendezvous": ("error", "while joining the group"),
    "fixture": ("error", "in set-up"),
    "body": ("failed", ""),
    "collective": ("failed", ""),
    "teardown": ("failed", "in teardown"),
    "destroy": ("failed", "while destroying the group"),
}
FAILURES = {
    "exception": "ValueError: planted",
    "unpicklable": "Stubborn: planted",
    "exit": "called sys.exit(0)",
    "_exit": "exited with code 0",
    "SIGKILL": "was killed by SIGKILL",
    "SIGSEGV": "was killed by SIGSEGV",
    "loop": "timed out after 2 s",
    "SIGSTOP": "suspended by a signal",
    "output": None,
}
# A forked rank imports nothing under pytest: test_run.py has that row. The other engines get a sample.
CELLS = [
    *itertools.product(["fork"], list(STAGES)[1:], FAILURES),
    *zip(
        itertools.repeat("spawn"),
        ("import", "import", "body", "destroy"),
        ("exception", "loop", "SIGSEGV", "_exit"),
    ),
    *zip(
        itertools.repeat("pool"),
        ("fixture", "body", "collective", "teardown"),
        ("exit", "SIGKILL", "exception", "_exit"),
    ),
]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    project = Project(
        tmp_path_factory.mktemp("faults"), faults=FAULTS, test_table=TESTS.replace("CELLS", repr(CELLS))
    )
    return project.pytest()


@pytest.mark.parametrize(("engine", "stage", "failure"), CELLS)
def test_cell(table, engine, stage, failure):
    name = f"test_cell[ranks2-{engine}-{stage}-{failure}]"
    if failure == "output":
        printed = table.expect(name, "passed").stdout
        assert "first" in printed and "last" in printed and "bytes left out" in printed
        assert len(printed) < KEPT_BYTES + 1000
        return
    outcome, where = STAGES[stage]
    case = table.expect(name, outcome, f'Repeat with: pytest "test_table.py::{name}"')
    headline = case.text.splitlines()[0]
    assert headline.startswith("Rank 1 of 2 ") and FAILURES[failure] in headline and where in headline, (
        case.text
    )
    if failure not in ("_exit", "SIGKILL"):
        assert "faults.py" in case.text
    assert "/everyrank/" not in case.text and "pluggy" not in case.text


def test_the_next_test_runs_and_the_run_fails(table):
    table.expect("test_after[ranks2]", "passed")
    assert table.code == 1


def test_a_timeout_shows_the_peer_that_is_stuck_in_cpp(table):
    text = table["test_cell[ranks2-fork-body-loop]"].text
    assert text.index("in strike") < text.index("Rank 0 of 2 timed out") < text.index("work.wait()")
