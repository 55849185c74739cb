"""The build, with a script for a compiler and small files for sources."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.project import wait_for

from everyrank import UsageError
from everyrank._front.cli.main import main
from everyrank._tools.ci import steps as steps_of_ci
from everyrank._tools.ci.config import RunnerConfig
from everyrank._virtual_gpu import build, cache

COMPILER = """#!/bin/sh
for word; do case $word in *.cpp) source=$word;; esac; target=$word; done
basename "${source:-link}" >> "$(dirname "$0")/log"
echo half > "$target"
[ -z "$source" ] || . "$source"
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="virtual GPUs need Linux")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Its sources are shell scripts, which the compiler runs."""
    (tmp_path / "compiler").write_text(COMPILER)
    (tmp_path / "compiler").chmod(0o755)
    (tmp_path / "a.cpp").write_text('#include "outer.h"\n')
    (tmp_path / "outer.h").write_text('#include "inner.h"\n')
    (tmp_path / "inner.h").touch()
    (tmp_path / "b.cpp").touch()
    monkeypatch.setattr(build, "_SOURCES", tmp_path)
    monkeypatch.setenv("CXX", str(tmp_path / "compiler"))
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path / "a cache"))
    return tmp_path


def steps(folder):
    done = sorted((folder / "log").read_text().split())
    (folder / "log").write_text("")
    return done


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_source_that_another_includes_is_compiled_with_that(folder):
    (folder / "b.cpp").write_text('#include "a.cpp"\n')
    library = build.ensure_built()
    assert steps(folder) == ["b.cpp", "link"]
    (folder / "inner.h").write_text("// changed")
    assert build.ensure_built() != library


def test_only_what_changed_is_compiled(folder):
    lines = []
    library = build.ensure_built(lines.append)
    assert library.is_relative_to(folder / "a cache") and steps(folder) == ["a.cpp", "b.cpp", "link"]
    assert lines[0].startswith("building the virtual GPUs") and lines[-1] == "compiled 2 of 2 files"
    assert build.ensure_built(pytest.fail) == library and steps(folder) == []
    (folder / "inner.h").write_text("// changed")
    assert build.ensure_built() != library and steps(folder) == ["a.cpp", "link"]


def test_a_source_that_changes_during_the_build_leaves_nothing_under_its_old_name(folder):
    (folder / "b.cpp").write_text(f"echo '// changed' > '{folder}/inner.h'")
    library = build.ensure_built()
    assert steps(folder) == ["a.cpp", "a.cpp", "b.cpp", "link", "link"]
    assert build.ensure_built(pytest.fail) == library and len(list(library.parent.glob("*o"))) == 3


def test_another_compiler_builds_anew(folder, monkeypatch):
    library = build.ensure_built()
    monkeypatch.setenv("CXX", f"{folder / 'compiler'} -flag")
    assert build.ensure_built().parent != library.parent


def test_a_cache_holds_where_the_compiler_was_installed_at_another_time(folder):
    library = build.ensure_built()
    os.utime(folder / "compiler", (1, 1))
    assert build.ensure_built(pytest.fail) == library


def test_the_key_for_ci_follows_the_sources_and_not_the_caches_place(folder, monkeypatch, capsys):
    def key():
        assert main(["ci", "build-key"]) == 0
        return capsys.readouterr().out

    first = key()
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(folder / "elsewhere"))
    assert key() == first and not (folder / "log").exists()
    (folder / "inner.h").write_text("// changed")
    assert key() != first
    kept = steps_of_ci.build_folder(RunnerConfig(env={cache.CACHE_VARIABLE: str(folder / "elsewhere")}))
    assert build.ensure_built().is_relative_to(kept)


def test_builds_at_once_compile_once(folder):
    (folder / "b.cpp").write_text("sleep 0.2")
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: build.ensure_built(), range(4)))) == 1
    assert steps(folder) == ["a.cpp", "b.cpp", "link"]


def test_a_failure_shows_the_error_and_is_not_cached(folder, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})
    (folder / "b.cpp").write_text("echo note; echo 'error: no such type'; exit 1")
    for _ in range(2):
        with pytest.raises(UsageError, match=r"did not compile.*\nerror: no such type\nThe command was"):
            build.ensure_built()
    assert sorted(path.suffix for path in (folder / "a cache").rglob("*.*")) == [".o"]


def test_an_interrupt_leaves_no_compiler_and_no_half_of_a_file(folder, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    pid = folder / "pid"
    (folder / "b.cpp").write_text(f"echo $$ > '{pid}'; sleep 600")

    def interrupt(line):
        if line.startswith("compiled"):
            assert wait_for(lambda: pid.exists() and pid.read_text())
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build.ensure_built(interrupt)
    assert not is_alive(int(pid.read_text()))
    assert [path.name[:2] for path in (folder / "a cache").rglob("*.*")] == ["a-"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_compilers_end_with_the_builder(folder, number):
    pid = folder / "pid"
    (folder / "b.cpp").write_text(f"sleep 600 & echo $! > '{pid}'; wait")
    code = (
        "import pathlib; from everyrank._virtual_gpu import cache\n"
        "cache.make({pathlib.Path('b.o'): ['./compiler', './b.cpp']})"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=folder) as builder:
        assert wait_for(lambda: pid.exists() and pid.read_text())
        started = psutil.Process(builder.pid).children(recursive=True)
        builder.send_signal(number)
    assert int(pid.read_text()) in [process.pid for process in started]
    assert wait_for(lambda: not any(is_alive(process.pid) for process in started))
    assert [path.name for path in folder.glob("b.*")] == ["b.cpp"]


def test_a_slow_compiler_does_not_hold_up_the_next(folder, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    os.mkfifo(folder / "meeting")
    (folder / "a.cpp").write_text(f"timeout 60 cat '{folder}/meeting'")
    (folder / "c.cpp").write_text(f"timeout 60 tee '{folder}/meeting'")
    assert build.ensure_built().exists()


@pytest.mark.parametrize(
    "damage", [lambda whole: b"", lambda whole: whole[:-1], lambda whole: b"x" + whole[1:]]
)
def test_what_is_damaged_is_made_again(folder, damage):
    library = build.ensure_built()
    whole = library.read_bytes()
    steps(folder)
    for path in (library, *library.parent.glob("a-*.o")):
        path.write_bytes(damage(path.read_bytes()))
    assert build.ensure_built().read_bytes() == whole and steps(folder) == ["a.cpp", "link"]


@pytest.mark.parametrize("pattern", ["*", "*/*.so", "*/a-*.o"])
@pytest.mark.parametrize("mode", [0o775, 0o757])
def test_what_others_can_write_is_refused(folder, pattern, mode):
    library = build.ensure_built()
    (path,) = library.parents[1].glob(pattern)
    path.chmod(mode)
    if path.suffix == ".o":
        library.unlink()
    with pytest.raises(UsageError, match=f"Another user could have written {path} .*mode {mode:o}"):
        build.ensure_built()


def test_what_another_user_owns_is_refused(folder, monkeypatch):
    library = build.ensure_built()
    if os.geteuid() == 0:
        os.chown(library, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(UsageError, match="Another user could have written"):
        build.ensure_built()


def test_an_open_umask_does_not_spoil_the_cache(folder):
    before = os.umask(0)
    try:
        assert build.ensure_built() == build.ensure_built(pytest.fail)
    finally:
        os.umask(before)


@pytest.mark.parametrize(
    ("variables", "phrase"),
    [
        ({"CXX": "", "PATH": ""}, r"no C\+\+ compiler was found"),
        ({"CXX": "no-such-compiler"}, "CXX names 'no-such-compiler', which was not found"),
        ({cache.CACHE_VARIABLE: __file__}, f"cannot be written .* Set {cache.CACHE_VARIABLE}"),
    ],
)
def test_what_is_missing_is_named(folder, monkeypatch, variables, phrase):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=phrase):
        build.ensure_built()
