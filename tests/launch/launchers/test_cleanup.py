"""No process outlives its run."""

import signal
import subprocess

import pytest
from support.project import Project, wait_for

TESTS = """
    import ctypes, os, signal, subprocess, time
    from pathlib import Path
    import psutil, pytest
    import everyrank

    def start_daemon():
        # Its parent exits at once, and it has a session of its own.
        return int(subprocess.check_output("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True))

    @pytest.mark.ranks(2)
    def test_forever(world):
        subprocess.Popen(["sleep", "600"])
        start_daemon()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        Path(f"ready-{world.rank}").touch()
        # Holds the GIL, so that no Python code in this rank can end it.
        ctypes.PyDLL(None).system(b"sleep 600")

    def test_a_daemon_lives_as_long_as_its_test():
        def body(world):
            pid = start_daemon()
            time.sleep(0.1)
            return pid, psutil.pid_exists(pid)
        for pid, lived in everyrank.run(body, 2):
            assert lived and not psutil.pid_exists(pid)

    @pytest.mark.ranks(1)
    @pytest.mark.parametrize(
        "victim", ["host", "keeper", pytest.param("bare", marks=pytest.mark.ranks(engine="spawn"))]
    )
    def test_kills(world, victim):
        subprocess.Popen(["sleep", "600"])
        start_daemon()
        host = psutil.Process().parent()
        (host.parent() if victim == "keeper" else host).kill()
        time.sleep(600)

    @pytest.mark.ranks(2)
    def test_has_a_new_fork_server(world):
        assert world.size == 2

    @pytest.mark.ranks(2)
    def test_runs_its_own_exit_handlers(world):
        import tempfile
        test_runs_its_own_exit_handlers.kept = tempfile.TemporaryDirectory(dir=".", prefix="scratch")
"""


@pytest.mark.parametrize(
    ("ending", "engine"),
    [(signal.SIGINT, "fork"), (signal.SIGTERM, "fork"), (signal.SIGKILL, "fork"), (signal.SIGKILL, "spawn")],
)
def test_nothing_survives_the_end_of_pytest(tmp_path, ending, engine):
    project = Project(tmp_path, test_it=TESTS)
    command = project.command("-k", "forever", f"--ranks-engine={engine}")
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env=project.environment(),
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert wait_for(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
            assert len(project.processes()) >= 8
            process.send_signal(ending)
            assert process.wait(60) == (pytest.ExitCode.INTERRUPTED if ending == signal.SIGINT else -ending)
        finally:
            process.kill()
    assert not project.survivors()


def test_children_fork_servers_and_files(tmp_path):
    run = Project(tmp_path, test_it=TESTS).pytest("-k", "not forever")
    run.expect("test_a_daemon_lives_as_long_as_its_test", "passed")
    for victim in ("host", "keeper", "bare"):
        run.expect(f"test_kills[ranks1-{victim}]", "failed", "lost with its fork server")
    run.expect("test_has_a_new_fork_server[ranks2]", "passed")
    run.expect("test_runs_its_own_exit_handlers[ranks2]", "passed")
    assert not list(tmp_path.glob("scratch*"))


DYING_HOST = """
    import os, signal
    from pathlib import Path
    import psutil, pytest, torch.multiprocessing

    def note_host(rank):
        Path(f"host-{rank}").write_text(str(psutil.Process().ppid()))

    def kill_host():
        # A process that holds torch takes tens of milliseconds to die, and until then looks alive.
        os.kill(int(Path("host-0").read_text()), signal.SIGKILL)

    @pytest.mark.parametrize("engine", ["fork", "pool", "thread"])
    def test_run(engine):
        import everyrank
        everyrank.run(lambda world: note_host(world.rank), 2, engine=engine)
        kill_host()
        assert everyrank.run(lambda world: world.rank, 2, engine=engine) == [0, 1]

    def test_spawn():
        torch.multiprocessing.spawn(note_host, nprocs=2)
        kill_host()
        torch.multiprocessing.spawn(note_host, nprocs=2)
"""


def test_no_job_goes_to_a_fork_server_that_is_dying(tmp_path):
    Project(tmp_path, test_it=DYING_HOST).pytest("--ranks-fast-spawn").expect_all_passed(4)
