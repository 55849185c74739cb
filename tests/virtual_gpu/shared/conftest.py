import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

LIBRARIES = {
    "DRIVER": ["libcuda.so.1"],
    "RUNTIME": ["libcudart.so.13", "libcuda.so.1"],
    "NVML": ["libnvidia-ml.so.1"],
    "NCCL": ["libnccl.so.2"],
    "CALLER": ["libcaller.so", "libcudart.so.13"],
}


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    """The folder that holds them."""
    if sys.platform != "linux" or not shutil.which("cc") or os.environ.get("EVERYRANK_SHARED_GPUS"):
        pytest.skip("needs Linux, a C compiler, and no shared GPUs yet")
    folder = tmp_path_factory.mktemp("stand_ins")
    source = Path(__file__).with_name("stand_ins.c")
    for part, (name, *needed) in LIBRARIES.items():
        flags = [f"-D{part}", "-shared", "-fPIC", "-Wl,-Bsymbolic", f"-Wl,-soname,{name}", "-ldl", "-pthread"]
        subprocess.run(["cc", source, *needed, *flags, "-o", name], cwd=folder, check=True)
    return folder


@pytest.fixture
def asked(stand_ins, tmp_path, monkeypatch):
    """New processes find the stand-ins. Calling this gives what they have been asked since the last call."""
    log = tmp_path / "asked"
    log.touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stand_ins))
    monkeypatch.setenv("STAND_IN_LOG", str(log))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def asked():
        lines = log.read_text().splitlines()
        log.write_text("")
        return lines

    return asked
