"""Runs the programs in stacks/, which use other projects' libraries on virtual GPUs."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support.project import Project

from everyrank import _virtual_gpu as virtual_gpu
from everyrank._core.model.virtual_hardware import VirtualHardware

LIBRARIES = Path(sys.prefix, "stacks")
needs_libraries = pytest.mark.skipif(not LIBRARIES.exists(), reason="needs `make stacks`")


def run_programs(folder, name, hardware, *path):
    virtual_gpu.build.ensure_built()
    shutil.copy(Path(__file__).with_name("stacks") / name, folder)
    environ = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path))}
    run = Project(folder).pytest(name, "--tb=short", **virtual_gpu.child_environment(hardware, environ))
    allowed = {"passed"} if torch.__version__ >= "2.13" else {"passed", "skipped"}
    assert run.code == 0 and {"passed"} <= {case.outcome for case in run.cases.values()} <= allowed, (
        run.output
    )


@needs_libraries
def test_triton(tmp_path):
    run_programs(tmp_path, "triton_programs.py", VirtualHardware(2), LIBRARIES)


def test_inductor(tmp_path):
    run_programs(tmp_path, "inductor_programs.py", VirtualHardware(2, compiler="inductor"))


@needs_libraries
def test_libraries(tmp_path):
    run_programs(tmp_path, "library_programs.py", VirtualHardware(2), LIBRARIES)


def test_torchs_interface(tmp_path):
    run_programs(tmp_path, "interface_programs.py", VirtualHardware(1))
