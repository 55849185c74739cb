"""From a project's files to the last job's verdict, with real commands and real ranks."""

import json
import subprocess
from functools import partial
from pathlib import Path

import pytest
from support.ci_projects import python, write
from support.ci_services import Service, run_circleci, run_github
from support.platforms import needs_sim

from everyrank._tools.ci import durations

ROOT = Path(__file__).parents[3]
PROJECT = {
    "pyproject.toml": """
        [tool.everyrank.ci]
        args = ["-k", "not slow"]
        setup = "echo set up > marker"
        env = { ODD = "it's ${{ x }} << $HOME" }
        unplanned = ["test_ranked.py::test_gpu"]

        [[tool.everyrank.ci.runners]]
        shards = 2
    """,
    "test_plain.py": """
        import os, pathlib
        def test_set_up(): assert pathlib.Path("marker").exists()
        def test_env(): assert os.environ["ODD"] == "it's ${{ x }} << $HOME"
        def test_broken(): raise KeyError("for ages")
        def test_slow(): assert 0
    """,
    "test_ranked.py": """
        import pytest

        @pytest.mark.ranks(2)
        def test_sum(world):
            import torch, torch.distributed as dist
            total = torch.ones(1)
            dist.all_reduce(total)
            assert total.item() == 2

        @pytest.mark.ranks(2, device="cuda")
        def test_gpu(world): pass
    """,
}


def ci(folder, *arguments):
    return python(folder, "-m", "everyrank", "ci", *arguments)


def commit(project):
    for words in (
        "init",
        "add .",
        "-c user.name=a -c user.email=a@example.com commit -m a",
        "rev-parse HEAD",
    ):
        done = subprocess.run(
            ["git", *words.split()], cwd=project, check=True, capture_output=True, text=True
        )
    return done.stdout.strip()


@pytest.mark.parametrize(("name", "run"), [("github", run_github), ("circleci", run_circleci)])
def test_every_generated_job_runs(tmp_path, name, run):
    project = write(tmp_path / "project", PROJECT)
    made = ci(project, "workflow", name)
    assert made.returncode == 0, made.stderr
    service = Service(tmp_path)

    main = commit(project)
    first = run(service, made.stdout, project)
    assert first.passed["cpu-distributed", 1], first.log
    assert sorted(first.passed["cpu-ordinary", shard] for shard in (1, 2)) == [False, True], first.log
    assert not first.passed["triage", 1]
    assert "| 1 | 0 | 0 | 0 | 0 | 3 | 0 |" in first.summary, first.log
    assert any(first.artifacts["traces-cpu-distributed-1"].rglob("*.json"))
    (report,) = (path for artifact, path in first.artifacts.items() if artifact.startswith("triage"))
    assert durations.load(report / "durations.json")["test_ranked.py::test_sum[ranks2]"] > 0

    # Without its ranked test the branch starts no world, which keeps this test quick.
    write(project, {"test_ranked.py": ""})
    commit(project)
    second = run(service, made.stdout, project, base=main)
    assert second.passed["triage", 1], second.log
    assert "| 0 | 1 | 0 | 0 | 0 | 2 | 0 |" in second.summary

    third = run(service, made.stdout, project, base=main, lost={("cpu-ordinary", 2), ("cpu-distributed", 1)})
    assert not third.passed["triage", 1]
    assert "Shard 2/2 of job cpu-ordinary left no results" in third.summary
    assert "Job cpu-ordinary did not run 1 of its planned tests" in third.summary


@pytest.mark.parametrize(
    ("name", "run"), [("github", partial(run_github, event="merge_group")), ("circleci", run_circleci)]
)
def test_the_base_is_the_latest_attempt_on_the_main_branch(tmp_path, name, run):
    files = {
        "pyproject.toml": "[tool.everyrank.ci]\nsetup = []",
        "test_a.py": "import os\ndef test_a(): assert not os.path.exists('a')\ndef test_old(): assert 0",
    }
    project = write(tmp_path / "project", files)
    text, service, main = ci(project, "workflow", name).stdout, Service(tmp_path), commit(project)
    (project / "a").touch()
    assert "Failed: 2 new" in run(service, text, project).summary
    (project / "a").unlink()
    assert "Failed: 1 new" in run(service, text, project).summary

    # The history would show the flip too.
    service.caches = {key: kept for key, kept in service.caches.items() if "history" not in key}
    (project / "a").touch()
    commit(project)
    assert "| 1 | 1 | 0 | 0 | 0 | 0 | 0 |" in run(service, text, project, base=main).summary


def test_plan_and_check(tmp_path):
    write(tmp_path, PROJECT)
    plan = json.loads(ci(tmp_path, "plan", "--json", "-k", "sum or gpu or slow").stdout)
    assert {job["name"]: [shard["tests"] for shard in job["shards"]] for job in plan["jobs"]} == {
        "cpu-ordinary": [["test_plain.py::test_slow"]],
        "cpu-distributed": [["test_ranked.py::test_sum[ranks2]"]],
    }
    assert plan["unplanned"] == ["test_ranked.py::test_gpu[ranks2]"]
    assert "cpu-ordinary ubuntu-latest 2/2 1 1.0" in " ".join(ci(tmp_path, "plan").stdout.split())

    (tmp_path / "tests.yml").write_text(ci(tmp_path, "workflow", "github").stdout, newline="\r\n")
    assert ci(tmp_path, "workflow", "github", "--check", "tests.yml").returncode == 0
    write(tmp_path, {"test_more.py": "import pytest\n@pytest.mark.ranks(2)\ndef test_more(): pass"})
    stale = ci(tmp_path, "workflow", "github", "--check", "tests.yml")
    assert stale.returncode == 1
    assert "tests.yml is stale" in stale.stderr
    assert "+          - 2" in stale.stdout


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("@pytest.mark.ranks(2, backend='nccl')\ndef test_a(): pass", "test_a.py::test_a[ranks2]"),
        ("@pytest.mark.ranks(0)\ndef test_a(): pass", "faulty marker"),
        ("import no_such_module", "no_such_module"),
        ("", "found no tests"),
    ],
)
def test_a_plan_that_would_forget_a_test_is_an_error(tmp_path, source, message):
    done = ci(write(tmp_path, {"test_a.py": f"import pytest\n{source}", "pyproject.toml": ""}), "plan")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


@needs_sim
def test_our_own_workflow_is_not_stale():
    check = ["-m", "everyrank", "ci", "workflow", "github", "--check", ".github/workflows/tests.yml"]
    done = python(ROOT, *check, PYTEST_DISABLE_PLUGIN_AUTOLOAD="", PYTEST_ADDOPTS="")
    assert done.returncode == 0, f"{done.stdout}{done.stderr}Run `make workflow`."
