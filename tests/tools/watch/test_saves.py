"""Which changes to the files start a run."""

import os
import sys
from pathlib import Path

import pytest

from everyrank._tools.watch.saves import Saves


@pytest.fixture(params=["events", "polling"])
def saves(request, tmp_path, monkeypatch):
    monkeypatch.setenv("WATCHFILES_FORCE_POLLING", str(request.param == "polling"))
    monkeypatch.setattr(sys, "stdin", None)
    project = tmp_path / ".venv" / "src" / "project"
    for folder in ("old", ".venv/src/editable", ".venv/lib"):
        (project / folder).mkdir(parents=True)
        (project / folder / "a.py").touch()
    monkeypatch.chdir(project)
    return Saves()


def after(saves, *deeds):
    """Does each deed while `saves` waits, one for each time that it looks at the keyboard."""
    left = list(deeds)
    saves._entered = lambda: bool(left) and left.pop(0)() is NotImplemented
    return [os.path.relpath(path) for path in saves.wait()]


def save(name="a.py"):
    return lambda: Path(name).write_text("x = 1")


def test_a_renamed_folder_and_a_save_inside_it(saves):
    assert after(saves, int, lambda: os.rename("old", "new")) == ["new/a.py", "old/a.py"]
    assert after(saves, save("new/a.py")) == ["new/a.py"]


def test_a_name_that_is_not_utf8(saves):
    assert after(saves, int, save("\udcff.bin"), int, int, save()) == ["a.py"]
    assert after(saves, save("\udcff.py")) == ["\udcff.py"]


def test_data_counts_only_between_runs(saves):
    save("report.json")()
    assert after(saves, *[int] * 20, save()) == ["a.py"]
    assert after(saves, save("report.json")) == ["report.json"]


def test_of_an_environment_only_the_editable_checkouts_count(saves):
    saves.watch([os.path.abspath(".venv/src/editable")])
    save(".venv/lib/a.py")()
    assert after(saves, save(".venv/src/editable/a.py")) == [".venv/src/editable/a.py"]
