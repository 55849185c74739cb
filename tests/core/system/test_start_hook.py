"""The start-up hook, in real interpreters."""

import ast
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from everyrank._core.system import start_hook

OLD_PYTHONS = sorted((Path.home() / ".pyenv/versions").glob("[23].[0-9].*/bin/python"))


@pytest.mark.parametrize(("flags", "runs"), [([], True), (["-I"], False), (["-E"], False)])
def test_the_variable_obeys_the_flags_and_may_be_empty(tmp_path, flags, runs):
    venv.create(tmp_path / "env", symlinks=True)
    packages = next(tmp_path.glob("env/lib/python*/site-packages"))
    (packages / "everyrank.pth").symlink_to(Path(start_hook.FOLDER, "everyrank.pth"))
    (tmp_path / "show.py").write_text("import sys; print(sys.path)")

    def path(**variables):
        command = [tmp_path / "env/bin/python", *flags, tmp_path / "show.py"]
        return subprocess.check_output(command, env=variables, text=True)

    assert ("/the/hook" in path(EVERYRANK_START_HOOK="/the/hook")) is runs
    assert path(EVERYRANK_START_HOOK="") == path()


@pytest.mark.parametrize("own", [None, "print('own')", "import missing"])
@pytest.mark.parametrize("python", [sys.executable, *OLD_PYTHONS], ids=str)
def test_any_python_starts_as_it_would_without_the_hook(tmp_path, python, own):
    if own:
        (tmp_path / "sitecustomize.py").write_text(own)
    plain = {"PYTHONPATH": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    hooked = {**plain, **start_hook.variables(plain), "EVERYRANK_MONITOR": f"gone-{os.getpid()}"}
    without, with_hook = (
        subprocess.run([python, "-c", "import sys; print(sys.path)"], env=variables, capture_output=True)
        for variables in (plain, hooked)
    )
    assert (with_hook.stdout, with_hook.stderr) == (without.stdout, without.stderr)


def test_it_has_no_syntax_that_an_old_python_lacks():
    tree = ast.parse(Path(start_hook.FOLDER, "sitecustomize.py").read_text())
    assert not any(isinstance(node, ast.JoinedStr | ast.AnnAssign | ast.NamedExpr) for node in ast.walk(tree))
    assert not any(
        getattr(node, "annotation", None) or getattr(node, "returns", None) for node in ast.walk(tree)
    )
