"""`everyrank conform`."""

import json
import re
from pathlib import Path

import pytest

from everyrank import RankFailedError
from everyrank._front.api.conformance import target_of
from everyrank._front.cli.main import main
from everyrank._tools.conform.cases import Case, Grade, Graded
from everyrank._tools.conform.documents import ConformanceRun, as_markdown

FLAWED = ["conform", "--backend", "flawed", "--import", "tools.conform.flawed_backend", "--ranks", "2"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def test_a_fault_sets_the_status_and_is_in_every_output_with_a_script_that_repeats_it(monkeypatch, capsys):
    monkeypatch.setenv("FLAW", "narrow-arithmetic")
    only = ["--only", "all_reduce float64|int32 sum", "--only", "broadcast strided"]
    assert main([*FLAWED, *only, "--json", "out.json", "--markdown", "out.md"]) == 1

    printed = capsys.readouterr().out
    assert re.search(r"^operation +f64 +i32 +none\n.*\nall_reduce +WRONG +ok$", printed, re.MULTILINE)
    assert "\nwrong: all_reduce float64\n" in printed
    assert "5 cases: 4 supported, 0 unsupported, 0 hung, 0 crashed, 1 wrong" in printed
    assert "| `all_reduce` | **WRONG** | ok |  |" in Path("out.md").read_text()
    document = json.loads(Path("out.json").read_text())
    assert (document["version"], document["gaps"]) == (1, ["wrong: all_reduce float64"])
    (script,) = (case["script"] for case in document["cases"] if "script" in case)

    with pytest.raises(RankFailedError, match="is wrong in"):
        exec(script, {})
    monkeypatch.delenv("FLAW")
    exec(script, {})


def test_a_clean_error_leaves_the_status_zero(monkeypatch, capsys):
    monkeypatch.setenv("FLAW", "no-all-reduce")
    assert main([*FLAWED, "--only", "all_reduce int8 sum"]) == 0
    assert "unsupported: all_reduce\n" in capsys.readouterr().out


def test_a_terminal_gets_a_progress_bar(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert main([*FLAWED, "--only", "all_reduce int8"]) == 0
    assert "7/7" in capsys.readouterr().err


def test_the_engine_is_in_the_script(monkeypatch, capsys):
    monkeypatch.setenv("FLAW", "ignored-op")
    assert main([*FLAWED, "--engine", "spawn", "--only", "all_reduce int8 max"]) == 1
    assert "engine='spawn', imports=['tools.conform.flawed_backend'])" in capsys.readouterr().out


def test_list_runs_nothing(capsys):
    assert main(["conform", "--list", "--only", "all_reduce int8 bor", "--backend", "nccl"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"all_reduce int8 bor sync world plain ranks{size}" for size in (2, 3, 4)
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--backend", "glue"], "Unknown backend 'glue'"),
        (["--backend", "nccl", "--ranks", "63"], "cuda"),
        (["--only", "allreduce"], "Did you mean 'all_reduce'"),
        (["--json", "nowhere/out.json"], "Cannot write"),
        (["--json", "out", "--markdown", "out"], "the same file"),
        (["--timeout", "nan"], "--timeout must be a positive number"),
        (["--import", "no_such_module"], "Cannot import"),
        (["--engine", "pool"], "Leave out the pool engine"),
        (["--ranks", "64"], "from 1 to 63"),
    ],
)
def test_a_mistake_is_named_and_no_file_is_touched(capsys, arguments, message):
    Path("kept.md").write_text("kept")
    assert main(["conform", "--markdown", "kept.md", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert Path("kept.md").read_text() == "kept"


def test_a_backends_words_stay_text_in_markdown():
    result = Graded(Case("barrier", 2), Grade.UNSUPPORTED, "a | b `c` <img src=x>\n# d")
    page = as_markdown(
        ConformanceRun(target_of(2, 20, [], backend="gloo"), [2], "2", "<b>*x*", [result], 1.0)
    )
    assert r"(\<b\>\*x\*)" in page
    assert r"| `unsupported: barrier` | 1 | `a \| b 'c' <img src=x> # d` |" in page
