"""A plan as a CircleCI configuration."""

from __future__ import annotations

import re
from typing import Any

from everyrank._core.model.errors import UsageError
from everyrank._tools.ci import steps
from everyrank._tools.ci.config import Config, RunnerConfig
from everyrank._tools.ci.plan import JobPlan, PlannedJob

_STATUS = f"{steps.FOLDER}/status"
_COMMIT = f"{steps.FOLDER}/commit"
_BASE_COMMIT = f"{steps.FOLDER}/base-commit"
_ARM = re.compile(r"(?<![a-z])(?:arm|aarch64)(?![a-z])", re.IGNORECASE)
_RESOURCE_CLASS = re.compile(r"(small|medium|large|\d?xlarge)\+?(\.gen\d)?|(arm|gpu)\.\S+|\S+/\S+")


def workflow(config: Config, plan: JobPlan) -> str:
    jobs = {job.name: _tests(config, job) for job in plan.jobs}
    last = {"triage": {"requires": [{name: ["success", "failed", "canceled"]} for name in jobs]}}
    document = {
        "version": 2.1,
        "jobs": {**jobs, "triage": _triage(config)},
        "workflows": {"tests": {"jobs": [*jobs, last]}},
    }
    return steps.to_yaml("circleci", document)


def _literal(text: str) -> str:
    """CircleCI reads ``<<`` as the start of a parameter anywhere, also inside the shell's quotes."""
    return text.replace("<<", "\\<<")


def _machine(runner: RunnerConfig) -> dict[str, Any]:
    size = runner.resource_class or runner.label[0]
    if not runner.resource_class:
        if size.startswith("ubuntu-"):
            size = "arm.medium" if any(map(_ARM.search, runner.label)) else "medium"
        elif not _RESOURCE_CLASS.fullmatch(size):
            raise UsageError(
                f"The label {size!r} of runner {runner.name!r} is no resource class of CircleCI. "
                'Give the runner a `resource_class`, such as "large" or "my-namespace/my-machines".'
            )
    executor: dict[str, Any]
    if "/" in size:
        executor = {"machine": True}
    elif size.startswith("gpu."):
        executor = {"machine": {"image": _literal(runner.image) or "linux-cuda-12:default"}}
    else:
        executor = {"docker": [{"image": _literal(runner.image) or f"cimg/python:{runner.python}"}]}
    env = {name: _literal(value) for name, value in runner.env.items()}
    return {**executor, "resource_class": _literal(size), **({"environment": env} if env else {})}


def _run(config: Config, name: str, command: str, **more: str) -> dict[str, Any]:
    folder = {} if config.directory == "." else {"working_directory": config.directory}
    return {"run": {"name": name, **folder, **more, "command": _literal(command)}}


def _set_up(config: Config, runner: RunnerConfig) -> list[Any]:
    return ["checkout", *([_run(config, "Set up", "\n".join(runner.setup))] if runner.setup else [])]


def _keeping_build(config: Config, runner: RunnerConfig, test: dict[str, Any]) -> list[Any]:
    key = f'everyrank-build-{{{{ checksum "{steps.in_repository(config, steps.BUILD_KEY)}" }}}}'
    return [
        _run(config, "Name the build of the virtual GPUs", steps.build_key_command(runner)),
        {"restore_cache": {"key": key}},
        test,
        {"save_cache": {"key": key, "paths": [_literal(steps.build_folder(runner))]}},
    ]


def _tests(config: Config, job: PlannedJob) -> dict[str, Any]:
    folder, results, traces = (
        steps.in_repository(config, path) for path in (steps.FOLDER, steps.RESULTS, steps.TRACES)
    )
    # Steps after a failed one do not run, and the last job needs the results most when tests failed.
    test = "\n".join(
        [
            f"mkdir -p {steps.RESULTS}",
            "shard=$((CIRCLE_NODE_INDEX + 1)) status=0",
            steps.test_command(config, job, "$shard") + " || status=$?",
            f'echo "$status" > {_STATUS}',
        ]
    )
    step = _run(config, "Test", test)
    return {
        **_machine(job.runner),
        "parallelism": len(job.shards),
        "steps": [
            *_set_up(config, job.runner),
            *(_keeping_build(config, job.runner, step) if job.builds_virtual_gpus else [step]),
            {"store_test_results": {"path": results}},
            *([{"store_artifacts": {"path": traces, "destination": "traces"}}] if job.distributed else []),
            {"persist_to_workspace": {"root": folder, "paths": ["results"]}},
            _run(config, "Exit as pytest did", f'exit "$(cat {_STATUS})"'),
        ],
    }


def _triage(config: Config) -> dict[str, Any]:
    runner = config.by_cost[0]
    folder, base, history, report, commit, base_commit = (
        steps.in_repository(config, path)
        for path in (steps.FOLDER, steps.BASE, steps.HISTORY, steps.REPORT, _COMMIT, _BASE_COMMIT)
    )
    # A cache's key can hold a file's checksum but not a command's output. A commit is never its own base.
    find_base = "\n".join(
        [
            f"mkdir -p {steps.FOLDER}",
            f'echo "$CIRCLE_SHA1" > {_COMMIT}',
            f'base="$(git merge-base HEAD origin/{config.branch} || true)"',
            'if [ "$base" = "$CIRCLE_SHA1" ]; then base=none; fi',
            f'echo "$base" > {_BASE_COMMIT}',
        ]
    )
    return {
        **_machine(runner),
        "steps": [
            *_set_up(config, runner),
            {"attach_workspace": {"at": folder}},
            _run(config, "Find the base", find_base),
            {"restore_cache": {"key": _base_key(base_commit)}},
            {"restore_cache": {"key": "everyrank-history-"}},
            _run(config, "Plan", steps.plan_command(config, runner)),
            _run(config, "Triage", steps.triage_command(runner, "$CIRCLE_SHA1"), when="always"),
            {"store_artifacts": {"path": report, "destination": "triage"}},
            {"save_cache": {"key": "everyrank-history-{{ epoch }}", "paths": [history], "when": "always"}},
            _run(config, "Keep the results as a base", steps.KEEP_AS_BASE, when="always"),
            # A key cannot be saved twice, so each attempt has its own, and the latest is restored.
            {"save_cache": {"key": _base_key(commit) + "-{{ epoch }}", "paths": [base], "when": "always"}},
        ],
    }


def _base_key(file: str) -> str:
    return f'everyrank-base-{{{{ checksum "{file}" }}}}'
