"""The whole report. To accept a change, delete the files in snapshots/, run this once, and read the diff."""

import json
from pathlib import Path

import pytest
from support.ci_projects import case, report

from everyrank._front.cli.main import main

RANKED = "Rank 1 of 2 failed: KeyError: 'bias'"


@pytest.mark.parametrize(("name", "flags"), [("triage.md", []), ("triage.json", ["--json"])])
def test_snapshot(tmp_path, monkeypatch, capsys, name, flags):
    monkeypatch.chdir(tmp_path)
    report(
        Path("base/a.xml"),
        case("old", "KeyError: 1"),
        case("changed", "KeyError: 1"),
        case("gone"),
        job="cpu",
    )
    report(Path("earlier.xml"), case("unsteady", "assert 0.91 > 0.95"), job="cpu")
    report(Path("again.xml"), case("unsteady"), job="cpu")
    main(["ci", "triage", "earlier.xml", "again.xml", "--history=h", "--commit=0123456789abcdef"])
    report(
        Path("now/a.xml"),
        *(
            case(f"load[{at}]", f"OSError: no '/tmp/{at}/x.pt'", "def load():\n>   open(path)")
            for at in range(9)
        ),
        case("ranked", RANKED, f"{RANKED}\n  train.py:3 in step\n\nRank 0 was stopped."),
        case("old", "KeyError: 1"),
        case("changed", "TypeError: no"),
        case("unsteady", "assert 0.9 > 0.95"),
        case("retried"),
        case("port", "OSError: [Errno 98] Address already in use"),
        case("fine"),
        case("skipped", "no", tag="skipped"),
        case("test_optional", "collection skipped", tag="skipped"),
        job="cpu",
        shard="1/2",
        reruns='{"test_m.py::retried": 1}',
    )
    jobs = [{"name": "gpu", "shards": [{"tests": ["test_m.py::test_fit"]}]}]
    Path("plan").write_text(json.dumps({"version": 1, "jobs": jobs}))
    capsys.readouterr()
    assert (
        main(["ci", "triage", "now", "--base=base", "--plan=plan", "--history=h", "--commit=b", *flags]) == 1
    )
    text, snapshot = capsys.readouterr().out, Path(__file__).with_name("snapshots") / name
    if not snapshot.exists():
        snapshot.write_text(text, encoding="utf-8")
        pytest.fail(f"Wrote {snapshot}. Read it.")
    assert text == snapshot.read_text(encoding="utf-8")
