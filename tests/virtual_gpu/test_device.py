"""Runs the programs beside this file, each set in a process of its own, since virtual GPUs stay for good."""

import ast
import os
import shutil
from pathlib import Path

import pytest
import torch
from support.project import Project

import everyrank
from everyrank import _virtual_gpu as virtual_gpu
from everyrank._core.model.virtual_hardware import VirtualHardware

FAILURES = "failed", "error"


@pytest.fixture(scope="module", autouse=True)
def built():
    virtual_gpu.build.ensure_built()


def for_each_function(*files):
    cases = [
        pytest.param(file, node.name, id=node.name)
        for file in files
        for node in ast.parse(Path(__file__).with_name(file).read_text()).body
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test_")
    ]
    return pytest.mark.parametrize(("file", "function"), cases)


@pytest.fixture(scope="module")
def runs():
    return {}


@pytest.fixture
def outcomes(request, runs, tmp_path, file, function):
    """Those of one function's cases. One process runs all the functions that this session has selected."""

    def of(**environment):
        test = request.function
        if test not in runs:
            selected = [item for item in request.session.items if getattr(item, "function", None) is test]
            names = ["{file}::{function}".format(**item.callspec.params) for item in selected]
            for name in {item.callspec.params["file"] for item in selected}:
                shutil.copy(Path(__file__).with_name(name), tmp_path)
            runs[test] = Project(tmp_path).pytest(*names, "--tb=short", **environment)
        cases = {name: case for name, case in runs[test].cases.items() if name.partition("[")[0] == function}
        assert cases, runs[test].output
        if failures := [f"{name}\n{case.text}" for name, case in cases.items() if case.outcome in FAILURES]:
            pytest.fail("\n\n".join(failures), pytrace=False)
        if all(case.outcome == "skipped" for case in cases.values()):
            pytest.skip(next(iter(cases.values())).message)
        return {case.outcome for case in cases.values()}

    return of


@for_each_function("programs.py", "kernel_programs.py")
def test_programs_on_virtual_gpus(outcomes):
    assert outcomes(**virtual_gpu.child_environment(VirtualHardware(2))) == {"passed"}


@for_each_function("programs.py", "kernel_programs.py")
def test_programs_on_real_gpus(outcomes):
    if virtual_gpu.installed() or not torch.cuda.device_count():
        pytest.skip("needs a real GPU")
    assert "passed" in outcomes()


@for_each_function("forked_programs.py")
def test_what_only_virtual_gpus_do(outcomes):
    assert outcomes() == {"passed"}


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
    with pytest.raises(everyrank.UsageError, match="virtual_gpu"):
        virtual_gpu.install(count, memory)
