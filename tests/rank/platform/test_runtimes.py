import os
import shutil
import subprocess
import sys

import pytest
from support.platforms import in_new_interpreter

from everyrank._rank.platform import initialised, runtimes

DRIVER = """
static int started;
int cuInit(unsigned flags) { started = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = started; return started ? 0 : 3; }
"""
linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks ranks")


@linux
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_bare_cuinit_is_seen_and_asking_loads_no_driver(tmp_path):
    command = [
        "cc",
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        "-xc",
        "-",
        "-o",
        tmp_path / "libcuda.so.1",
    ]
    subprocess.run(command, input=DRIVER, text=True, check=True, timeout=120)
    in_new_interpreter(
        """
        import ctypes
        from everyrank._rank.platform import initialised

        assert initialised() is None
        assert "libcuda" not in open("/proc/self/maps").read()
        driver = ctypes.CDLL("libcuda.so.1")
        assert initialised() is None
        driver.cuInit(0)
        assert initialised() == "cuda"
        """,
        env={**os.environ, "LD_LIBRARY_PATH": str(tmp_path)},
    )


def test_torchs_own_flag_is_seen(monkeypatch):
    import torch

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert initialised() == "cuda"


@linux
def test_an_open_driver_file_is_seen(built_for, tmp_path, monkeypatch):
    import torch  # noqa: F401

    built_for(hip="6.4")
    monkeypatch.setitem(runtimes._DRIVER_FILES, "rocm", ("hip", str(tmp_path / "kfd")))
    assert initialised() is None
    with open(tmp_path / "kfd", "w"):
        assert initialised() == "rocm"
