"""Times every interface from its command to its verdict, beside the same work with no everyrank.

wide.py [WORD ...] runs the rows that hold one of the words. Run it on a quiet machine.
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
MARKED, UNMARKED = "pytest -q suite.py::test_marked", "pytest -q suite.py::test_unmarked"
TORCHRUN = "python -m torch.distributed.run --standalone --nproc-per-node 2"
PLAIN = "-p no:everyrank -W ignore"


def tests(interface, command, count, size):
    title = f"{interface}: {count:,} DDP tests on {size} ranks"
    return title, f"COUNT={count} SIZE={size} {command}", f"python bare.py {size} {count} 1"


def script(name, size):
    title, run = f"`run`: {name} on {size} ranks", f"{name}.py out"
    return title, f"everyrank run -n {size} {run}", f"python bare.py '{size} {run}'"


def compare(name):
    floor = f"python bare.py '1 {name}.py' '2 {name}.py'"
    return f"`compare`: {name}", f"everyrank compare -n 2 {name}.py", floor


def resume(name):
    floor = f"python bare.py '2 {name}.py out' '2 {name}.py again 4' '2 {name}.py again'"
    return f"`resume`: {name}", f"everyrank resume -n 2 {name}.py {{dir}}", floor


ROWS = [
    *(tests("Marker", MARKED, count, size) for count, size in ((10, 2), (100, 2), (10, 8), (10, 32))),
    (
        "Marker, `pool`: 2,000 DDP tests",
        f"COUNT=2000 {MARKED} --ranks-engine pool",
        "python bare.py 2 1 2000",
    ),
    (
        "Marker, `thread`: 10 DDP tests on 32 ranks",
        f"SIZE=32 {MARKED} --ranks-engine thread",
        "python bare.py 32 10 1",
    ),
    ("2,000 unmarked tests", f"COUNT=2000 {UNMARKED}", f"COUNT=2000 {UNMARKED} {PLAIN}"),
    tests("`run()`", "python suite.py", 10, 2),
    tests("unittest", "python -m unittest suite", 10, 2),
    *(script("toy", size) for size in (2, 8, 32)),
    script("trainer", 2),
    (
        "`run`: toy on 2 virtual GPUs",
        "everyrank run -n 2 --virtual-gpus 2 toy.py",
        "python bare.py '2 toy.py'",
    ),
    ("`exec`: toy under torchrun", f"everyrank exec -- {TORCHRUN} toy.py", f"{TORCHRUN} toy.py"),
    compare("toy"),
    compare("trainer"),
    resume("toy"),
    resume("trainer"),
    ("`fit`: toy on 2 ranks", "everyrank fit -n 2 toy.py", "python bare.py '2 toy.py'"),
    (
        "`conform`: one operation",
        "everyrank conform --ranks 2 --only 'all_reduce plain'",
        "python bare.py 2 1 1",
    ),
    (
        "`ci plan`: 2,000 tests",
        "COUNT=2000 everyrank ci plan suite.py::test_marked",
        f"COUNT=2000 {MARKED} --collect-only {PLAIN}",
    ),
    (
        "`ci triage`: 2,000 results",
        "everyrank ci triage results.xml",
        "python -c 'import xml.etree.ElementTree as x; x.parse(\"results.xml\")'",
    ),
]


def seconds(command):
    """On the wall, and of CPU. None if it fails."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(shutil.copytree(HERE / "wide_inputs", name, dirs_exist_ok=True))
        for part in ("out", "again"):
            (folder / part).mkdir()
        (folder / "pyproject.toml").touch()
        cases = "".join(f'<testcase classname="suite" name="test_{n}" time="1"/>' for n in range(2000))
        (folder / "results.xml").write_text(f'<testsuite tests="2000">{cases}</testsuite>')
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(HERE),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_ADDOPTS": "" if PLAIN in command else "-p everyrank",
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "COUNT": "10",
            "SIZE": "2",
        }
        began, used = time.perf_counter(), _cpu()
        done = subprocess.run(
            command, shell=True, cwd=folder, env=environment, capture_output=True, text=True
        )
        if done.returncode:
            print(f"{command}\n{(done.stdout + done.stderr)[-1500:]}", file=sys.stderr)
            return None
        return time.perf_counter() - began, _cpu() - used


def _cpu():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


if __name__ == "__main__":
    print("| | everyrank | Floor | Ratio | Ratio of CPU time |\n|---|--:|--:|--:|--:|")
    for title, command, bare in ROWS:
        if any(word in title for word in sys.argv[1:] or [""]):
            ours, floor = seconds(command), seconds(bare)
            cells = ["fails", "", "", ""]
            if ours and floor:
                cells = [f"{ours[0]:.2f} s", f"{floor[0]:.2f} s"]
                cells += [f"{mine / theirs:.2f}" for mine, theirs in zip(ours, floor, strict=True)]
            print(f"| {title} | {' | '.join(cells)} |", flush=True)
