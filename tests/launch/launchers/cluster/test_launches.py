"""The other shapes of a launch, and how each ends."""

import os
import signal
import subprocess

import pytest
from support.nodes import RECORD_STATUS, Launch, network
from support.project import Project, wait_for

HEAD = """
import os, pathlib, signal, subprocess, time
import pytest
"""
ONE_TEST = HEAD + "@pytest.mark.ranks(2)\ndef test_it(): pass\n"


@pytest.fixture
def net():
    with network() as made:
        yield made


def test_two_processes_on_each_node(net, tmp_path):
    tests = """
@pytest.mark.ranks(2, "all", 5)
def test_offer(world):
    assert os.environ["NODE"] == {2: "01", 4: "0011"}[world.size][world.rank]

@pytest.mark.ranks(2, engine="spawn")
def test_shared_folder(world, tmp_path):
    import torch.distributed as dist

    assert pathlib.Path(__file__).parent.name == f"checkout{world.rank}"
    (tmp_path / str(world.rank)).touch()
    dist.barrier()
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]
"""
    launch = Launch(net, tmp_path, conftest=RECORD_STATUS, test_it=HEAD + tests)
    leader, other = launch.start(f"--basetemp={tmp_path / 'shared'}", processes=2, rendezvous="c10d").finish()
    for name in ("test_offer[ranks2]", "test_offer[ranksall]", "test_shared_folder[ranks2]"):
        leader.expect(name, "passed")
    leader.expect("test_offer[ranks5]", "skipped", "needs 5 ranks", "--nproc-per-node offers 2 + 2")
    assert (leader.code, other.code, launch.statuses()) == (0, 0, [0] * 4)
    assert leader.output.count("test session starts") == 1
    assert "--virtual-local-rank" not in leader.output
    assert "node 0 has the report, and the exit status 0" in other.output
    for written in ("results.xml", ".pytest_cache"):
        assert [(project.folder / written).exists() for project in launch.projects] == [True, False]


def test_virtual_local_ranks_and_a_folder_that_one_node_lacks(net, tmp_path):
    from torch.distributed.run import get_args_parser

    if "--virtual-local-rank" not in get_args_parser().format_help():
        pytest.skip("this torchrun has no --virtual-local-rank")
    tests = """
import everyrank

def test_it(monkeypatch):
    os.mkdir("made")
    monkeypatch.chdir("made")
    found = everyrank.run(lambda world: (os.environ["NODE"], pathlib.Path.cwd().name), "all")
    assert found == [("0", "made")] * 2 + [("1", "checkout1")] * 2
"""
    launch = Launch(net, tmp_path, test_it=HEAD + tests)
    leader, _ = launch.start(processes=2, options=["--virtual-local-rank"]).finish()
    leader.expect_all_passed(1)
    assert "each node offers one GPU at most" in leader.output
    assert f"on node 1, there is no folder {tmp_path}/checkout1/made, so ranks ran in" in leader.output


def test_one_node_needs_no_secret(net, tmp_path):
    tests = "@pytest.mark.ranks('all')\ndef test_it(world): assert world.rank == 0"
    launch = Launch(net, tmp_path, nodes=1, conftest=RECORD_STATUS, test_it=HEAD + tests)
    (run,) = launch.start(processes=2, EVERYRANK_SECRET="").finish()
    run.expect("test_it[ranksall]", "failed", "Rank 1 of 2 failed")
    assert run.output.count("1 failed in") == 1
    # torchrun ends the other process as soon as one has failed, perhaps before it has written its status.
    assert (run.code, set(launch.statuses())) == (1, {1})


def test_nodes_that_collected_different_tests(net, tmp_path):
    launch = Launch(net, tmp_path, conftest=RECORD_STATUS, test_it=ONE_TEST)
    launch.projects[1].write("test_new.py", "def test_new(): pass")
    for run in launch.start().finish():
        assert "The nodes collected different tests" in run.output
        assert "test_new.py::test_new" in run.output
        assert (run.code, run.cases) == (1, {})
    assert launch.statuses() == [4, 4]


def test_a_node_that_falls_silent_fails_even_a_run_that_expects_it(net, tmp_path):
    conftest = RECORD_STATUS + "(MEETING / f\"pid{os.environ['NODE']}\").write_text(str(os.getpid()))"
    agent = "int((pathlib.Path(os.environ['MEETING']) / 'pid1').read_text())"
    cut = (
        "subprocess.run('ip link set wire1 down'.split())"
        if net.real
        else f"os.kill({agent}, signal.SIGSTOP)"
    )
    tests = f"""
import everyrank

def cut_off(world):
    if world.rank == 1:
        {cut}
    time.sleep(600)

def test_it():
    with pytest.raises(everyrank.RankCrashedError, match="Rank 1 of 2 was lost with node 1"):
        everyrank.run(cut_off, 2)
"""
    launch = Launch(net, tmp_path, conftest=conftest, test_it=HEAD + tests).start()
    wait_for(launch.statuses, seconds=400)
    if net.real:
        subprocess.run([*net.prefixes[1], "ip", "link", "set", "wire1", "up"], check=True)
    else:
        os.kill(int((tmp_path / "pid1").read_text()), signal.SIGCONT)
    leader, other = launch.finish()
    leader.expect("test_it", "passed")
    assert "was lost: it was silent for 7 s" in leader.output
    assert "node 1: Node 0 (" in other.output
    assert launch.statuses() == [1, 1]


TORCHRUN = {
    **dict.fromkeys(("RANK", "GROUP_RANK", "LOCAL_RANK", "MASTER_PORT"), "0"),
    "WORLD_SIZE": "2",
    "GROUP_WORLD_SIZE": "2",
    "LOCAL_WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "TORCHELASTIC_RUN_ID": "none",
    "EVERYRANK_SECRET": "",
}


def test_several_nodes_need_the_secret(tmp_path):
    run = Project(tmp_path, test_it=ONE_TEST).pytest(**TORCHRUN)
    assert run.code == 4
    assert "EVERYRANK_SECRET must be set" in run.output and "secrets.token_hex()" in run.output


def test_a_suite_without_ranked_tests_keeps_torchrun_for_itself(tmp_path):
    project = Project(tmp_path, test_it=HEAD + "def test_it(): assert os.environ['WORLD_SIZE'] == '2'")
    project.pytest(**TORCHRUN).expect_all_passed(1)


def test_xdist_is_refused(tmp_path):
    told = {**TORCHRUN, "EVERYRANK_SECRET": "x" * 16}
    run = Project(tmp_path, test_it=ONE_TEST).pytest("-n", "2", plugins=["xdist"], **told)
    assert run.code == 4 and "Add -n 0" in run.output
