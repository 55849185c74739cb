"""Runs the programs beside this file, each set in a process of its own, since virtual GPUs stay for good."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from support.project import Project

import everyrank
from everyrank import _virtual_gpu as virtual_gpu
from everyrank._core.model.virtual_hardware import VirtualHardware


@pytest.fixture(scope="module", autouse=True)
def built():
    virtual_gpu.build.ensure_built()


def run_programs(folder, name, **environment):
    shutil.copy(Path(__file__).with_name(name), folder)
    run = Project(folder).pytest(name, "--tb=short", **environment)
    assert run.code == 0, run.output
    return {case.outcome for case in run.cases.values()}


def test_programs_on_virtual_gpus(tmp_path):
    assert run_programs(tmp_path, "programs.py", **virtual_gpu.child_environment(VirtualHardware(2))) == {
        "passed"
    }


def test_programs_on_real_gpus(tmp_path):
    if virtual_gpu.installed() or not torch.cuda.device_count():
        pytest.skip("needs a real GPU")
    assert "passed" in run_programs(tmp_path, "programs.py")


def test_what_only_virtual_gpus_do(tmp_path):
    assert run_programs(tmp_path, "forked_programs.py") == {"passed"}


def test_a_child_gets_the_gpus_and_keeps_its_own_sitecustomize(tmp_path):
    project = Project(
        tmp_path,
        child="""
        import importlib.util, sitecustomize, sys
        assert importlib.util.find_spec("torch") and "torch" not in sys.modules
        import torch.cuda
        print(sitecustomize.OWNER, torch.cuda.device_count(), torch.cuda.mem_get_info()[1])
        """,
    )
    project.write("site/sitecustomize.py", "OWNER = 'user'")
    path = os.pathsep.join([str(tmp_path / "site"), str(Path(everyrank.__file__).parents[1])])
    once = virtual_gpu.child_environment(VirtualHardware(3, 4096), {"PYTHONPATH": path})
    assert virtual_gpu.child_environment(VirtualHardware(3, 4096), once) == once
    assert project.python("child.py", **once).output.split()[-3:] == ["user", "3", "4096"]


def test_the_package_needs_no_torch(tmp_path):
    code = "import sys, everyrank._virtual_gpu as v; v.build.ensure_built(); print('torch' in sys.modules)"
    assert Project(tmp_path).python("-c", code).output == "False\n"


@pytest.mark.parametrize(
    ("count", "memory"), [(0, None), (65, None), ("2", None), (True, None), (2, 0), (2, 1.5)]
)
def test_hardware_that_makes_no_sense(count, memory):
    with pytest.raises(everyrank.UsageError, match="virtual GPU"):
        virtual_gpu.install(count, memory)
