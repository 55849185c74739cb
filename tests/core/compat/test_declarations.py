import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from everyrank._core.compat import declarations


def test_every_declared_name_exists():
    code = "from everyrank._core.compat.declarations import main; main()"
    names = json.loads(subprocess.check_output([sys.executable, "-c", code]).splitlines()[-1])
    assert names["missing"] == []
    assert "torch._C._get_accelerator" in names["found"]


@pytest.mark.parametrize(
    ("name", "exists"),
    [
        ("_pytest.config._prepareconfig", True),
        ("_pytest.config._gone", False),
        ("_pytest.gone.name", False),
        ("pytest.Function._initrequest", True),
        ("pytest.Function._fixtureinfo", True),
        ("pytest.Function._fixtureinfo.gone", False),
        ("pytest.Function._gone", False),
    ],
)
def test_names_of_modules_classes_and_instances(name, exists):
    assert declarations.exists(name) is exists


def test_a_declaration_adds_nothing_to_a_call_and_applies_to_its_versions(monkeypatch):
    monkeypatch.setattr(declarations, "DECLARED", [])
    now = declarations.installed("pytest")
    assert declarations.uses("pytest.a", since=now, until=now)(len) is len
    declarations.uses("pytest.b", since=(99, 0))
    declarations.uses("pytest.c", until=(7, 0))
    declarations.uses("pytest.d", optional=True)
    assert [each.name for each in declarations.DECLARED if declarations._applies(each)] == ["pytest.a"]


def undeclared(source):
    """The private names that a module mentions, less its own and those inside a call of `uses`."""
    tree, touched, known = ast.parse(source), set(), set()
    nodes = list(ast.walk(tree))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    values = {
        node.targets[0].id: node.value
        for node in tree.body
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
    }
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "uses":
            # Its arguments may be built from the module's constants.
            parts = [node, *(values[each.id] for each in ast.walk(node) if getattr(each, "id", "") in values)]
            known.update(re.findall(r"\w+", " ".join(map(ast.unparse, parts))))
        elif isinstance(node, ast.Attribute):
            own = ast.unparse(node.value) == "self" and isinstance(node.ctx, ast.Store)
            (known if own else touched).add(node.attr)
        elif isinstance(node, ast.FunctionDef):
            known.add(node.name)
        elif isinstance(node, ast.Import | ast.ImportFrom) and "everyrank" not in ast.unparse(node):
            touched.update(re.findall(r"\w+", ast.unparse(node)))
        elif isinstance(node, ast.Constant) and node not in docstrings:
            touched.update(
                re.findall(r"\w+", text) if re.fullmatch(r"[\w.]+", text := str(node.value)) else ()
            )
    exempt = r"_everyrank\w*|_pytest|_core|_T|_getframe|_current_frames"
    return {
        name for name in touched - known if re.match(r"_[a-zA-Z]", name) and not re.fullmatch(exempt, name)
    }


@pytest.mark.parametrize(
    "file", sorted(Path(declarations.__file__).parent.glob("*.py")), ids=lambda f: f.stem
)
def test_every_private_name_in_use_is_declared(file):
    assert undeclared(file.read_text()) == set()


def test_an_undeclared_name_is_noticed_in_each_form():
    source = """
from torch._a import _b
@uses("torch._declared")
def f(x):
    return x._c, getattr(x, "_d"), x._declared, x.__class__
"""
    assert undeclared(source) == {"_a", "_b", "_c", "_d"}
