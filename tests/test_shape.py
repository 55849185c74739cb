"""What we export. import-linter holds the layers."""

import ast
import inspect
import subprocess
import sys

import pytest

import everyrank


def test_exports():
    assert all(getattr(everyrank, name).__name__ == name for name in everyrank.__all__)
    assert everyrank.__all__ == [
        "Backend",
        "Collective",
        "Compiled",
        "Device",
        "DistributedTestCase",
        "Fault",
        "Finding",
        "FindingWarning",
        "Outcome",
        "Peak",
        "RankCrashedError",
        "RankFailedError",
        "UsageError",
        "World",
        "WorldError",
        "WorldSkipped",
        "WorldTimeoutError",
        "assert_compiles",
        "assert_fits",
        "assert_parity",
        "assert_resumes",
        "assert_same",
        "assert_size_invariant",
        "collectives",
        "current_world",
        "once",
        "record",
        "run",
        "run_script",
    ]


@pytest.mark.parametrize("name", everyrank.__all__)
def test_each_export_and_its_members_have_docstrings(name):
    (definition,) = ast.parse(inspect.getsource(getattr(everyrank, name))).body
    bare = [] if ast.get_docstring(definition) else [name]
    members = definition.body if isinstance(definition, ast.ClassDef) else []
    for member, following in zip(members, [*members[1:], None], strict=False):
        if isinstance(member, ast.FunctionDef) and not ast.get_docstring(member):
            bare.append(member.name)
        elif isinstance(member, ast.AnnAssign) and not isinstance(following, ast.Expr):
            bare.append(member.target.id)
    assert [name for name in bare if not name.startswith("_")] == []


def test_decorators_and_errors_need_no_torch():
    code = (
        "import sys, everyrank as e; e.once, e.WorldError, e.World, e.run; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_once_keeps_the_function_and_goes_below_the_fixture():
    def server(request): ...

    assert everyrank.once(server) is server
    with pytest.raises(everyrank.UsageError, match=r"below @pytest\.fixture"):
        everyrank.once(pytest.fixture(server))
