"""Reads JUnit XML. What is wrong with a file is part of what is read, so it is never taken for a pass."""

from __future__ import annotations

import codecs
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import cast
from xml.etree.ElementTree import Element, ParseError
from xml.parsers.expat import errors as expat

import junitparser
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import fromstring
from junitparser.junitparser import FinalResult

from everyrank._core.model.variables import GPU_PROPERTIES
from everyrank._tools.ci.causes import Cause, cause_of

MAX_BYTES = 256 * 2**20
PROPERTY = "everyrank."
"""The prefix of what our plugin says about a run in its suite's properties."""

_CUT_SHORT = {
    expat.codes[message]
    for message in (
        expat.XML_ERROR_NO_ELEMENTS,
        expat.XML_ERROR_UNCLOSED_TOKEN,
        expat.XML_ERROR_PARTIAL_CHAR,
        expat.XML_ERROR_UNCLOSED_CDATA_SECTION,
    )
}
_TAGS = {"testsuites", "testsuite", "testcase", "failure", "error", "skipped"}
_NOT_XML = re.compile("[^\t\n\r\x20-\x7e\x80-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_TIMESTAMP = re.compile(
    r"[-_. ]?(?<!\d)(?:20\d\d-?\d\d-?\d\d[-T_ ]?\d\d(?:[-:]?\d\d){1,2}|1\d{9})"
    r"(?:\.\d+)?(?:Z|[-+]\d\d:?\d\d)?(?!\d)"
)
_SUBTESTS_FAILED = re.compile(r"contains \d+ failed subtests?")
_STOPS = {
    "2": "was interrupted",
    "3": "had an internal error",
    "4": "was used wrongly",
    "5": "found no tests",
}


@dataclass
class JUnitResult:
    """What one run says about one test."""

    attempts: int = 1
    """Above 1 only where earlier attempts failed."""
    causes: list[Cause] = field(default_factory=list)
    skipped: bool = False
    seconds: float = 0.0
    gpus: str = ""
    """`virtual` or `shared`, if it had those."""

    @property
    def passed(self) -> bool:
        return not self.causes and not self.skipped


@dataclass(frozen=True, eq=False)
class JUnitRun:
    """One run of pytest."""

    file: str
    job: str = ""
    """Empty when nothing says which environment this was."""
    shard: tuple[int, int] | None = None
    split: str = ""
    """A digest of how the tests were divided, which all shards of a job must share."""
    started: float = 0.0
    results: dict[str, JUnitResult] = field(default_factory=dict)
    skipped_files: tuple[str, ...] = ()
    problem: str = ""
    """Why results may be missing from it."""


class _Unreadable(Exception):
    pass


def junit_id(nodeid: str) -> str:
    """The name under which pytest writes a test to JUnit XML: ``tests.test_a.TestB::test_c[1]``."""
    path, _, rest = nodeid.partition("::")
    names, bracket, parameters = rest.partition("[")
    *classes, name = [path.replace("/", ".").removesuffix(".py"), *filter(None, names.split("::"))]
    name = _NOT_XML.sub(lambda found: f"#x{ord(found[0]):02X}", name + bracket + parameters)
    return f"{'.'.join(classes)}::{name}".removeprefix("::")


def read(paths: Iterable[Path]) -> list[JUnitRun]:
    """The runs in these files and folders, oldest first."""
    runs: list[JUnitRun] = []
    seen = set()
    for path in paths:
        files = sorted(_xml_files(path)) if path.is_dir() else [path]
        if not files:
            runs.append(JUnitRun(str(path), problem="holds no .xml file"))
        for file in files:
            if (real := os.path.realpath(file)) not in seen:
                seen.add(real)
                runs += _read_file(file)
    return sorted(runs, key=lambda run: run.started)


def _xml_files(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if path.suffix.lower() == ".xml" and not path.is_dir())


def _read_file(path: Path) -> list[JUnitRun]:
    try:
        root = _parse(path)
        if root.tag not in ("testsuites", "testsuite"):
            raise _Unreadable(f"is not JUnit XML: it starts with <{root.tag[:40]}>, not <testsuites>")
        suites = list(junitparser.JUnitXml.fromroot(cast(junitparser.Element, root)))
        runs = [_run(str(path), suite) for suite in suites]
        # Every failure in the file must be one that was read, whatever shape another tool gave it.
        failures = sum(1 for tag in ("failure", "error") for _ in root.iter(tag))
        if failures > sum(len(_failures(case)) for suite in suites for case in suite):
            raise _Unreadable("has a <failure> or an <error> that belongs to no test")
    except _Unreadable as error:
        return [JUnitRun(str(path), problem=str(error))]
    except RecursionError:
        return [JUnitRun(str(path), problem="is nested too deeply to be JUnit XML")]
    return runs or [JUnitRun(str(path), problem="holds no tests")]


def _parse(path: Path) -> Element:
    try:
        with path.open("rb") as file:
            data = b"" if (large := path.stat().st_size > MAX_BYTES) else file.read(MAX_BYTES + 1)
    except OSError as error:
        raise _Unreadable(f"cannot be read: {error.strerror}") from None
    if large or len(data) > MAX_BYTES:
        raise _Unreadable(f"is larger than {MAX_BYTES >> 20} MiB: use more shards, or junit_logging = no")
    try:
        # A tool that converts a file to UTF-16 leaves its declaration saying UTF-8.
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = (data.decode("utf-16") if wide else data.removeprefix(codecs.BOM_UTF8)).strip()
        if not text:
            raise _Unreadable("is empty")
        root: Element = fromstring(text, forbid_dtd=True)
    except DefusedXmlException:
        raise _Unreadable("declares a DTD or entities, which JUnit XML never needs") from None
    except ParseError as error:
        fault = "is cut short" if error.code in _CUT_SHORT else "is not well-formed XML"
        raise _Unreadable(f"{fault} ({error})") from None
    except (LookupError, ValueError) as error:
        raise _Unreadable(f"is not in an encoding that can be read ({error})") from None
    for element in root.iter():
        if element.tag not in _TAGS and (plain := element.tag.rpartition("}")[2].lower()) in _TAGS:
            element.tag = plain
        if element.tag == "testsuite":
            # Asked for a number that the header lacks, junitparser would count all of them anew.
            element.attrib = dict.fromkeys(("tests", "failures", "errors"), "0") | element.attrib
    return root


def _run(file: str, suite: junitparser.TestSuite) -> JUnitRun:
    said = {
        one.name.removeprefix(PROPERTY): one.value or ""
        for one in suite.properties()  # type: ignore[no-untyped-call]
        if (one.name or "").startswith(PROPERTY)
    }
    cases: dict[str, list[junitparser.TestCase]] = {}
    skipped_files = []
    interrupted = False
    uncollected = set()
    prefix = said.get("prefix", "")
    for case in suite:
        messages = [entry.message for entry in case.result]
        if not case.name and not messages:
            interrupted = True  # pytest names a testcase only when the test has ended.
            continue
        classname = (case.classname or "").removeprefix(prefix).removeprefix("." if prefix else "")
        test = f"{classname}::{case.name or '(no name)'}".removeprefix("::")
        if messages == ["collection skipped"]:
            skipped_files.append(test.replace("::", "."))
            continue
        if "collection failure" in messages:
            uncollected.add(test)
        interrupted |= test == "pytest::internal"
        cases.setdefault(test, []).append(case)
    results = _results(cases, said, _number(suite, "tests") - len(skipped_files))

    status = said.get("status", "0")
    problem = ""
    if uncollected and uncollected == results.keys():
        problem = "is from a run that stopped at errors in collection, so no test ran"
    elif interrupted or status not in ("0", "1"):
        problem = f"is from a run in which pytest {_STOPS.get(status, 'stopped early')}"
    elif said.get("unrun", "0") != "0":
        problem = f"is from a run that stopped before {said['unrun']} of its tests"
    elif not results and "status" not in said:
        problem = "holds no tests"
    elif status == "1" and not any(result.causes for result in results.values()):
        problem = "shows no failure, but pytest exited with 1: see the job's log (a coverage limit?)"
    elif _number(suite, "failures") + _number(suite, "errors") and not any(map(_failures, suite)):
        problem = "counts failures in its header, but lists none"
    shard = re.fullmatch(r"([1-9]\d{0,3})/([1-9]\d{0,3})", said.get("shard", ""))
    return JUnitRun(
        file,
        said.get("job") or _job(suite),
        (int(shard[1]), int(shard[2])) if shard else None,
        said.get("split", ""),
        _time(suite.timestamp),
        results,
        tuple(skipped_files),
        problem,
    )


def _job(suite: junitparser.TestSuite) -> str:
    """The suite's name, if it can be an environment's. unittest's writers put a class and the time there."""
    name = _TIMESTAMP.sub("", suite.name or "")
    is_class = name.startswith("unittest.") or any(case.classname == name for case in suite)
    return "" if is_class or name == "pytest" else name


def _results(
    cases: Mapping[str, Sequence[junitparser.TestCase]], said: Mapping[str, str], counted: float
) -> dict[str, JUnitResult]:
    """A test has several testcases after a rerun, after a failure and an error, and under ``--dist each``.

    So a failure in any of them stands, unless our plugin saw the test pass. `counted` is the header's number.
    """
    try:
        reruns = {junit_id(test): int(count) for test, count in json.loads(said.get("reruns", "{}")).items()}
        passed = set(map(junit_id, json.loads(said.get("passed", "[]"))))
    except (AttributeError, OverflowError, TypeError, ValueError):
        raise _Unreadable(f"has a damaged {PROPERTY}reruns or {PROPERTY}passed property") from None
    if "reruns" not in said:
        # pytest-rerunfailures leaves an empty testcase for each failed attempt. It looks like a pass, but
        # the header does not count it.
        empty = {test: sum(not case.result for case in some[:-1]) for test, some in cases.items()}
        if 0 < counted <= sum(map(len, cases.values())) - sum(empty.values()):
            reruns = empty
    results = {}
    for test, some in cases.items():
        result = results[test] = JUnitResult(1 + reruns.get(test, 0), seconds=_number(some[-1], "time"))
        result.gpus = next(filter(None, map(_kind_of_gpus, some)), "")
        if test not in passed:
            result.causes = [cause for case in some for cause in _causes(case)]
            result.skipped = (
                any(case.is_skipped for case in some)
                and sum(not case.result for case in some) < result.attempts
            )
    return results


def _kind_of_gpus(case: junitparser.TestCase) -> str:
    properties = case.child(junitparser.Properties)  # type: ignore[no-untyped-call]
    names = [one.name for one in properties or ()]
    return next((kind for kind, name in GPU_PROPERTIES.items() if name in names), "")


def _failures(case: junitparser.TestCase) -> list[FinalResult]:
    return [entry for entry in case.result if not isinstance(entry, junitparser.Skipped)]


def _causes(case: junitparser.TestCase) -> list[Cause]:
    failures = _failures(case)
    # After failed subtests pytest fails their test too, with a message that names no cause.
    telling = [entry for entry in failures if not _SUBTESTS_FAILED.fullmatch(entry.message or "")]
    return [cause_of(one.message or "", one.text or "", one.type or "") for one in telling or failures]


def _number(element: junitparser.Element, name: str) -> float:
    try:
        number = float(getattr(element, name) or 0)
    except ValueError:
        return 0.0
    return number if math.isfinite(number) and number > 0 else 0.0


def _time(stamp: str | None) -> float:
    try:
        return datetime.fromisoformat(stamp or "").timestamp()
    except (ValueError, OverflowError, OSError):
        return 0.0
