"""What the services would say to a workflow. test_end_to_end.py runs its commands."""

import os
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from support.ci_projects import python, write

from everyrank._core.model.errors import UsageError
from everyrank._front.cli.main import main
from everyrank._rank.platform import device_of
from everyrank._tools.ci import circleci, github, inventory
from everyrank._tools.ci.config import parse
from everyrank._tools.ci.plan import Demand, make

ROOT = Path(__file__).parents[3]
FLEET = r"""
[tool.everyrank.ci]
args = ["tests", "-k", "not slow and not 'it''s' $HOME ${{ github.ref }} << x"]
directory = "packages/core"
setup = ["pip install -e .", "cat <<END\nyes: no # x\nEND"]
env = { A = "no", B = "1e3", C = "${{ secrets.X }}", D = "a: b\n- c", E = "0o7", F = "é\u2028x", G = "" }

[[tool.everyrank.ci.runners]]
shards = 2

[[tool.everyrank.ci.runners]]
name = "oldest"
python = "3.10"
backends = ["ucc", "gloo"]
always = true

[[tool.everyrank.ci.runners]]
name = "gpu"
label = ["self-hosted", "linux"]
resource_class = "gpu.nvidia.small.multi"
device = "cuda"
devices = 2
secrets = ["HF_TOKEN"]

[[tool.everyrank.ci.runners]]
name = "big"
label = ["self-hosted", "x64"]
resource_class = "acme/big"
device = "cuda"
devices = 8
"""
TESTS = {
    "a": None,
    "b": Demand(),
    "c": Demand(4, virtual=True),
    "d": Demand(2, "cuda"),
    "e": Demand(8, "cuda"),
}


def workflow(service, text=FLEET):
    config = replace(parse(text), unplanned=("*",))
    return service.workflow(config, make(config, TESTS, {}, device_of))


def test_actionlint_accepts_them(tmp_path):
    path = f"{ROOT / '.envs/actionlint/bin'}{os.pathsep}{os.environ['PATH']}"
    program = shutil.which("actionlint", path=path)
    if program is None and os.environ.get("CI") != "true":
        pytest.skip("needs actionlint: run `make actionlint`")
    assert program, "run `make actionlint`"

    def lint(text):
        (tmp_path / "tests.yml").write_text(text, encoding="utf-8")
        env = {**os.environ, "PATH": path}
        return subprocess.run([program, "tests.yml"], cwd=tmp_path, env=env, capture_output=True, text=True)

    # shellcheck would remark that "$HOME" does not expand in single quotes, which is the point.
    for text in (workflow(github, FLEET.replace("$HOME", "")), workflow(github, "")):
        done = lint(text)
        assert done.returncode == 0, done.stdout + done.stderr
    assert "matrix.shart" in lint(text.replace("matrix.shard", "matrix.shart")).stdout


def test_circlecis_schema_accepts_them(tmp_path):
    files = {"fleet.yml": workflow(circleci), "plain.yml": workflow(circleci, "")}
    files["arm.yml"] = workflow(circleci, "[[tool.everyrank.ci.runners]]\nlabel = 'ubuntu-24.04-arm'")
    files["wrong.yml"] = files["plain.yml"].replace(
        "persist_to_workspace", "persist_to_workspace: 1\n        x"
    )
    write(tmp_path, files)
    done = python(tmp_path, "-m", "check_jsonschema", "--builtin-schema", "vendor.circle-ci", *files)
    assert [name for name in files if name in done.stdout] == ["wrong.yml"], done.stdout + done.stderr


@pytest.mark.parametrize("service", [github, circleci])
def test_only_jobs_with_virtual_gpus_cache_their_build(service):
    fleet = FLEET + "[[tool.everyrank.ci.runners]]\nvirtual_gpus = 2"
    jobs = {name: str(job) for name, job in yaml.safe_load(workflow(service, fleet))["jobs"].items()}
    caching = [name for name, job in jobs.items() if "~/.cache/everyrank/virtual-gpu" in job]
    assert caching == ["cpu-distributed", "oldest-distributed", "virtual-gpus-distributed"]
    text = jobs[caching[0]]
    steps = "ci build-key > .everyrank-ci/build-key", "packages/core/.everyrank-ci/build-key", "-m pytest"
    assert sorted(steps, key=text.index) == list(steps)


def test_each_job_gets_its_machine_and_its_flags():
    jobs = yaml.safe_load(workflow(github))["jobs"]
    words = {
        name: set(shlex.split(step["run"]))
        for name, job in jobs.items()
        for step in job["steps"]
        if step.get("name") == "Test"
    }
    assert jobs["triage"]["needs"] == list(words)
    assert [jobs[name]["strategy"]["matrix"]["shard"] for name in words] == [[1], [1, 2], [1], [1], [1]]
    assert jobs["gpu-distributed"]["runs-on"] == ["self-hosted", "linux"]
    assert jobs["gpu-distributed"]["env"]["HF_TOKEN"] == "${{ secrets.HF_TOKEN }}"
    assert {"--ranks-require", "--ranks-hash-seeds=2", "--ranks-device=cuda"} < words["gpu-distributed"]
    assert "--ranks-backend=ucc" in words["oldest-distributed"]
    assert not any(
        word.startswith(("--ranks-device", "--ranks-backend")) for word in words["cpu-distributed"]
    )


@pytest.mark.parametrize(
    ("service", "special", "escaped"), [(github, "${{", "${{ '${{' }}"), (circleci, "<<", "\\<<")]
)
def test_users_text_stays_text(service, special, escaped):
    config = parse(FLEET)
    text = workflow(service)
    assert "'1e3'" in text and "'0o7'" in text, "YAML 1.2 reads these as numbers"

    def as_the_service_reads(value):
        assert special not in value.replace(escaped, "")
        return value.replace(escaped, special)

    job = yaml.safe_load(text)["jobs"]["cpu-ordinary"]
    env = job.get("env") or job["environment"]
    assert {name: as_the_service_reads(value) for name, value in env.items()} == config.runners[0].env
    runs = [step["run"] for step in job["steps"] if "run" in step]
    setup, test, *_ = (as_the_service_reads(run if service is github else run["command"]) for run in runs)
    assert setup == "\n".join(config.runners[0].setup)
    assert config.args[-1] in shlex.split(test)


@pytest.mark.parametrize(
    ("label", "size"),
    [
        ("'ubuntu-24.04-arm'", "arm.medium"),
        ("'ubuntu-22.04-arm64-8core'", "arm.medium"),
        ("['ubuntu-latest', 'ARM64']", "arm.medium"),
        ("'ubuntu-farm'", "medium"),
        ("'arm.large'", "arm.large"),
    ],
)
def test_an_arm_label_gets_an_arm_class(label, size):
    jobs = yaml.safe_load(workflow(circleci, f"[[tool.everyrank.ci.runners]]\nlabel = {label}"))["jobs"]
    assert {job["resource_class"] for job in jobs.values()} == {size}


def test_the_merge_queue_starts_the_workflow():
    assert set(yaml.safe_load(workflow(github))["on"]) == {"push", "pull_request", "merge_group"}


@pytest.mark.parametrize(("name", "service"), [("github", github), ("circleci", circleci)])
def test_check_says_to_write_any_other_workflow_again(tmp_path, monkeypatch, capsys, name, service):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(inventory, "collect", lambda *_: (TESTS, {}))

    def check(text):
        write(tmp_path, {"pyproject.toml": FLEET, "tests.yml": text})
        return main(["ci", "workflow", name, "--check", "tests.yml"]), capsys.readouterr().err

    assert check(workflow(service)) == (0, "")
    assert check(workflow(service, FLEET.replace("shards = 2", "shards = 1"))) == (
        1,
        f"tests.yml is stale. Write it again with: everyrank ci workflow {name} > tests.yml\n",
    )


def test_a_machine_that_the_service_lacks_is_an_error():
    gpu = "[[tool.everyrank.ci.runners]]\ndevice = 'cuda'\ndevices = 8\n"
    with pytest.raises(UsageError, match="`resource_class`"):
        workflow(circleci, gpu + "label = 'a100'")
    with pytest.raises(UsageError, match="`label`"):
        workflow(github, gpu + "resource_class = 'acme/a100'")
