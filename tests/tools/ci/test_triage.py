import json

import pytest
from markdown_it import MarkdownIt
from support.ci_projects import case, report

from everyrank._front.cli.main import main

BUG = "KeyError: 1"
RETRIED = '{"test_m.py::retried": 1}'
PORT = "OSError: [Errno 98] Address already in use"


@pytest.fixture
def triage(capsys):
    def run(*arguments):
        status = main(["ci", "triage", "--json", *map(str, arguments)])
        document = json.loads(capsys.readouterr().out)
        assert status == (0 if document["ok"] else 1) == bool(document["new"] or document["missing"])
        groups = (group for kind in ("new", "flaky", "infrastructure") for group in document[kind])
        document["why"] = [test["why"] for group in groups for test in group["tests"]]
        document["kinds"] = {
            f"{test['job']} {test['test'].partition('::')[2]}".strip(): kind
            for kind in ("new", "broken", "flaky", "infrastructure")
            for group in document[kind]
            for test in group["tests"]
        }
        return document

    return run


def test_each_kind_and_only_new_ones_block(tmp_path, triage):
    base = report(tmp_path / "base.xml", case("old", BUG), case("fresh"), case("unlucky", PORT))
    excused = [case("old", BUG), case("retried"), case("retried"), case("port", PORT), case("fine")]
    found = triage(report(tmp_path / "a.xml", *excused, reruns=RETRIED), "--base", base)
    assert found["ok"]
    assert found["kinds"] == {"old": "broken", "retried": "flaky", "port": "infrastructure"}

    both = [case("both", PORT), case("both", BUG, tag="error")]
    found = triage(
        report(tmp_path / "a.xml", case("fresh", BUG), case("unlucky", BUG), *both), "--base", base
    )
    assert not found["ok"]
    assert found["kinds"] == {"fresh": "new", "unlucky": "new", "both": "new"}
    assert len(found["new"]) == 1, "one cause is one group"


def test_one_job_excuses_nothing_in_another(tmp_path, triage):
    report(tmp_path / "base/a.xml", case("t", BUG), job="old")
    report(tmp_path / "base/b.xml", case("t"), job="new")
    for job, failure in (("old", BUG), ("new", BUG), ("third", None)):
        report(tmp_path / f"now/{job}.xml", case("t", failure), job=job)
    found = triage(
        tmp_path / "now", "--base", tmp_path / "base", "--history", tmp_path / "h", "--commit", "a"
    )
    assert found["kinds"] == {"old t": "broken", "new t": "new"}


def test_a_pass_in_another_file_counts_only_if_that_is_a_rerun(tmp_path, triage):
    first = report(tmp_path / "first.xml", case("t", BUG), case("u"))
    other_version = report(tmp_path / "other.xml", case("t"), case("u"))
    assert triage(first, other_version, "--history", tmp_path / "h", "--commit", "a")["kinds"] == {"t": "new"}
    assert triage(first, report(tmp_path / "last-failed.xml", case("t")))["kinds"] == {"t": "flaky"}
    named = [
        report(tmp_path / f"{at}.xml", case("t", one), name="py312") for at, one in enumerate([BUG, None])
    ]
    assert triage(*named)["kinds"] == {"py312 t": "flaky"}


@pytest.mark.parametrize(
    ("hour", "again", "kind"),
    [(12, "t", "flaky"), (10, "t", "new"), (12, "tv", "new"), (12, "tu", "flaky")],
    ids=["later", "earlier", "also a test that passed", "all failures"],
)
def test_a_file_without_a_job_is_a_rerun_only_of_earlier_failures(tmp_path, triage, hour, again, kind):
    first = case("t", BUG), case("u", BUG), case("v")
    report(tmp_path / "a.xml", *first, header='timestamp="2026-01-01T11:00:00"')
    report(tmp_path / "b.xml", *map(case, again), header=f'timestamp="2026-01-01T{hour}:00:00"')
    assert triage(tmp_path)["kinds"]["t"] == kind


def test_a_rerun_excuses_only_the_run_that_it_repeats(tmp_path, triage):
    failed, passed = report(tmp_path / "a.xml", case("t", BUG)), report(tmp_path / "b.xml", case("t"))
    assert triage(failed, passed)["why"] == ["passed in another file, which may be another environment"]
    report(tmp_path / "c.xml", case("t", BUG), case("u"))
    assert triage(tmp_path)["kinds"] == {"t": "new"}


def test_which_base_excuses(tmp_path, triage):
    change = report(tmp_path / "a.xml", case("t", BUG), job="j")
    assert triage(change, "--base", report(tmp_path / "b.xml", case("t", BUG)))["kinds"] == {"j t": "broken"}
    base = [report(tmp_path / f"{at}.xml", case("t", one), job="j") for at, one in enumerate([BUG, None])]
    assert triage(change, "--base", *base)["kinds"] == {"j t": "new"}


def test_what_the_history_learns_and_what_it_excuses(tmp_path, triage):
    def on(commit, *files, **said):
        paths = [report(tmp_path / f"{at}.xml", *cases, job="j", **said) for at, cases in enumerate(files)]
        found = triage(*paths, "--history", tmp_path / "new/folder/h", "--commit", commit)
        return list(zip(found["kinds"].values(), found["why"], strict=True))

    # A fault of the machine is no flip, and a skip is no pass.
    assert on("a", [case("port", PORT)], [case("port")]) == [("infrastructure", "passed on a rerun")]
    on("a", [case("skipped", "no", tag="skipped")])
    on("a", [case("skipped", BUG)])
    assert on("b", [case("port", BUG), case("skipped", BUG)]) == [("new", "")] * 2

    on("c", [case("t", BUG)], [case("t")])
    on("d", [case("t", "IndexError")], [case("t")])
    assert on("d", [case("t", "TypeError")]) == [("flaky", "also passed on this commit")]
    assert on("e", [case("t", BUG), case("t", PORT)]) == [("flaky", "both passed and failed on c")]
    assert on("e", [case("t", BUG), case("t", "NameError")]) == [
        ("new", "was flaky before, but not in this way")
    ]

    # One run that used up its reruns is enough.
    on("f", [case("retried")], reruns=RETRIED)
    report(tmp_path / "used.xml", case("retried", BUG), job="j", reruns=RETRIED)
    once = report(tmp_path / "once.xml", case("retried", BUG), job="j")
    found = triage(once, tmp_path / "used.xml", "--history", tmp_path / "new/folder/h", "--commit", "g")
    assert found["kinds"] == {"j retried": "new"}


@pytest.mark.parametrize(("gone", "end"), [(5, "test_m::4."), (7, "test_m::4 and 2 more.")])
def test_tests_that_only_the_base_has_are_named(tmp_path, triage, gone, end):
    base = report(tmp_path / "base.xml", *(case(str(at)) for at in range(gone)))
    (note,) = triage(report(tmp_path / "a.xml", case("t")), "--base", base)["notes"]
    assert note.startswith("In the base, but not") and note.endswith(end)


def test_complete_results_have_no_gap(tmp_path, triage):
    jobs = [{"name": "j", "shards": [{"tests": ["test_m.py::a", "test_m.py::b"]}]}]
    (tmp_path / "plan").write_text(json.dumps({"version": 1, "jobs": jobs}))

    def missing(*more):
        return [gap["message"] for gap in triage(*more, tmp_path, "--plan", tmp_path / "plan")["missing"]]

    assert "its runner was lost" in missing()[1]
    report(tmp_path / "b.xml", case("b"), job="j", shard="2/2", split="x")
    assert missing() == [
        "Shard 1/2 of job j left no results: its runner was lost, or it never ran.",
        "Job j did not run 1 of its planned tests.",
    ]
    report(tmp_path / "a.xml", case("a"), job="j", shard="1/2", split="x")
    report(tmp_path / "stray.xml", case("a"), job="j", shard="1/2", split="y")
    assert missing() == []
    assert missing(report(tmp_path / "c.xml", case("a"), shard="1/2"))[0].startswith("Shard 2/2 left no")


def test_history(tmp_path, triage):
    def on(commit, *cases, reruns="{}"):
        results = report(tmp_path / "a.xml", *cases, reruns=reruns)
        return triage(results, "--history", tmp_path / "h", "--commit", commit)["kinds"]

    passing = map(case, ("t", "regressed", "unlucky", "retried", "retried"))
    assert on("a", *passing, reruns=RETRIED) == {"retried": "flaky"}
    assert on("a", case("t", "assert 0.91 > 0.95"), case("unlucky", PORT))["t"] == "flaky"
    for _ in range(2):
        assert on("b", case("t", "assert 0.9 > 0.95"), case("regressed", BUG), case("unlucky", BUG)) == {
            "t": "flaky",
            "regressed": "new",
            "unlucky": "new",
        }
    assert on("c", case("t", BUG), case("retried", BUG)) == {"t": "new", "retried": "flaky"}
    assert on("d", case("retried"), case("retried", BUG), reruns=RETRIED) == {"retried": "new"}


def test_a_test_that_ran_on_two_workers_was_not_rerun(tmp_path, triage):
    history = "--history", tmp_path / "h", "--commit"
    found = triage(report(tmp_path / "a.xml", case("t"), case("t"), header='tests="2"'), *history, "a")
    assert (found["kinds"], found["counts"]["passed"]) == ({}, 1)
    for cases in ([case("t", BUG)] * 2, [case("t", BUG), case("t")], [case("t"), case("t", BUG)]):
        assert triage(report(tmp_path / "a.xml", *cases, header='tests="2"'), *history, "b")["kinds"] == {
            "t": "new"
        }


def test_a_base_that_passed_on_a_rerun_is_not_broken(tmp_path, triage):
    history = "--history", tmp_path / "h", "--commit"
    base = report(tmp_path / "base.xml", case("t", "TimeoutError"), case("u", "TimeoutError"), case("v", BUG))
    triage(base, *history, "main")
    triage(report(tmp_path / "again.xml", case("t"), case("u"), case("v", BUG)), *history, "main")
    change = report(tmp_path / "a.xml", case("t", BUG), case("u", "TimeoutError"), case("v", BUG))
    assert triage(change, "--base", base, *history, "change")["kinds"] == {
        "t": "new",
        "u": "flaky",
        "v": "broken",
    }

    # A test that once flipped can still be broken on the base in another way.
    assert triage(change, "--base", change, *history, "later")["kinds"]["t"] == "broken"


@pytest.mark.parametrize(("results", "base"), [(".", "base"), ("now", ".")])
def test_results_and_base_must_not_hold_each_other(tmp_path, capsys, results, base):
    report(tmp_path / "base/a.xml", case("t"), job="j")
    report(tmp_path / "now/a.xml", case("t", BUG), job="j")
    assert main(["ci", "triage", str(tmp_path / results), "--base", str(tmp_path / base)]) == 2
    assert "a.xml is among both the results and the base" in capsys.readouterr().err


def test_a_bad_base_or_history_is_named_and_excuses_nothing(tmp_path, triage):
    (tmp_path / "base.xml").write_text("<testsuites><testsuite>" + case("t", BUG))
    (tmp_path / "h").write_text("not a database")
    results = report(tmp_path / "a.xml", case("t", BUG))
    found = triage(results, "--base", tmp_path / "base.xml", "--history", tmp_path / "h", "--commit", "a")
    assert found["kinds"] == {"t": "new"}
    assert "base.xml is cut short" in found["notes"][0]
    assert f"{tmp_path / 'h'} cannot be used" in found["notes"][1]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"shard": "1/2", "split": "x"}, "Shard 2/2 of job j left no results"),
        ({"shard": "2/2", "split": "y"}, "collected different tests or read different durations"),
        ({"shard": "2/2", "split": "x", "status": "1"}, "pytest exited with 1"),
        ({"shard": "2/2", "split": "x", "status": "2"}, "was interrupted"),
        ({"shard": "2/2", "split": "x", "unrun": "3"}, "stopped before 3 of its tests"),
    ],
)
def test_missing_results_block(tmp_path, triage, second, message):
    report(tmp_path / "a.xml", case("a"), job="j", shard="1/2", split="x")
    report(tmp_path / "b.xml", case("b"), job="j", **second)
    found = triage(tmp_path)
    assert not found["ok"]
    assert [message in gap["message"] for gap in found["missing"]] == [True]


def test_every_planned_test_must_have_run_in_its_own_job(tmp_path, triage):
    planned = {"j": ["test_m.py::a", "test_m.py::b", "test_s.py::c"], "lost": ["test_m.py::a"]}
    jobs = [{"name": name, "shards": [{"tests": tests}]} for name, tests in planned.items()]
    (tmp_path / "plan").write_text(json.dumps({"version": 1, "jobs": jobs}))
    skipped = '<testcase classname="" name="test_s"><skipped message="collection skipped"/></testcase>'
    results = report(tmp_path / "a.xml", case("a@group"), skipped, job="j")
    found = triage(results, "--plan", tmp_path / "plan")
    assert [gap["tests"] for gap in found["missing"]] == [["test_m.py::b"], ["test_m.py::a"]]
    assert "runner was lost" in found["missing"][1]["message"]
    assert "test_s" in found["notes"][0]

    unnamed = triage(report(tmp_path / "b.xml", case("a"), case("b")), "--plan", tmp_path / "plan")
    assert "b.xml is from this job, run pytest with --ranks-job=j" in unnamed["missing"][0]["message"]

    (tmp_path / "plan").write_text("")
    assert "plan is empty" in triage(results, "--plan", tmp_path / "plan")["missing"][0]["message"]


def test_users_text_stays_text_in_the_summary(tmp_path, capsys):
    odd = "`a`` <img src=x> [b](c) **d** | ::error::e"
    results = report(tmp_path / "a.xml", case(odd, odd, f"```\n# {odd}\n::error::x\n  ```\n{odd}"), name=odd)
    assert main(["ci", "triage", str(results), str(tmp_path / f"_{odd}_")]) == 1
    text = capsys.readouterr().out
    blocks = MarkdownIt("commonmark").parse(text)
    inline = [child for block in blocks for child in block.children or ()]
    assert not {token.type for token in blocks + inline} & {
        "html_inline",
        "html_block",
        "link_open",
        "em_open",
    }
    assert [token.content for token in inline if token.type == "code_inline"] == [odd, f"test_m::{odd}", odd]
    assert sum(block.type == "heading_open" for block in blocks) == 3
    assert not any(line.lstrip().startswith("::") for line in text.splitlines())


def test_a_summary_of_thousands_of_failures_fits_a_job_summary(tmp_path, capsys):
    cases = (case(f"t{at}" + "x" * 500, f"KeyError: {at % 100}", "line\n" * 50) for at in range(2000))
    assert main(["ci", "triage", str(report(tmp_path / "a.xml", *cases))]) == 1
    text = capsys.readouterr().out
    assert text.startswith("## Failed: 2000 new failures")
    assert len(text.encode()) < 2**20 / 4
