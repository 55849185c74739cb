import os
import re
import subprocess
import sys

import pytest
from support.platforms import write_vendor

from everyrank._core.compat import declarations
from everyrank._front.cli import doctor
from everyrank._front.cli.main import main

VENDOR = """
def register(name, create):
    import torch.distributed as dist
    dist.Backend.register_backend(name, create, devices=["cpu"])

def alone(store, rank, size, timeout):
    import torch.distributed as dist
    return dist.ProcessGroupGloo(dist.HashStore(), 0, 1, timeout)

def refuse(*_):
    raise RuntimeError("the fabric is down")

LONELY = Backend("lonely", devices=("cpu",), load=lambda: register("lonely", alone))
DOWN = Backend("down", devices=("cpu",), load=lambda: register("down", refuse))
CRASHY = Device("crashy", backend="gloo", count=lambda: os.kill(os.getpid(), 9))
"""


def test_each_failure_is_explained_and_the_rest_is_still_tried(tmp_path):
    write_vendor(tmp_path, VENDOR, devices=["crashy", "lost"], backends=["lonely", "down"])
    done = subprocess.run(
        [sys.executable, "-m", "everyrank", "doctor", "--timeout", "400"],
        env={**os.environ, "PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    for pattern in (
        r"^torch \d",
        r"private +ok +torch and pytest have the \d+ private names",
        r"cpu +ok",
        r"crashy +FAILED +its probe was killed by SIGKILL",
        r"lost +FAILED.*\n.*could not be loaded from acme:LOST",
        r"gloo +ok +all_reduce on 2 ranks",
        r"down +FAILED.*(\n      .*)+the fabric is down",
        # From torch 2.14 a group asks its backend for its size, and so the mistake shows sooner.
        r"lonely +FAILED.*\n.*(should hold \[3.0, 2.0\], but they hold \[\[1.0, 1.0\], |rank 0 of 1)",
        *(rf"{engine} +ok" for engine in ("fork", "spawn", "pool")),
        r"OMP_NUM_THREADS=1",
        r"^Not working: crashy, lost, down, lonely\.$",
    ):
        assert re.search(pattern, done.stdout, re.MULTILINE), (pattern, done.stdout, done.stderr)
    assert done.returncode == 1


def test_what_is_absent_is_no_failure(built_for, monkeypatch, capsys):
    built_for()
    monkeypatch.setattr(doctor.platform, "device_names", lambda: ["cpu", "cuda"])
    monkeypatch.setattr(doctor.platform, "backend_names", lambda: ["gloo", "nccl"])
    monkeypatch.setattr(doctor, "ENGINES", ["fork"])
    monkeypatch.setattr(doctor, "_private_names", lambda _: doctor.Check("ok", ""))
    monkeypatch.setitem(declarations.TESTED, "pytest", ((6, 0), (7, 4)))
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"pytest +ok +\d+\.\d+ is newer than any version .* \(6.0 to 7.4\)", printed)
    assert re.search(r"cuda +- +torch 2.13.0 was built without CUDA", printed)
    assert re.search(r"nccl +- +needs a device: cuda", printed)


def test_a_private_name_that_is_gone_is_named(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "from everyrank._core.compat.declarations import uses\nuses('torch._C._gone')"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    line = doctor._private_names(400)
    assert line.state == doctor.FAILED
    assert line.explanation.splitlines()[:-1] == ["torch._C._gone"]


def test_a_bad_interface_gets_advice(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-card")
    line = doctor._try(120, backend="gloo", device="cpu")
    assert line.state == doctor.FAILED
    assert line.explanation.endswith("GLOO_SOCKET_IFNAME names no interface that has an address. Unset it.")


@pytest.mark.parametrize("timeout", ["0", "nan"])
def test_a_bad_timeout(timeout, capsys):
    assert main(["doctor", "--timeout", timeout]) == 2
    assert "--timeout must be a positive number" in capsys.readouterr().err


def test_a_torch_that_cannot_be_used_is_a_failure(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_torch", lambda: 1 / 0)
    assert main(["doctor"]) == 1
    assert "torch cannot be used: ZeroDivisionError" in capsys.readouterr().out
