import os
from pathlib import Path

import pytest
from support.ci_projects import case, python, report, write

from everyrank._tools.ci import junit
from everyrank._tools.ci.triage import triage

# Without our plugin, which would say what the XML does not.
ALONE = {"PYTEST_ADDOPTS": ""}
ZOO = """
import itertools, unittest, pytest
attempts = itertools.count()

@pytest.mark.flaky(reruns=3)
def test_third_time(): assert next(attempts) == 2

@pytest.mark.flaky(reruns=2)
def test_never(): raise KeyError(1)

@pytest.fixture
def leaky():
    yield
    raise OSError("leak")

def test_twice(leaky): assert 1 == 2
def test_only_teardown(leaky): pass
def test_skip(): pytest.skip("no")

@pytest.mark.xfail
def test_xfail(): assert 0

class TestOuter:
    class TestInner:
        @pytest.mark.parametrize("text", ["a::b/c.py", "x[1]", "é\\n<&>"])
        def test_odd(self, text): pass
"""


@pytest.mark.skipif(pytest.version_tuple < (8, 2), reason="there the XML hides a rerun that passed")
def test_what_real_pytest_and_rerunfailures_write(tmp_path):
    skipped = "import pytest; pytest.importorskip('no_such_module')"
    write(tmp_path, {"a.b/test_zoo.py": ZOO, "test_skipped.py": skipped})
    done = python(tmp_path, "-m", "pytest", "-p", "rerunfailures", "-v", "--junitxml=out.xml", **ALONE)
    (run,) = junit.read([tmp_path / "out.xml"])
    assert (run.problem, run.skipped_files) == ("", ("test_skipped",))

    passed = [line.partition(" PASSED")[0] for line in done.stdout.splitlines() if "test_odd" in line]
    assert len(passed) == 3
    assert all(run.results[junit.junit_id(test)].passed for test in passed)

    found = triage([run])
    assert {
        one.test.partition("::")[2]: (one.kind, one.cause and one.cause.headline, one.why)
        for one in found.failures
    } == {
        "test_third_time": ("flaky", None, "passed on attempt 3"),
        "test_never": ("new", "KeyError: 1", ""),
        "test_twice": ("new", "assert 1 == 2", ""),
        "test_only_teardown": ("new", "OSError: leak", ""),
    }
    assert (found.passed, found.skipped) == (3, 2)


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("def test_a(): pass\ndef test_b(): raise KeyboardInterrupt\ndef test_c(): pass", "stopped early"),
        ("import no_such_module", "errors in collection"),
        ("", "holds no tests"),
    ],
)
def test_a_real_run_that_did_not_finish_blocks_even_if_the_base_did_the_same(tmp_path, source, problem):
    write(tmp_path, {"test_a.py": source})
    python(tmp_path, "-m", "pytest", "--junitxml=out.xml", **ALONE)
    runs = junit.read([tmp_path / "out.xml"])
    assert problem in runs[0].problem
    assert triage(runs, base=runs).blocks


SKIP = '<testcase classname="test_m" name="t"><skipped message="no"/></testcase>'
SKIPPED_FILE = '<testcase classname="a" name="b"><skipped message="collection skipped"/></testcase>'


@pytest.mark.parametrize(
    ("cases", "more", "attempts", "outcome"),
    [
        ([case("t")] * 3, {"header": 'tests="1"'}, 3, "passed"),
        ([case("t"), case("t"), SKIPPED_FILE], {"header": 'tests="2"'}, 2, "passed"),
        ([case("t"), SKIP], {"header": 'tests="1"'}, 2, "skipped"),
        ([case("t"), case("t", "E")], {"header": 'tests="1"'}, 2, "failed"),
        ([case("t"), case("t")], {"header": 'tests="2"'}, 1, "passed"),
        ([case("t"), case("t")], {}, 1, "passed"),
        ([case("t"), case("t")], {"header": 'tests="1"', "reruns": "{}"}, 1, "passed"),
        ([case("t"), SKIP], {"header": 'tests="2"'}, 1, "passed"),
        ([SKIP, case("t")], {"header": 'tests="2"'}, 1, "passed"),
        ([case("t", "E"), case("t")], {"header": 'tests="1"'}, 1, "failed"),
        ([case("t", "E"), case("t")], {"reruns": '{"test_m.py::t": 1}'}, 2, "failed"),
        ([case("t", "E"), case("t")], {"passed": '["test_m.py::t"]', "header": 'failures="1"'}, 1, "passed"),
        ([case("t")], {"reruns": '{"test_m.py::t": 2}'}, 3, "passed"),
        ([case("t", "contains 1 failed subtest")], {}, 1, "failed"),
    ],
)
def test_several_testcases_of_one_test(tmp_path, cases, more, attempts, outcome):
    (run,) = junit.read([report(tmp_path / "a.xml", *cases, **more)])
    result = run.results["test_m::t"]
    found = "passed" if result.passed else "failed" if result.causes else "skipped"
    assert (run.problem, result.attempts, found) == ("", attempts, outcome)


@pytest.mark.parametrize(
    "said", [{"reruns": "[1]"}, {"reruns": '{"a": "b"}'}, {"passed": "{"}, {"passed": "1"}]
)
def test_a_damaged_property_is_named(tmp_path, said):
    (run,) = junit.read([report(tmp_path / "a.xml", case("t"), **said)])
    assert "has a damaged everyrank." in run.problem


@pytest.mark.parametrize(
    ("name", "job"),
    [
        ("test_m", ""),
        ("test_m-20261227072249", ""),
        ("unittest.case._SubTest-20261227072249", ""),
        ("pytest 2026-12-27T07:22:49.67+01:00", ""),
        ("py312_20261227-0722", "py312"),
        ("py312-1798356169", "py312"),
        ("torch-2.14.0.dev20261227", "torch-2.14.0.dev20261227"),
    ],
)
def test_a_class_or_a_time_in_a_suites_name_is_no_job(tmp_path, name, job):
    other = '<testcase classname="other" name="t"/>'
    assert junit.read([report(tmp_path / "a.xml", case("t"), other, name=name)])[0].job == job


def test_what_xmlrunner_writes(tmp_path):
    def written(second):
        text = f"""<testsuite name="test_m.T-202612270722{second}" tests="2" failures="1" errors="1">
            <testcase classname="test_m.T" name="test_wording">
              <failure type="AssertionError" message="No space left on device was not said"/></testcase>
            <testcase classname="test_m.T" name="test_disk">
              <error type="OSError" message="[Errno 28] No space left on device"/></testcase></testsuite>"""
        return junit.read([write(tmp_path, {"a.xml": text}) / "a.xml"])

    assert [one.kind for one in triage(written(10)).failures] == ["infrastructure", "new"]
    assert [one.kind for one in triage(written(11), written(10)).failures] == ["infrastructure", "broken"]


LAUGHS = '<!DOCTYPE a [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;">]><testsuite name="&b;"/>'
OUTSIDE = '<!DOCTYPE a [<!ENTITY a SYSTEM "secret.txt">]><testsuite>&a;</testsuite>'


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "is empty"),
        (" \n", "is empty"),
        (LAUGHS, "entities"),
        (OUTSIDE, "entities"),
        ("<html><body>502</body></html>", "not JUnit XML"),
        ('{"tests": 3}', "is not well-formed XML"),
        (f"<!DOCTYPE a><testsuite>{case('a')}</testsuite>", "declares a DTD"),
        ("<testsuite/>", "holds no tests"),
        ("\0" * 100, "not well-formed"),
        ('<?xml version="1.0" encoding="klingon"?><testsuite/>', "encoding"),
        ("<testsuites/>", "holds no tests"),
        (f'<testsuite failures="1">{case("a")}</testsuite>', "lists none"),
        (f'<testsuite errors="1" failures="1">{case("a")}</testsuite>', "lists none"),
        (f'<testsuite errors="1">{case("a")}</testsuite>', "lists none"),
        (f"<testsuite>{case('a')}<error>boom</error></testsuite>", "belongs to no test"),
        ("<testsuite>" * 5000 + "</testsuite>" * 5000, "nested too deeply"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_file_is_named_and_never_a_pass(tmp_path, text, problem):
    (tmp_path / "bad.xml").write_text(text)
    report(tmp_path / "good.xml", case("a"))
    found = triage(junit.read([tmp_path]))
    assert found.blocks
    assert "bad.xml" in found.gaps[0].message
    assert problem in found.gaps[0].message


UNCOLLECTED = case("a", "collection failure", tag="error")


@pytest.mark.parametrize(
    ("cases", "said", "problem", "tests"),
    [
        ([case("a"), '<testcase time="1"/>'], {}, "stopped early", ["test_m::a"]),
        (
            ['<testcase classname="pytest" name="internal"><error/></testcase>'],
            {},
            "stopped early",
            ["pytest::internal"],
        ),
        (["<testcase><error/></testcase>"], {}, "", ["(no name)"]),
        ([UNCOLLECTED], {}, "errors in collection", ["test_m::a"]),
        ([UNCOLLECTED, case("b")], {"status": "1"}, "", ["test_m::a", "test_m::b"]),
        ([], {"status": "0"}, "", []),
        (['<testcase classname="p.m" name="a"/>'], {"prefix": "p"}, "", ["m::a"]),
        (['<testcase classname=".m" name="a"/>'], {}, "", [".m::a"]),
    ],
)
def test_whether_a_run_is_complete(tmp_path, cases, said, problem, tests):
    (run,) = junit.read([report(tmp_path / "a.xml", *cases, **said)])
    assert (problem in run.problem, bool(run.problem), list(run.results)) == (True, bool(problem), tests)


def test_other_properties_and_odd_times_are_passed_over(tmp_path):
    properties = '<property name="status" value="2"/><property/><property name="everyrank.split"/>'
    cases = "".join(f'<testcase name="{time}" time="{time}"/>' for time in ("-1", "inf", "nan", "0.5"))
    write(tmp_path, {"a.XML": f"<testsuite><properties>{properties}</properties>{cases}</testsuite>"})
    write(tmp_path, {"folder.xml/log.txt": "no XML"})
    (run,) = junit.read([tmp_path])
    assert (run.problem, run.split) == ("", "")
    assert [result.seconds for result in run.results.values()] == [0, 0, 0, 0.5]


def test_a_failed_subtest_gives_the_cause(tmp_path):
    failures = '<failure message="MemoryError"/><failure message="contains 1 failed subtest"/>'
    path = report(tmp_path / "a.xml", f'<testcase name="t">{failures}</testcase>', case("u"))
    assert [cause.headline for cause in junit.read([path])[0].results["t"].causes] == ["MemoryError"]


def test_ids_are_escaped_as_pytest_does():
    assert junit.junit_id("a/b.py::t[\x07\ufffe]") == "a.b::t[#x07#xFFFE]"


def test_a_file_cut_anywhere_is_cut_short(tmp_path):
    whole = report(tmp_path / "a.xml", case("é"), case("b", "assert 0", "a < b")).read_bytes()
    for length in range(1, len(whole)):
        (tmp_path / "a.xml").write_bytes(whole[:length])
        assert "is cut short" in junit.read([tmp_path / "a.xml"])[0].problem


def test_the_limit_holds_for_a_pipe_too(tmp_path, monkeypatch):
    data = report(tmp_path / "a.xml", case("a")).read_bytes()
    monkeypatch.setattr(junit, "MAX_BYTES", len(data))
    assert junit.read([tmp_path / "a.xml"])[0].problem == ""
    reader, writer = os.pipe()
    with open(reader):
        os.write(writer, data + b" ")
        os.close(writer)
        assert "is larger than" in junit.read([Path(f"/dev/fd/{reader}")])[0].problem


def test_oversized_absent_and_no_files(tmp_path):
    with (tmp_path / "large.xml").open("wb") as file:
        file.truncate(junit.MAX_BYTES + 1)
    (tmp_path / "none").mkdir()
    large, absent, none = junit.read(tmp_path / name for name in ("large.xml", "absent.xml", "none"))
    assert "larger than 256 MiB" in large.problem
    assert "cannot be read" in absent.problem
    assert "no .xml file" in none.problem


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("utf-8", "latin-1").encode("latin-1"),
        lambda text: ("\n" + text.replace("><", ">\r\n  <")).encode(),
        lambda text: text.replace("<testsuites>", "").replace("</testsuites>", "").encode(),
        lambda text: text.replace("<testsuites>", '<testsuites xmlns="urn:x">').encode(),
        lambda text: text.replace('"0.5"', '"soon"').encode(),
    ],
)
def test_other_spellings_of_the_same_file(tmp_path, change):
    path = report(tmp_path / "a.xml", case("é"), case("b", "KeyError: 1"))
    path.write_bytes(change(path.read_text(encoding="utf-8")))
    (run,) = junit.read([path, tmp_path])
    assert {test: result.passed for test, result in run.results.items()} == {
        "test_m::é": True,
        "test_m::b": False,
    }
