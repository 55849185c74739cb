"""The built-in rows, with stand-ins for the makers' runtimes that number devices as their manuals say."""

import os
import sys
import types

import pytest
import torch

from everyrank._core.model.spec import WorldSpec
from everyrank._rank.platform import devices, initialised, joining, missing, probes, reserve
from everyrank._rank.platform.locks import try_lock

VARIABLES = (
    "ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES CUDA_VISIBLE_DEVICES HABANA_VISIBLE_MODULES ZE_AFFINITY_MASK"
)


@pytest.fixture(autouse=True)
def stand_in(built_for, monkeypatch):
    """Makes `cards()` the list of devices that torch sees."""
    if sys.platform != "linux" or initialised():
        pytest.skip("only a forked probe inherits the stand-ins")
    for name in VARIABLES.split():
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(joining, "_is_accelerator", lambda row: False)
    monkeypatch.setattr("everyrank._rank.platform.needs.survey_backend", lambda name: probes.Survey(1))
    # Leases are machine-wide, so two runs of these tests must not mean the same devices.
    monkeypatch.setattr(
        "everyrank._rank.platform.leases.try_lock", lambda name: try_lock(f"{os.getpid()} {name}")
    )

    def stand_in(cards, **facts):
        built_for(**facts)
        module = types.SimpleNamespace(is_available=lambda: bool(cards()), device_count=lambda: len(cards()))
        monkeypatch.setattr(torch, "get_device_module", lambda kind: module)
        monkeypatch.setattr(torch.xpu, "get_device_name", lambda index: cards()[index].rstrip("0123456789"))

    return stand_in


def spec(device, size, **env):
    return WorldSpec(size=size, device=device, backend=devices.device_of(device).backend, env=env)


def cards_of_ranks(cards, device, size, **env):
    """What each rank would be running on."""
    with reserve(spec(device, size, **env)) as held, pytest.MonkeyPatch.context() as patch:
        for name, value in {**held.env, **env}.items():
            patch.setenv(name, value)
        return [cards()[index] for index in held.indices]


def held_elsewhere(name):
    return try_lock(f"{os.getpid()} {name}")


def amd_gpus():
    gpus = ["a", "b", "c", "d"]
    for name in ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        if name in os.environ:
            gpus = [gpus[int(entry)] for entry in os.environ[name].split(",")]
    return gpus


def test_an_amd_gpu_is_leased_under_its_name_in_the_runtimes_own_list(stand_in, monkeypatch):
    stand_in(amd_gpus, hip="6.2")
    releases = [held_elsewhere(f"cuda device {name}") for name in "02"]
    assert cards_of_ranks(amd_gpus, "rocm", 1, ROCR_VISIBLE_DEVICES="2,3") == ["d"]
    assert "found 1 with ROCR_VISIBLE_DEVICES='3'" in missing(spec("rocm", 2, ROCR_VISIBLE_DEVICES="3"))
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "3,2,1")
    assert cards_of_ranks(amd_gpus, "cuda", 2) == ["d", "b"]
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1,2")
    assert cards_of_ranks(amd_gpus, "cuda", 1) == ["b"]
    for release in releases:
        release()


@pytest.fixture
def gaudi(stand_in, tmp_path, monkeypatch):
    """A container with four cards. Returns the folder that is its PATH."""
    (tmp_path / "habana_frameworks").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(devices, "import_module", lambda name: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    stand_in(lambda: "4567")
    return tmp_path


def modules(size):
    with reserve(spec("hpu", size)) as held:
        return held.env["HABANA_VISIBLE_MODULES"], held.indices


def test_gaudi_cards_go_by_their_module_ids(gaudi, monkeypatch):
    (gaudi / "hl-smi").write_text("#!/bin/sh\nprintf 'module_id\\n6\\n4\\n7\\n5\\n'\n")
    (gaudi / "hl-smi").chmod(0o755)
    assert modules(2) == ("4,5", (0, 1))
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "7,6")
    assert modules(2) == ("7,6", (0, 1))
    assert "needs 4 hpu devices, found 2" in missing(spec("hpu", 4))


def test_a_guess_at_gaudi_module_ids_is_told(gaudi):
    with pytest.warns(UserWarning, match="takes them for 0 to 3. Set HABANA_VISIBLE_MODULES"):
        assert modules(2) == ("0,1", (0, 1))


def intel(*installed):
    def gpus():
        mask = os.environ.get("ZE_AFFINITY_MASK")
        visible = [gpu for at, gpu in enumerate(installed) if not mask or str(at) in mask.split(",")]
        return [gpu for gpu in visible if gpu != "integrated"] or visible

    return gpus


@pytest.mark.parametrize(
    ("installed", "mask", "wanted"),
    [
        (("integrated", "arc1"), None, ["arc1"]),
        (("integrated", "arc1", "arc2"), None, ["arc1", "arc2"]),
        (("arc0", "integrated", "pro2"), None, ["arc0", "pro2"]),
        (("arc0", "arc1", "integrated"), None, ["arc0", "arc1"]),
        (("integrated",), None, ["integrated"]),
        (("integrated", "arc1", "arc2"), "0,2", ["arc2"]),
        (("integrated", "arc1", "arc2"), "2,0,1", ["arc1", "arc2"]),
        (("integrated", "arc1"), "0", ["integrated"]),
    ],
)
def test_ranks_get_the_intel_gpus_that_torch_counted(stand_in, monkeypatch, installed, mask, wanted):
    stand_in(gpus := intel(*installed), xpu="20250001")
    if mask:
        monkeypatch.setenv("ZE_AFFINITY_MASK", mask)
    assert cards_of_ranks(gpus, "xpu", len(wanted)) == wanted


def test_the_order_of_an_intel_mask_means_nothing(stand_in):
    stand_in(gpus := intel("arc0", "arc1"), xpu="20250001")
    release = held_elsewhere("xpu device 0")
    assert cards_of_ranks(gpus, "xpu", 1, ZE_AFFINITY_MASK="1,0") == ["arc1"]
    release()


@pytest.mark.parametrize("under_a_mask", [list, lambda: 1 / 0], ids=["no devices", "error"])
def test_a_mask_that_cannot_be_worked_out_is_left_alone(stand_in, under_a_mask):
    def gpus():
        return under_a_mask() if "ZE_AFFINITY_MASK" in os.environ else ["arc5", "arc6"]

    stand_in(gpus, xpu="20250001")
    assert cards_of_ranks(gpus, "xpu", 2) == ["arc5", "arc6"]
