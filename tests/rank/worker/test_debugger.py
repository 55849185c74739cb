"""Prompts in ranks, on a real terminal."""

import os
import select
import subprocess
import time
from contextlib import suppress

import pytest
from support.project import Project

pty = pytest.importorskip("pty")

TESTS = """
    import os, pdb, time
    import pytest, torch, torch.distributed as dist
    import everyrank

    def on(*engines):
        marked = [pytest.param(name, marks=pytest.mark.ranks(2, engine=name)) for name in engines]
        return pytest.mark.parametrize("engine", marked)

    @on("fork", "thread")
    def test_torchs_breakpoint(world, engine):
        long_secret = f"torch-{engine}"
        dist.breakpoint(1)

    @on("fork", "thread")
    def test_finding(world, engine):
        mine = f"finding-{engine}"
        if world.rank == 0:
            dist.broadcast(torch.ones(1), 1)
        dist.barrier()

    @pytest.mark.ranks(2, timeout=3)
    def test_timeout(world):
        mine = "timeout"
        if world.rank == 1:
            time.sleep(600)
        dist.barrier()

    def test_run():
        def body(world):
            mine = f"run-{world.rank}"
            assert world.rank == 0

        everyrank.run(body, 2)

    def test_breakpoint_in_run():
        def body(world):
            mine = "own-debugger"
            pdb.Pdb().set_trace()
            return 1

        assert everyrank.run(body, 1) == [1]

    @pytest.mark.ranks(1)
    def test_crash():
        os._exit(3)

    @pytest.mark.ranks(1)
    def test_quit():
        assert False

    def test_after_quitting():
        pass
"""


class Screen:
    def __init__(self, descriptor):
        self.descriptor = descriptor
        self.text = ""
        self.seen = 0

    def expect(self, phrase):
        """Returns what came before it."""
        until = time.monotonic() + 120
        while (at := self.text.find(phrase, self.seen)) < 0:
            data = b""
            if select.select([self.descriptor], [], [], max(0, until - time.monotonic()))[0]:
                with suppress(OSError):
                    data = os.read(self.descriptor, 4096)
            assert data, f"no {phrase!r} at the end of\n{self.text}"
            self.text += data.decode(errors="replace")
        before, self.seen = self.text[self.seen : at], at + len(phrase)
        return before

    def answer(self, prompt, keys):
        before = self.expect(prompt)
        os.write(self.descriptor, keys.encode())
        return before

    def look_and_go_on(self, prompt, value, keys="p mine\n"):
        before = self.answer(prompt, keys)
        assert repr(value) in self.answer(prompt, "c\n"), self.text
        return before


def test_a_session_with_pdb(tmp_path):
    pytest.importorskip("readline")
    project = Project(tmp_path, test_it=TESTS)
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    environment = project.environment(TERM="dumb")
    session = subprocess.Popen(project.command("--pdb"), cwd=tmp_path, env=environment, **streams)
    os.close(theirs)
    screen = Screen(ours)
    try:
        for engine in ("fork", "thread"):
            assert "Type 'up'" in screen.answer("(Pdb rank 1) ", "up\n")
            screen.look_and_go_on("(Pdb rank 1) ", f"torch-{engine}", keys="p long_s\t\n")
        for engine in ("fork", "thread"):
            assert "[collective-mismatch]" in screen.look_and_go_on("(Pdb rank ", f"finding-{engine}")
        assert "timed out after 3 s" in screen.look_and_go_on("(Pdb rank 1) ", "timeout")
        assert "AssertionError" in screen.look_and_go_on("(Pdb rank 1) ", "run-1", keys="min\t\n")
        screen.answer("(Pdb) ", "c\n")
        screen.look_and_go_on("(Pdb rank 0) ", "own-debugger")
        assert "No rank was left to debug" in screen.answer("(Pdb) ", "c\n")
        screen.answer("(Pdb rank 0) ", "q\n")
        screen.expect("6 failed, 3 passed")
        assert session.wait(120) == 2
    finally:
        session.kill()
        session.wait()
        os.close(ours)
    assert not project.survivors()
