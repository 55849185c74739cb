"""Which variables an import depends on."""

import importlib
import os
import sys
import textwrap
from contextlib import closing
from types import SimpleNamespace

import pytest

from everyrank._core.model.variables import RANK_VARIABLES
from everyrank._core.system import environment_reads
from everyrank._core.system.environment_reads import Read, Watcher

LIBRARY = """
    import os
    KEPT = dict(os.environ)
    def settings():
        return {name.lower(): value for name, value in os.environ.items()}
"""


@pytest.fixture
def reads_of(tmp_path, monkeypatch):
    installed = tmp_path / "site-packages"
    installed.mkdir()
    for folder in (tmp_path, installed):
        monkeypatch.syspath_prepend(folder)
    # Our own tests are no part of the project under watch.
    monkeypatch.setattr(
        environment_reads,
        "sys",
        SimpleNamespace(_getframe=sys._getframe, modules=(modules := {"watched": None, "library": None})),
    )

    def reads_of(source, library=LIBRARY):
        (tmp_path / "watched.py").write_text("import copy, os, library\n" + textwrap.dedent(source))
        (installed / "library.py").write_text(textwrap.dedent(library))
        importlib.invalidate_caches()
        with closing(Watcher(RANK_VARIABLES)) as watcher:
            for name in ("library", "watched"):
                spec = importlib.util.find_spec(name)
                modules[name] = importlib.util.module_from_spec(spec)
                monkeypatch.setitem(sys.modules, name, modules[name])
                spec.loader.exec_module(modules[name])
        return watcher.reads()

    return reads_of


@pytest.mark.parametrize(
    "taking",
    [
        "os.environ.copy()",
        "dict(os.environ)",
        "{**os.environ}",
        "os.environ | {}",
        "dict(os.environ.items())",
        "{name: os.environ[name] for name in os.environ}",
        "copy.copy(os.environ)",
        "copy.deepcopy(os.environ)",
    ],
)
def test_a_copy_counts_as_a_read_of_the_names_that_the_code_has(reads_of, taking):
    source = f"ENV = {taking}\ndef rank():\n    return ENV.get('LOCAL_RANK')"
    assert reads_of(source) == [Read("watched", "LOCAL_RANK", inferred=True)]
    assert type(os.environ) is type(os.environb) is os._Environ


@pytest.mark.parametrize(
    "source",
    ["os.getenv('RANK')", "'RANK' in os.environ", "os.getenvb(b'RANK')", "os.path.expandvars('$RANK')"],
)
def test_direct_reads(reads_of, source):
    assert reads_of(source) == [Read("watched", "RANK")]


@pytest.mark.parametrize(
    "source",
    [
        "ENV = os.environ.copy()\nWORLD_SIZE = 2",
        "ENV = os.environ.copy()\ndef rank():\n    return os.environ['RANK'], os.getenv('RANK')",
        "ENV = {**os.environ, 'WORLD_SIZE': '1'}\nENV['RANK'] = '0'",
        "ENV = os.environ.copy()\nclass Place:\n    rank: int = 0",
        "os.environ.pop('RANK', None)",
        # The library's copy is not the project's.
        "NAMES = ['RANK']",
    ],
)
def test_what_depends_on_no_rank(reads_of, source):
    assert reads_of(source) == []


def test_a_library_that_reads_its_own_copy(reads_of):
    found = reads_of("", LIBRARY + "    SIZE = KEPT.get('WORLD_SIZE')")
    assert found == [Read("library", "WORLD_SIZE", inferred=True)]


def test_a_library_that_fills_the_fields_of_a_class(reads_of):
    found = reads_of("class Settings:\n    local_rank: int = 0\nVALUES = library.settings()")
    assert found == [Read("watched", "LOCAL_RANK", inferred=True, plain=False)]


def test_a_name_that_is_only_mentioned_is_no_plain_read(reads_of):
    found = reads_of("NAMES = [name for name in os.environ if 'RANK' in name]")
    assert found == [Read("watched", "RANK", inferred=True, plain=False)]
