import os
import sys

import psutil
import pytest

from everyrank._core.model.spec import WorldSpec
from everyrank._rank.platform import all_ranks, device_of, missing, throwaway
from everyrank._rank.platform.probes import describe_backend


def on_acme(size, backend="accl", **keywords):
    return missing(WorldSpec(size=size, device="acme", backend=backend, **keywords))


def test_too_few_devices(acme, monkeypatch):
    assert all_ranks("acme") == 3
    assert on_acme(3) is None
    assert on_acme(4) == "needs 4 acme devices, found 3 (share_devices=True lets ranks share one)"
    assert on_acme(4, share_devices=True) is None
    assert on_acme(4, "solo") == "needs 4 acme devices, found 3"
    assert "solo cannot share a device" in on_acme(4, "solo", share_devices=True)

    monkeypatch.setenv("ACME_VISIBLE", "2")
    assert all_ranks("acme") == 2
    assert on_acme(2, "solo") == "needs 2 acme devices, found 1 with ACME_VISIBLE='2'"
    assert on_acme(2, env={"ACME_VISIBLE": "0,1"}) is None
    assert on_acme(2, share_devices=True, env={"ACME_VISIBLE": ""}).startswith("needs 1 acme device, found 0")


@pytest.mark.parametrize(
    ("facts", "device", "reason"),
    [
        ({}, "cuda", "torch 2.13.0 was built without CUDA or ROCm"),
        ({"cuda": "12.8"}, "rocm", "torch 2.13.0 was built without ROCm"),
        ({"hip": "6.4"}, "xpu", "torch 2.13.0 was built without XPU"),
    ],
)
def test_a_build_without_the_device_is_not_probed(built_for, monkeypatch, facts, device, reason):
    built_for(**facts)
    monkeypatch.delattr(throwaway, "ask")
    assert missing(WorldSpec(device=device, backend="gloo")) == f"needs 2 {device} devices, found 0: {reason}"


def test_rocm_is_cuda_with_its_own_variable(built_for):
    built_for(hip="6.4")
    for name in ("cuda", "rocm"):
        row = device_of(name)
        assert (row.absent(), row.torch_type, row.visible[0]) == (None, "cuda", "HIP_VISIBLE_DEVICES")


def test_a_pairing_needs_every_member(built_for):
    built_for()
    assert missing(WorldSpec(backend="cpu:gloo")) is None
    assert missing(WorldSpec(backend="cpu:gloo,cuda:nccl")).startswith("needs 1 cuda device, found 0")


def test_torch_is_asked_about_its_own_backends():
    import torch.distributed as dist

    reason = missing(WorldSpec(backend="ucc"))
    if describe_backend("ucc") != "torch's own backend":
        pytest.skip("a package provides ucc")
    assert reason is None if dist.is_ucc_available() else reason.endswith("was built without ucc")


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ("probe=lambda: 'no fabric'", "no fabric"),
        ("load=lambda: __import__('libacme')", "ModuleNotFoundError: No module named 'libacme'"),
        ("load=lambda: None", "torch does not know it once loaded"),
        (
            "probe=lambda: (os.write(2, b'a\\nbad driver\\n'), os._exit(3))",
            "its probe exited with status 3: bad driver",
        ),
        ("probe=lambda: os.kill(os.getpid(), 9)", "its probe was killed by SIGKILL"),
        ("probe=lambda: None, launcher='mpirun'", "mpirun, which starts its ranks, is not on PATH"),
    ],
)
def test_a_backend_that_cannot_run_says_why(install, monkeypatch, keywords, reason):
    install(f"ACCL = Backend('accl', devices=('cpu',), {keywords})", backends=["accl"])
    monkeypatch.setenv("PATH", "")
    assert missing(WorldSpec(backend="accl")) == f"needs the accl backend, found none: {reason}"


def test_a_probe_that_hangs_is_ended(install, monkeypatch):
    install(
        "ACME = Device('acme', backend='gloo', count=lambda: __import__('time').sleep(600))", devices=["acme"]
    )
    monkeypatch.setattr(throwaway, "TIMEOUT", 0.2)
    before = psutil.Process().children()
    assert on_acme(2, "gloo") == "needs 2 acme devices, found 0: its probe gave no answer in 0.2 s"
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.parametrize("spoiled", [None, "cuda"], ids=["forked", "new interpreter"])
def test_a_device_is_probed_once_and_in_another_process(install, tmp_path, monkeypatch, spoiled):
    log = tmp_path / "log"
    install(
        f"""
        def count():
            print("a vendor's banner", flush=True)
            with open({str(log)!r}, "a") as log:
                print(os.getpid(), "_pytest.main" in __import__("sys").modules, file=log)
            return 5

        ACME = Device("acme", backend="gloo", count=count)
        """,
        devices=["acme"],
    )
    monkeypatch.setattr(throwaway, "initialised", lambda: spoiled)
    assert [all_ranks("acme"), on_acme(5, "gloo"), all_ranks("acme")] == [5, None, 5]
    pid, inherited = log.read_text().split()
    assert int(pid) != os.getpid()
    assert inherited == str(spoiled is None and sys.platform == "linux")
