"""A plan as a GitHub Actions workflow."""

from __future__ import annotations

from typing import Any

from everyrank._core.model.errors import UsageError
from everyrank._tools.ci import steps
from everyrank._tools.ci.config import Config, RunnerConfig
from everyrank._tools.ci.plan import JobPlan, PlannedJob

_ALWAYS = "${{ always() }}"
_RUN = "${{ github.run_id }}-${{ github.run_attempt }}"


def workflow(config: Config, plan: JobPlan) -> str:
    run = {"shell": "bash"}
    if config.directory != ".":
        run["working-directory"] = config.directory
    jobs = {job.name: _tests(config, job) for job in plan.jobs}
    document = {
        "name": "tests",
        "on": {"push": {"branches": [config.branch]}, "pull_request": {}, "merge_group": {}},
        "permissions": {"contents": "read"},
        "defaults": {"run": run},
        "jobs": {**jobs, "triage": _triage(config, list(jobs))},
    }
    return steps.to_yaml("github", document)


def _literal(text: str) -> str:
    """GitHub evaluates expressions anywhere, also inside the shell's quotes."""
    return text.replace("${{", "${{ '${{' }}")


def _machine(runner: RunnerConfig) -> dict[str, Any]:
    if not runner.label:
        raise UsageError(f"Runner {runner.name!r} needs the `label` of a machine with {runner.device}.")
    labels = [_literal(label) for label in runner.label]
    env = {name: _literal(value) for name, value in runner.env.items()}
    env |= {name: f"${{{{ secrets.{name} }}}}" for name in runner.secrets}
    return {"runs-on": labels if len(labels) > 1 else labels[0], **({"env": env} if env else {})}


def _set_up(runner: RunnerConfig) -> list[dict[str, Any]]:
    return [
        {"uses": "actions/checkout@v7", "with": {"persist-credentials": False}},
        {"uses": "actions/setup-python@v7", "with": {"python-version": runner.python}},
        *([{"name": "Set up", "run": _literal("\n".join(runner.setup))}] if runner.setup else []),
    ]


def _keep_build(config: Config, runner: RunnerConfig) -> list[dict[str, Any]]:
    file = steps.in_repository(config, steps.BUILD_KEY).replace("'", "''")
    key = f"everyrank-build-${{{{ hashFiles('{file}') }}}}"
    return [
        {"name": "Name the build of the virtual GPUs", "run": _literal(steps.build_key_command(runner))},
        {"uses": "actions/cache@v6", "with": {"path": _literal(steps.build_folder(runner)), "key": key}},
    ]


def _upload(config: Config, name: str, folder: str) -> dict[str, Any]:
    return {
        "if": _ALWAYS,
        "uses": "actions/upload-artifact@v7",
        "with": {
            "name": name,
            "path": steps.in_repository(config, folder),
            "include-hidden-files": True,
            "if-no-files-found": "ignore",
            "overwrite": True,
        },
    }


def _cache(config: Config, verb: str, folder: str, key: str, **more: str) -> dict[str, Any]:
    given = {"path": steps.in_repository(config, folder), "key": f"everyrank-{key}"}
    return {
        "uses": f"actions/cache/{verb}@v6",
        "with": given | {name.replace("_", "-"): value for name, value in more.items()},
    }


def _tests(config: Config, job: PlannedJob) -> dict[str, Any]:
    shard = f"{job.name}-${{{{ matrix.shard }}}}"
    test = {
        "name": "Test",
        "env": {"EVERYRANK_SHARD": "${{ matrix.shard }}"},
        "run": _literal(steps.test_command(config, job, "$EVERYRANK_SHARD")),
    }
    return {
        **_machine(job.runner),
        "strategy": {"fail-fast": False, "matrix": {"shard": list(range(1, len(job.shards) + 1))}},
        "steps": [
            *_set_up(job.runner),
            *(_keep_build(config, job.runner) if job.builds_virtual_gpus else []),
            test,
            _upload(config, f"results-{shard}", steps.RESULTS),
            *([_upload(config, f"traces-{shard}", steps.TRACES)] if job.distributed else []),
        ],
    }


def _triage(config: Config, jobs: list[str]) -> dict[str, Any]:
    runner = config.by_cost[0]
    pushed = "${{ always() && github.event_name == 'push' }}"
    base = "base-${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha }}"
    results = {"pattern": "results-*", "merge-multiple": True}
    return {
        "needs": jobs,
        # GitHub counts a required job that was skipped as passed.
        "if": _ALWAYS,
        **_machine(runner),
        "steps": [
            *_set_up(runner),
            {
                "uses": "actions/download-artifact@v8",
                "with": {**results, "path": steps.in_repository(config, steps.RESULTS)},
            },
            # The main branch has no base, so it stays red until it is mended.
            {
                "if": "${{ github.event_name != 'push' }}",
                **_cache(config, "restore", steps.BASE, f"{base}-{_RUN}", restore_keys=f"everyrank-{base}"),
            },
            _cache(config, "restore", steps.HISTORY, f"history-{_RUN}", restore_keys="everyrank-history-"),
            {"name": "Plan", "run": _literal(steps.plan_command(config, runner))},
            {
                "name": "Triage",
                "if": _ALWAYS,
                "run": _literal(steps.triage_command(runner, "$GITHUB_SHA", '"$GITHUB_STEP_SUMMARY"')),
            },
            _upload(config, "triage", steps.REPORT),
            {"if": _ALWAYS, **_cache(config, "save", steps.HISTORY, f"history-{_RUN}")},
            {"name": "Keep the results as a base", "if": pushed, "run": steps.KEEP_AS_BASE},
            # A key cannot be saved twice, so each attempt has its own, and the latest is restored.
            {"if": pushed, **_cache(config, "save", steps.BASE, f"base-${{{{ github.sha }}}}-{_RUN}")},
        ],
    }
