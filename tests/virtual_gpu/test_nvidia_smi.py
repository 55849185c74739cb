"""``nvidia-smi``, asked as trainers ask it."""

import os
import subprocess
import sys

import pytest

from everyrank._core.model.virtual_hardware import VirtualHardware

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="virtual GPUs need Linux")


def ask(arguments):
    from everyrank._virtual_gpu import child_environment

    environment = os.environ | child_environment(VirtualHardware(2, 1 << 30, "h100"))
    done = subprocess.run(
        f"nvidia-smi {arguments}", shell=True, env=environment, capture_output=True, text=True
    )
    return done.returncode, (done.stdout + done.stderr).splitlines()


def test_a_listed_gpu_can_be_asked_for_by_its_uuid():
    _, (first, second) = ask("--list-gpus")
    assert first.startswith("GPU 0: everyrank virtual H100 (UUID: GPU-")
    assert ask(f"-i {second.split()[-1][:-1]} --query-gpu=index --format=csv,noheader") == (0, ["1"])


@pytest.mark.parametrize(
    ("arguments", "lines"),
    [
        ("--query-gpu=count,name --format=csv,noheader", ["2, everyrank virtual H100"] * 2),
        (
            "--query-gpu=compute_cap,memory.total --id=1 --format=csv",
            ["compute_cap, memory.total [MiB]", "9.0, 1024 MiB"],
        ),
        ("--query-gpu=memory.free,fan.speed --format=csv,nounits,noheader -i 0", ["1024, [N/A]"]),
        ("--query-compute-apps=pid --format=csv,noheader", []),
    ],
)
def test_queries(arguments, lines):
    assert ask(arguments) == (0, lines)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("", 0, "1, everyrank virtual H100, 0 MiB, 1024 MiB"),
        ("-i 2", 6, "No devices were found"),
        ("--query-gpu=colour", 2, '"colour" is not a valid field'),
        ("topo -m", 2, "topo -m cannot run on a virtual GPU"),
    ],
)
def test_the_last_line(arguments, status, words):
    code, lines = ask(arguments)
    assert code == status and words in lines[-1]
