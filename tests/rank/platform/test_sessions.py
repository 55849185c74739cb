"""Devices, backends and their markers as a user meets them: in a pytest session."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path
from xml.etree import ElementTree

from support.platforms import needs_sim

EXAMPLE = Path(__file__).parents[3] / "examples" / "test_any_device.py"


def session(folder, source, *options):
    """Each test's outcome and message, and the terminal's text."""
    (folder / "pytest.ini").write_text("[pytest]\n")
    (folder / "test_it.py").write_text(textwrap.dedent(source))
    plugins = ["-p", "everyrank._front.pytest_plugin.plugin", "-p", "xdist.plugin"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *plugins, "--strict-markers", "--junitxml=results.xml", *options],
        cwd=folder,
        env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    text = done.stdout + done.stderr
    assert (folder / "results.xml").exists(), text
    outcomes = {}
    for case in ElementTree.parse(folder / "results.xml").iter("testcase"):
        ending = next((part for part in case if part.tag in ("failure", "error", "skipped")), None)
        if ending is None:
            outcomes[case.get("name")] = "passed"
        else:
            kind = "xfailed" if ending.get("type") == "pytest.xfail" else ending.tag
            outcomes[case.get("name")] = f"{kind}: {ending.get('message')}"
    return outcomes, text


def check(outcomes, text, expected):
    assert outcomes.keys() == expected.keys(), text
    for name, (kind, *words) in expected.items():
        assert outcomes[name].startswith(kind) and all(word in outcomes[name] for word in words), (name, text)


MARKED = """
import everyrank, pytest, torch, torch.distributed as dist

dist.Backend.register_backend("mine", lambda *args: dist.ProcessGroupGloo(*args), devices=["cpu"])
pytestmark = pytest.mark.ranks(2, backend=["gloo", "mine"])

@pytest.mark.ranks_skip(reason="not yet", backend="mine")
def test_skip(world):
    assert dist.get_backend() == "gloo"

@pytest.mark.parametrize(
    "n", [1, pytest.param(2, marks=pytest.mark.ranks_xfail(reason="known", backend="mine", strict=True))]
)
def test_xfail(world, n):
    x = torch.ones(1)
    dist.all_reduce(x)
    assert x.item() == 2 and (dist.get_backend(), n, world.rank) != ("mine", 2, 1)

@pytest.mark.ranks_need(dtypes=torch.int16)
def test_need(world):
    pass

@pytest.mark.ranks(backend="xccl")
def test_absent(world):
    pass

@pytest.mark.ranks(backend="xccl")
@pytest.mark.ranks_skip(reason="on purpose", device="xpu")
def test_absent_and_skipped(world):
    pass

@pytest.mark.ranks(backend="gloo")
@pytest.mark.ranks_skip(reason="slip", device="cdua")
def test_misspelt(world):
    pass

@pytest.mark.ranks_skip(reason="whole class", backend="mine")
class TestCase(everyrank.DistributedTestCase):
    world_size = [2, 3]
    backend = ["gloo", "mine"]

    @pytest.mark.ranks_xfail(reason="in a case", device="cpu", raises=AssertionError)
    def test_case(self):
        self.assertEqual(self.world.size, 2)
"""


def test_markers_and_a_backend_that_only_torch_knows(tmp_path, monkeypatch):
    monkeypatch.setenv("ZE_AFFINITY_MASK", "99")
    expected = {
        "test_skip[ranks2-gloo]": ["passed"],
        "test_skip[ranks2-mine]": ["skipped", "not yet"],
        "test_xfail[ranks2-gloo-1]": ["passed"],
        "test_xfail[ranks2-gloo-2]": ["passed"],
        "test_xfail[ranks2-mine-1]": ["passed"],
        "test_xfail[ranks2-mine-2]": ["xfailed", "known"],
        "test_need[ranks2-gloo]": ["skipped", "needs int16, which gloo lacks on cpu"],
        "test_need[ranks2-mine]": ["passed"],
        "test_absent[ranks2]": ["skipped", "needs 2 xpu devices, found 0"],
        "test_absent_and_skipped[ranks2]": ["skipped", "on purpose"],
        "test_misspelt[ranks2]": ["error", "Did you mean 'cuda'"],
        "test_case[ranks2-gloo]": ["passed"],
        "test_case[ranks3-gloo]": ["xfailed", "in a case"],
        "test_case[ranks2-mine]": ["skipped", "whole class"],
        "test_case[ranks3-mine]": ["skipped", "whole class"],
    }
    outcomes, text = session(tmp_path, MARKED)
    check(outcomes, text, expected)
    assert "2 tests skipped for a missing device or backend" in text

    outcomes, text = session(tmp_path, MARKED, "--ranks-require", "-k", "absent")
    assert not outcomes["test_absent[ranks2]"].startswith(("passed", "skipped")), text
    assert outcomes["test_absent_and_skipped[ranks2]"].startswith("skipped"), text


@needs_sim
def test_one_unchanged_file_passes_on_the_cpu_and_on_the_simulated_device(tmp_path):
    for device in ("cpu", "sim"):
        source = (
            f"{EXAMPLE.read_text()}\ndef test_where(world):\n    assert world.device.type == {device!r}\n"
        )
        outcomes, text = session(tmp_path, source, "--ranks-device", device, "--ranks-require")
        assert list(outcomes.values()) == ["passed"] * 8, text


@needs_sim
def test_xdist_workers_never_share_a_device(tmp_path, monkeypatch):
    monkeypatch.setenv("SIM_VISIBLE_DEVICES", "0,1,2")
    source = """
        import pathlib, time, pytest, torch, torch.distributed as dist

        pooled = pytest.mark.ranks(engine="pool")

        @pytest.mark.ranks(1, 2, 3, device="sim")
        @pytest.mark.parametrize("again", [0, 1, *(pytest.param(n, marks=pooled) for n in (2, 3))])
        def test_alone(world, again, worker_id):
            pathlib.Path(worker_id).touch()
            claim = pathlib.Path(f"device{torch.sim.physical_index()}")
            claim.touch(exist_ok=False)
            time.sleep(0.15)
            claim.unlink()
    """
    outcomes, text = session(tmp_path, source, "-n", "2")
    assert list(outcomes.values()) == ["passed"] * 12, text
    assert sorted(path.name for path in tmp_path.glob("gw*")) == ["gw0", "gw1"]
