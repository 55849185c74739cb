"""One launch on two nodes, with outsiders at the door and a node that dies at the end."""

import subprocess
import sys

import pytest
from support.nodes import RECORD_STATUS, Launch, network
from support.platforms import needs_sim
from support.project import wait_for

CONFTEST = (
    RECORD_STATUS
    + """
import time

AT_IMPORT = [name for name in os.environ if "RANK" in name]
os.environ["SIM_VISIBLE_DEVICES"] = {"0": "0", "1": "2,3"}[os.environ["NODE"]]

def pytest_collection_finish():
    if os.environ["NODE"] == "1" and "RANK" not in os.environ:
        if not (MEETING / "agent").exists():
            (MEETING / "agent").write_text(str(os.getpid()))
        while not (MEETING / "outsiders").exists():
            time.sleep(0.05)
"""
)

TESTS = """
import importlib.util, os, pathlib, signal, subprocess, sys, time
import pytest, torch, torch.distributed as dist
import everyrank
from conftest import AT_IMPORT, MEETING

def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values

def place():
    names = "NODE", "GROUP_RANK", "GROUP_WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    return "".join(os.environ[name] for name in names)

@pytest.mark.ranks(1, 2, 3, "all")
def test_places(world):
    expected = {1: ["00101"], 2: ["00201", "11201"], 3: ["00202", "00212", "11201"]}
    assert gathered(place()) == expected[world.size]

@pytest.mark.ranks(4, nodes=4)
def test_pretended_nodes():
    assert gathered(place()) == ["00401", "01401", "12401", "13401"]

@pytest.mark.ranks(4, env={"FROM_MARKER": "yes"})
def test_surroundings(world, tmp_path, tmp_path_factory):
    node = os.environ["NODE"]
    checkout = MEETING / f"checkout{node}"
    assert pathlib.Path.cwd() == pathlib.Path(__file__).parent == checkout
    assert [folder for folder in sys.path if "checkout" in folder and folder != str(checkout)] == []
    assert tmp_path.is_relative_to(MEETING / f"tmp{node}")
    assert tmp_path_factory.getbasetemp() in tmp_path.parents
    (tmp_path / str(world.rank)).touch()
    dist.barrier()
    assert sorted(os.listdir(tmp_path)) == {"0": ["0", "1"], "1": ["2", "3"]}[node]
    assert os.environ["FROM_MARKER"] == "yes" and "EVERYRANK_SECRET" not in os.environ

def test_unmarked():
    (MEETING / f"unmarked{os.environ['NODE']}").touch()
    assert AT_IMPORT == ["EVERYRANK_TEST_BADGE"]
    assert not [name for name in os.environ if name.startswith(("TORCHELASTIC", "MASTER_", "WORLD_SIZE"))]

def where(world):
    return os.environ["NODE"], os.environ.get("SET"), os.environ.get("COLUMNS"), __file__

def test_run(monkeypatch):
    monkeypatch.setenv("SET", "1")
    monkeypatch.delenv("COLUMNS")
    files = [str(MEETING / f"checkout{node}" / "test_it.py") for node in (0, 1)]
    assert everyrank.run(where, 2) == [("0", "1", None, files[0]), ("1", "1", None, files[1])]

def test_long_output(capsys):
    everyrank.run(lambda world: [print("x" * 999) for _ in range(5000 * world.rank)], 2, init=False)
    assert capsys.readouterr().out == f"[rank 1] {'x' * 999}\\n" * 5000

@pytest.fixture
@everyrank.once
def leaders():
    return os.environ["NODE"], b"x" * 5_000_000

@pytest.mark.ranks(2)
@pytest.mark.parametrize("value", [os.environ["NODE"]], ids=["same-id"])
def test_values(leaders, value):
    assert (leaders[0], len(leaders[1]), value) == ("0", 5_000_000, "0")

@pytest.mark.ranks(2)
def test_many_calls():
    for _ in range(300):
        dist.all_reduce(torch.zeros(1))

@pytest.mark.skipif(not importlib.util.find_spec("simulated_device"), reason="not installed")
@pytest.mark.parametrize("turn", [1, 2])
def test_devices(turn):
    def own(world):
        x = torch.ones(1, device=world.device)
        dist.all_reduce(x)
        return os.environ["NODE"], world.device.index, torch.sim.physical_index(), x.item()

    assert everyrank.run(own, "all", device="sim") == [("0", 0, 0, 3), ("1", 0, 2, 3), ("1", 1, 3, 3)]
    with pytest.raises(everyrank.WorldSkipped, match="needs 4 sim devices, and the nodes offer 1 . 2"):
        everyrank.run(own, 4, device="sim")

pooled = []

@pytest.mark.ranks(2, engine="pool")
@pytest.mark.parametrize("turn", [1, 2])
def test_pool(turn):
    pooled.append(os.environ["NODE"])
    assert gathered(pooled) == [["0"] * turn, ["1"] * turn]

@pytest.mark.ranks(2, engine="thread")
def test_threads():
    assert os.environ["NODE"] == "0"

@pytest.mark.ranks(2, faults=everyrank.Fault("kill", rank=1, restart="all"))
def test_restart():
    dist.barrier()
    assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"

@pytest.mark.ranks(2, faults=everyrank.Fault("kill", rank=1, restart=True))
def test_revival(world):
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        with pytest.raises(RuntimeError):
            dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo")
    counts = gathered((os.environ["NODE"], os.environ["TORCHELASTIC_RESTART_COUNT"]))
    assert counts == [("0", "0"), ("1", "1")]

@pytest.mark.ranks(2)
def test_nested_pytest(world, tmp_path):
    if world.rank == 1:
        (tmp_path / "test_inner.py").write_text("import os\\ndef test_it(): assert os.environ['RANK'] == '1'")
        command = [sys.executable, "-m", "pytest", "-p", "everyrank"]
        environment = {**os.environ, "EVERYRANK_SECRET": "x" * 32}
        assert b"1 passed" in subprocess.check_output(command, cwd=tmp_path, env=environment)

@pytest.mark.ranks(2)
def test_failure(world):
    print("said on node", os.environ["NODE"])
    assert world.rank == 0
    dist.barrier()

@pytest.mark.ranks(2)
def test_crash(world):
    if world.rank == 1:
        os.kill(os.getpid(), signal.SIGSEGV)
    dist.barrier()

@pytest.mark.ranks(2)
def test_mismatch(world):
    dist.all_reduce(torch.ones(3)) if world.rank else dist.barrier()

@pytest.mark.ranks(2)
def test_deadlock(world):
    dist.recv(torch.ones(3), src=1 - world.rank)

@pytest.mark.ranks(2, timeout=4)
def test_frozen(world):
    if world.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(600)

@pytest.mark.ranks(2)
def test_lost_node(world):
    if world.rank == 1:
        os.kill(int((MEETING / "agent").read_text()), signal.SIGKILL)
        time.sleep(600)
    dist.barrier()

@pytest.mark.xfail
@pytest.mark.ranks(2)
def test_afterwards():
    pass
"""

# Runs on node 1. It reads the leader's port from the open store, as anybody could.
OUTSIDERS = """
import os, pathlib, pickle, socket, sys, datetime
import torch.distributed as dist

host, port, meeting = sys.argv[1], int(sys.argv[2]), pathlib.Path(sys.argv[3])
store = dist.TCPStore(host, port, timeout=datetime.timedelta(seconds=500))
door = host, int(store.get("everyrank/leader").split()[0])

class Touch:
    def __reduce__(self):
        return os.mkdir, (str(meeting / "unpickled"),)

body = pickle.dumps(Touch())
guests = []
for words in (b"", b"slow", b"GET / HTTP/1.0\\r\\n\\r\\n" * 10, len(body).to_bytes(8, "big") + body):
    guests.append(socket.create_connection(door))
    guests[-1].sendall(words)
    assert guests[-1].recv(9) == b"everyrank"
(meeting / "outsiders").touch()
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    with network() as net:
        launch = Launch(net, tmp_path_factory.mktemp("cluster"), conftest=CONFTEST, test_it=TESTS)
        launch.start("--ranks-timeout=90")
        command = [sys.executable, "-c", OUTSIDERS, net.addresses[0], str(net.port), str(launch.folder)]
        with subprocess.Popen([*net.prefixes[1], *command], stdin=subprocess.PIPE) as outsiders:
            launch.outsiders_came = wait_for((launch.folder / "outsiders").exists, seconds=400)
            (launch.folder / "outsiders").touch()
            launch.runs = launch.finish()
            outsiders.kill()
    return launch


@pytest.fixture
def run(launch):
    return launch.runs[0]


@pytest.mark.parametrize(
    "name",
    [
        *(f"test_places[ranks{size}]" for size in (1, 2, 3, "all")),
        "test_pretended_nodes[ranks4]",
        "test_surroundings[ranks4]",
        "test_unmarked",
        "test_run",
        "test_long_output",
        "test_values[ranks2-same-id]",
        "test_many_calls[ranks2]",
        "test_pool[ranks2-1]",
        "test_pool[ranks2-2]",
        "test_restart[ranks2]",
        "test_revival[ranks2]",
        "test_nested_pytest[ranks2]",
    ],
)
def test_what_should_pass(run, name):
    run.expect(name, "passed")


@needs_sim
def test_each_node_gives_its_own_devices(run):
    run.expect("test_devices[1]", "passed")
    run.expect("test_devices[2]", "passed")


def test_what_cannot_span_nodes_says_so(run):
    run.expect("test_threads[ranks2]", "passed")
    assert "the thread engine cannot span nodes, so its tests ran on node 0 alone" in run.output


def test_failure_and_output_come_from_the_other_node(run):
    case = run.expect("test_failure[ranks2]", "failed", "Rank 1 of 2 failed", "assert 1 == 0")
    assert "said on node 1" in case.stdout


def test_crash(run):
    run.expect("test_crash[ranks2]", "failed", "Rank 1 of 2 was killed by SIGSEGV", "in test_crash")


def test_diagnosis(run):
    run.expect("test_mismatch[ranks2]", "failed", "[collective-mismatch]", "all_reduce(float32[3]")
    run.expect("test_deadlock[ranks2]", "failed", "Deadlock", "recv(float32[3], src=0")


def test_timeout_has_the_other_nodes_stack(run):
    run.expect(
        "test_frozen[ranks2]", "failed", "Rank 1 of 2 timed out after 4 s, suspended", "in test_frozen"
    )


def test_lost_node_is_named(run):
    assert run.expect("test_lost_node[ranks2]", "failed", "Rank 1 of 2 was lost with node 1 (").seconds < 10
    run.expect("test_afterwards[ranks2]", "error", "Node 1 (", "was lost")
    assert run.code == 1


def test_only_the_leader_runs_plain_tests_and_reports(launch):
    assert [path.name for path in launch.folder.glob("unmarked*")] == ["unmarked0"]
    assert "test session starts" not in launch.runs[1].output


def test_outsiders_get_nothing_run(launch):
    assert launch.outsiders_came
    assert not (launch.folder / "unpickled").exists()
