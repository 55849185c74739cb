"""The workflows as the first release wrote them, which ``--check`` still accepts."""

from __future__ import annotations

import re
from dataclasses import replace

from everyrank._tools.ci import circleci, github
from everyrank._tools.ci.config import Config, RunnerConfig
from everyrank._tools.ci.plan import JobPlan

# Each pattern matches at the end of a line of today's workflow.
_UNDO = {
    "github": (
        (r"\n  merge_group: \{\}", ""),
        (r"(uses: actions/[\w/-]+)@v\d+", r"\1@v4"),
        (r"(uses: actions/setup-python)@v4", r"\1@v5"),
        (r"event_name != 'push' \}\}", "event_name == 'pull_request' }}"),
        (r" \|\| github.event.merge_group.base_sha \}\}.*\n.*", " }}"),
        (r"(key: everyrank-base-\$\{\{ github.sha \}\}).*", r"\1"),
    ),
    "circleci": ((r"(key: everyrank-base-.*)-\{\{ epoch \}\}", r"\1"),),
}


def workflow(service: str, config: Config, plan: JobPlan) -> str:
    config = replace(config, runners=tuple(map(_on_x86, config.runners)))
    plan = replace(plan, jobs=tuple(replace(job, runner=_on_x86(job.runner)) for job in plan.jobs))
    text = (github.workflow if service == "github" else circleci.workflow)(config, plan)
    for today, then in _UNDO[service]:
        text = re.sub(f"{today}$", then, text, flags=re.MULTILINE)
    return text


def _on_x86(runner: RunnerConfig) -> RunnerConfig:
    guessed = not runner.resource_class and runner.label[0].startswith("ubuntu-")
    return replace(runner, resource_class="medium") if guessed else runner
