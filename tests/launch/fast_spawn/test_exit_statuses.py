"""Which ways of waiting for a process that fails show that a test expects the failure."""

import os
import subprocess

import pytest

from everyrank._launch.fast_spawn.attached import AttachedProcess
from everyrank._launch.fast_spawn.exit_statuses import StatusWatcher

PROGRAM = """
import asyncio, contextlib, multiprocessing, os, subprocess, sys
from subprocess import PIPE, CalledProcessError, Popen, call, check_call, check_output, run

async def main():
    {}

asyncio.run(main())
"""
ASYNC = "p = await asyncio.create_subprocess_exec(command); "
FORK = "p = multiprocessing.get_context('fork').Process(target=os._exit, args=[int(command == 'false')]); "
FORK += "p.start(); p.join(); "
BLIND = [
    "Popen(command).wait()",
    "[p.wait() for p in [Popen(command)]]",
    "Popen(command).wait(\n timeout=60,\n)",
    "Popen(command).communicate()",
    "with Popen(command): pass",
    "p = Popen(command)\n    while p.poll() is None: pass",
    "p = Popen(command); p.wait(); assert p.returncode is not None",
    "call(command)",
    "run(command)",
    "assert run(command, stdout=PIPE).stdout == b''",
    "os.system(command)",
    "os.waitpid(os.posix_spawnp(command, [command], os.environ), 0)",
    ASYNC + "await p.wait()",
    ASYNC + "await p.communicate()",
    FORK + "pass",
]
LOOKING = [
    "assert Popen(command).wait() < 9",
    "codes = [p.wait() for p in [Popen(command)]]",
    "p = Popen(command); p.communicate(); assert p.returncode < 9",
    "code = call(command)",
    "assert run(command).returncode < 9",
    "assert run(command, stderr=PIPE).stderr == b''",
    "assert run(command, stdout=PIPE, stderr=subprocess.STDOUT).stdout == b''",
    "code, _ = subprocess.getstatusoutput(command)",
    *(
        f"with contextlib.suppress(CalledProcessError): {call}"
        for call in ("run(command, check=True)", "check_call(command)", "check_output(command)")
    ),
    "code = os.system(command)",
    "_, code = os.waitpid(os.posix_spawnp(command, [command], os.environ), 0)",
    ASYNC + "code = await p.wait()",
    ASYNC + "await p.communicate(); code = p.returncode",
    FORK + "code = p.exitcode",
]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("line", [*BLIND, *LOOKING])
def test_only_a_look_at_a_failure_counts(tmp_path, line):
    (path := tmp_path / "program.py").write_text(PROGRAM.format(line))
    before = os.waitpid, dict(vars(subprocess.Popen))
    for command in ("true", "false"):
        seen = []
        undo = StatusWatcher(seen.append).install()
        try:
            exec(compile(path.read_text(), str(path), "exec"), {"command": command})
        finally:
            undo()
        assert bool(seen) is (command == "false" and line in LOOKING)
    assert (os.waitpid, dict(vars(subprocess.Popen))) == before


def test_the_code_of_a_rank_that_nobody_has_waited_for():
    with subprocess.Popen(["sh", "-c", "read go; exit 2"], stdin=subprocess.PIPE) as process:
        rank = AttachedProcess(*[None] * 6, process.pid)
        assert rank.true_exit_code() is None
        process.stdin.close()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert rank.true_exit_code() == 2
        rank.forget()
