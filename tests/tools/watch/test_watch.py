"""`everyrank watch`, driven as a user would: by saving files and pressing keys."""

import os
import signal
import subprocess
import sys

import pytest
from support.project import Project, wait_for

TEST = """
    import os, pytest, torch, torch.distributed as dist
    import installed, mine

    @pytest.mark.ranks(2)
    def test_sum(world):
        x = torch.ones(1)
        dist.all_reduce(x)
        assert x.item() == mine.TOTAL
"""
PLAIN = """
    import os, installed, mine
    def test_plain():
        warm = "warm" * (installed.PID != os.getpid())
        print("saw", mine.TOTAL, installed.VERSION, installed.MODE, warm, ".")
"""
INSTALLED = "import os\nVERSION, MODE, PID = {}, os.environ.get('MODE'), os.getpid()\n"
WAITING = "waiting for a save"


class Watch:
    def __init__(self, folder, test):
        self.project = Project(folder / "project", test_it=test, mine="TOTAL = 2")
        self.site = folder / "site-packages"
        self.site.mkdir()
        self.install("installed", INSTALLED.format(1))
        self.log = folder / "log"
        self.seen = 0
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "everyrank", "watch", "-p", "everyrank", "-s", "-W", "error"],
                cwd=self.project.folder,
                env={**self.project.environment(PYTHONPATH=str(self.site)), "PYTHONDONTWRITEBYTECODE": ""},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                # A shell makes its background jobs ignore Ctrl-C.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def install(self, name, source):
        (self.site / f"{name}.py").write_text(source)

    def output(self, until=WAITING):
        """What has been printed since the last call."""
        wait_for(lambda: until in self.log.read_text()[self.seen :] or self.process.poll() is not None)
        text = self.log.read_text()[self.seen :]
        assert until in text, self.log.read_text()
        self.seen += len(text)
        return text

    def enter(self):
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        return self.output()

    def save(self, name, text):
        self.project.write(name, text)
        return self.output()

    def until_warm(self):
        # The first import of a module makes a __pycache__ beside it, which counts as a change there.
        assert any("warm" in self.enter() for _ in range(3)), self.log.read_text()


@pytest.fixture
def start(tmp_path):
    started = []
    yield lambda test: started.append(Watch(tmp_path, test)) or started[0]
    started[0].process.kill()
    started[0].process.communicate()
    assert not started[0].project.survivors()


def test_a_ranked_test_follows_the_users_module(start):
    watch = start(TEST)
    assert "1 passed" in watch.output()
    assert "1 failed" in (text := watch.save("mine.py", "TOTAL = 3")) and "mine.py changed" in text
    assert "1 passed" in watch.save("mine.py", "TOTAL = 2")
    assert "afresh, because" not in watch.log.read_text()


def test_a_preloaded_library_has_seen_the_virtual_gpus(start):
    watch = start("def test_nothing_yet(): pass")
    watch.output()
    watch.install("gpus", "import os, torch; COUNT, PID = torch.cuda.device_count(), os.getpid()")
    watch.save("pytest.ini", "[pytest]\nranks_virtual_gpus = 3")
    test = """
        import os, gpus, pytest
        @pytest.mark.ranks(2, device="cuda")
        def test_it(world, parent=os.getpid()):
            assert gpus.COUNT == 3
            print("warm" * (gpus.PID != parent))
    """
    assert "1 passed" in watch.save("test_it.py", test)
    watch.until_warm()
    assert "failed" not in watch.log.read_text()


def test_nothing_stale_runs(start):
    watch = start(PLAIN)
    assert "saw 2 1 None  ." in watch.output()
    watch.until_warm()

    # A save within the same second, of the same size, which Python's own cache would miss.
    mine = watch.project.folder / "mine.py"
    before, draft = mine.stat(), mine.with_suffix(".draft")
    draft.write_text("TOTAL = 7")
    os.utime(draft, ns=(before.st_atime_ns, before.st_mtime_ns))
    draft.replace(mine)
    assert "saw 7 1 None warm" in watch.output()

    watch.install("installed", INSTALLED.format(22))
    assert "saw 7 22 None  ." in watch.enter()
    watch.until_warm()

    # A new package can change what an old one does.
    watch.install("optional", "")
    assert "site-packages has changed" in watch.enter()
    watch.until_warm()

    text = watch.save("pytest.ini", "[pytest]\naddopts = -v")
    assert "pytest.ini has changed" in text and "saw 7 22 None  ." in text
    watch.until_warm()


def test_a_library_that_reads_what_conftest_sets(start):
    watch = start(PLAIN)
    watch.output()
    watch.until_warm()
    text = watch.save("conftest.py", "import os; os.environ['MODE'] = 'fast'")
    assert "saw 2 1 fast  ." in text and "None" not in text
    assert "the run starts again, because MODE changed, which installed reads" in text
    assert "saw 2 1 fast warm" in watch.enter()
    watch.save("conftest.py", "import os; os.environ['MODE'] = str(os.getpid())")
    assert "each run imports installed afresh, because MODE changed" in watch.enter()


def test_an_import_that_is_deleted_and_a_file_that_a_library_reads(start):
    watch = start(PLAIN)
    watch.output()
    watch.install("installed", INSTALLED.format("__import__('pathlib').Path('settings.toml').read_text()"))
    watch.save("settings.toml", "old")
    watch.save("mine.py", "import wsgiref.util\nTOTAL = wsgiref.util.__name__")
    watch.until_warm()
    assert "has no attribute 'util'" in watch.save("mine.py", "import wsgiref\nTOTAL = wsgiref.util.__name__")
    watch.save("mine.py", "TOTAL = 2")
    assert "saw 2 new None" in watch.save("settings.toml", "new")


def test_a_users_module_that_hides_a_library(start):
    watch = start(PLAIN)
    watch.output()
    watch.until_warm()
    assert "saw 2 99 None" in watch.save("installed.py", INSTALLED.format(99))


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import os; os.environ.get('RANK')", "odd reads RANK"),
        ("import mine", "odd imports mine, which is not an installed"),
        ("import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()", "started the thread"),
    ],
)
def test_a_library_that_cannot_be_forked(start, source, reason):
    watch = start(PLAIN)
    watch.output()
    watch.install("odd", source)
    watch.save("conftest.py", "import odd")
    text = watch.enter() + watch.enter()
    assert "each run imports odd afresh" in text and reason in text and "warm" in text


def test_trouble_ends_a_run_and_not_the_watch(start):
    watch = start("def test_it(:")
    assert "SyntaxError" in watch.output()
    assert "SIGSEGV" in watch.save("test_it.py", "import os; os.kill(os.getpid(), 11)")
    watch.project.write(
        "test_it.py",
        """
        import pathlib, subprocess, time
        def test_it():
            pathlib.Path("out.json").write_text("{}")
            global daemon
            daemon = subprocess.Popen(["sleep", "1000"], start_new_session=True)
            print("sleeping", flush=True)
            time.sleep(1000)
        """,
    )
    watch.output("sleeping")
    os.killpg(watch.process.pid, signal.SIGINT)
    assert "KeyboardInterrupt" in watch.output()
    # The daemon is gone, and the test's own output has started no further run.
    assert len(watch.project.processes()) == 2
    os.killpg(watch.process.pid, signal.SIGINT)
    assert watch.process.wait(60) == 130
    assert watch.log.read_text().count("sleeping") == 1


def test_a_kill_during_a_run_leaves_nothing(start):
    test = (
        "import subprocess\ndef test_it(): print('sleeping', flush=True); subprocess.run(['sleep', '1000'])"
    )
    watch = start(test)
    watch.output("sleeping")
    watch.process.kill()
    assert not watch.project.survivors()
