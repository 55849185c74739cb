"""What a workflow does, whichever service runs it: its commands, its folders, and how it is written down."""

from __future__ import annotations

import posixpath
import re
import shlex
import sys
from collections.abc import Iterable
from typing import Any

import yaml

from everyrank._tools.ci.config import Config, RunnerConfig
from everyrank._tools.ci.plan import PlannedJob

FOLDER = ".everyrank-ci"
RESULTS = f"{FOLDER}/results"
TRACES = f"{FOLDER}/traces"
BASE = f"{FOLDER}/base"
HISTORY = f"{FOLDER}/history"
REPORT = f"{FOLDER}/report"
SUMMARY = f"{REPORT}/summary.md"
BUILD_KEY = f"{FOLDER}/build-key"
_PLAN = f"{REPORT}/plan.json"

KEEP_AS_BASE = f"rm -rf {BASE}\ncp -R {RESULTS} {BASE}"


def script(words: Iterable[str]) -> str:
    return " \\\n  ".join(filter(None, words))


def in_repository(config: Config, path: str) -> str:
    return posixpath.normpath(posixpath.join(config.directory, path))


def test_command(config: Config, job: PlannedJob, shard: str) -> str:
    """`shard` is the shell's expression for the shard's number."""
    # With "=", pytest cannot mistake a value for a path to test while it looks for its rootdir.
    words = [
        f"{job.runner.interpreter} -m pytest",
        f'--ranks-job={job.name} --ranks-shard="{shard}/{len(job.shards)}"',
        "--ranks-require",
        f'--junitxml="{RESULTS}/{job.name}-{shard}.xml"',
    ]
    if job.runner.virtual_gpus:
        words.append(f"--ranks-virtual-gpus={job.runner.virtual_gpus}")
    if job.runner.shared_gpus:
        words.append(f"--ranks-shared-gpus={job.runner.shared_gpus}")
    if job.distributed:
        words.append(f"--ranks-hash-seeds=2 --ranks-trace={TRACES}")
        if job.runner.default_device != "cpu":
            words.append(f"--ranks-device={job.runner.default_device}")
        if job.backend:
            words.append(f"--ranks-backend={job.backend}")
    return script([*words, shlex.join(config.args)])


def build_key_command(runner: RunnerConfig) -> str:
    return f"mkdir -p {FOLDER}\n{runner.interpreter} -m everyrank ci build-key > {BUILD_KEY}"


def build_folder(runner: RunnerConfig) -> str:
    return f"{runner.env.get('EVERYRANK_CACHE_DIR', '~/.cache/everyrank')}/virtual-gpu"


def plan_command(config: Config, runner: RunnerConfig) -> str:
    plan = shlex.join(["-m", "everyrank", "ci", "plan", "--json", *config.args])
    return f"mkdir -p {RESULTS} {BASE} {HISTORY} {REPORT}\n{runner.interpreter} {plan} > {_PLAN}"


def triage_command(runner: RunnerConfig, commit: str, *copies: str) -> str:
    """Needs a shell with ``pipefail``, which both services' bash has."""
    return script(
        [
            f"{runner.interpreter} -m everyrank ci triage {RESULTS}",
            f"--plan {_PLAN} --base {BASE}",
            f'--history {HISTORY}/history.sqlite --commit "{commit}"',
            f"--store-durations {REPORT}/durations.json",
            " ".join(["| tee -a", SUMMARY, *copies]),
        ]
    )


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # PyYAML quotes what YAML 1.1 would read as another type. GitHub reads 1.2, with 1e3 and 0o7.
        style = "|" if "\n" in text else "'" if re.fullmatch(r"[-+.]?\d\S*|[yYnN]", text) else None
        if re.search("[\x85\u2028\u2029]", text):
            style = '"'  # Line breaks in 1.1 only.
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(service: str, document: dict[str, Any]) -> str:
    header = f"# Written by `everyrank ci workflow {service}`. To change it, edit [tool.everyrank.ci].\n"
    return header + yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=sys.maxsize)
