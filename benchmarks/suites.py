"""Runs a suite with and without --ranks-fast-spawn, and compares verdicts and times test by test.

    python benchmarks/suites.py --sample 12 --fast 200 -- PYTEST-ARGUMENTS

Both runs take the same seeded sample. With --fast, more tests then run with the flag alone, and those of them
that fail or get a finding run without it too. The exit status is 1 if a verdict differs, or a test that passes
without the flag gets a finding.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COLUMNS = (
    *("Suite", "Tests with the flag", "Compared", "Verdicts that differ", "Findings on passing tests"),
    *("On the fast path", "Timed", "Median before (s)", "Median after (s)", "Median speed-up"),
    *("Whole run before (s)", "Whole run after (s)"),
)


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--name", help="the suite's name in the table")
    parser.add_argument("--sample", type=int, default=12, help="how many tests run both ways")
    parser.add_argument("--fast", type=int, default=0, help="how many tests run with the flag")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder for results; runs without the flag are reused")
    parser.add_argument("--baseline-only", action="store_true", help="record the run without the flag")
    parser.add_argument("--no-header", action="store_true")
    parser.add_argument("arguments", nargs="+", metavar="PYTEST-ARGUMENTS")
    return parser.parse_args()


def pytest(options, label, *, fast, sample=0, only=None):
    """Returns what the recorder wrote, and the run's wall time."""
    output, orders, log = (options.keep / f"{label}.{suffix}" for suffix in ("json", "orders", "log"))
    question = json.dumps({"seed": options.seed, "sample": sample, "only": only, "output": str(output)})
    key = [question, options.arguments]
    if not fast and output.exists() and (kept := json.loads(output.read_text())).get("key") == key:
        return kept
    orders.write_text(question)
    output.unlink(missing_ok=True)
    path = filter(None, (os.environ.get("PYTHONPATH"), str(Path(__file__).resolve().parent / "foreign")))
    loopback = {name: "lo" for name in ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME") if sys.platform == "linux"}
    command = [sys.executable, "-m", "pytest", "-p", "recorder", f"--recorder-orders={orders}"]
    command += ["-p", "no:cacheprovider", "-p", "no:randomly", *["--ranks-fast-spawn"] * fast]
    began = time.perf_counter()
    with log.open("w") as written:
        status = subprocess.call(
            [*command, *options.arguments],
            env={**loopback, **os.environ, "PYTHONPATH": os.pathsep.join(path)},
            stdout=written,
            stderr=written,
        )
    if status not in (0, 1) or not output.exists():
        sys.exit(f"pytest ended with status {status}:\n{log.read_text()[-3000:]}")
    run = {**json.loads(output.read_text()), "wall": time.perf_counter() - began, "key": key}
    output.write_text(json.dumps(run))
    return run


def verdict(test):
    return test["verdict"], test["subtests"]


def suspect(test):
    return test["findings"] or "failed" in (test["verdict"], *(outcome for _, outcome in test["subtests"]))


def timing(before, after):
    """Of the tests that start processes: the flag does nothing for the others."""
    pairs = [(test["seconds"], after[name]["seconds"]) for name, test in before.items() if test["processes"]]
    if not pairs:
        return 0, "", "", ""
    slow, quick = (statistics.median(column) for column in zip(*pairs, strict=True))
    return len(pairs), f"{slow:.1f}", f"{quick:.2f}", f"{statistics.median(a / b for a, b in pairs):.1f}x"


def compare(options):
    before = pytest(options, "before", fast=False, sample=options.sample)
    if options.baseline_only:
        return 0
    after = pytest(options, "after", fast=True, sample=options.sample)
    runs = [after["tests"]]
    if options.fast > options.sample:
        runs.append(
            pytest(options, "more", fast=True, only=after["order"][options.sample : options.fast])["tests"]
        )
    fast = {name: test for run in runs for name, test in run.items()}
    plain = dict(before["tests"])
    if doubted := sorted(name for name, test in fast.items() if suspect(test) and name not in plain):
        plain |= pytest(options, "doubted", fast=False, only=doubted)["tests"]

    differing = [name for name in plain if name not in fast or verdict(fast[name]) != verdict(plain[name])]
    alarms = [name for name in plain if fast.get(name, {}).get("findings") and not suspect(plain[name])]
    starting = [test for test in fast.values() if test["processes"]]
    row = (
        *(options.name or " ".join(options.arguments), len(fast), len(plain), len(differing), len(alarms)),
        f"{sum(not test['slow'] for test in starting)} of {len(starting)}",
        *timing(before["tests"], fast),
        *(f"{run['wall']:.0f}" for run in (before, after)),
    )
    for line in (row,) if options.no_header else (COLUMNS, ["---"] * len(COLUMNS), row):
        print(f"| {' | '.join(map(str, line))} |", flush=True)
    for name in differing:
        now = verdict(fast[name]) if name in fast else "did not run"
        print(f"{name}: {verdict(plain[name])} without the flag, {now} with it", file=sys.stderr)
    for name in alarms:
        print(f"{name}:", *fast[name]["findings"], sep="\n", file=sys.stderr)
    return int(bool(differing or alarms))


def main():
    options = parse()
    with tempfile.TemporaryDirectory() as scratch:
        options.keep = (options.keep or Path(scratch)).resolve()
        options.keep.mkdir(parents=True, exist_ok=True)
        return compare(options)


if __name__ == "__main__":
    sys.exit(main())
