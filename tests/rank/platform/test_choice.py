import warnings

import pytest
from support.platforms import in_new_interpreter

from everyrank._core.model.errors import UsageError
from everyrank._rank.platform import Backend, Device, backend_of, device_of, pairs

BOTH = "cpu:gloo,cuda:nccl"


@pytest.mark.parametrize(
    ("devices", "backends", "expected"),
    [
        (None, None, [("cpu", "gloo")]),
        (["cpu", "cuda", "rocm"], None, [("cpu", "gloo"), ("cuda", "nccl"), ("rocm", "nccl")]),
        (["xpu", "hpu", "mps"], None, [("xpu", "xccl"), ("hpu", "hccl"), ("mps", "gloo")]),
        (None, ["nccl", "gloo-tls", "mpi"], [("cuda", "nccl"), ("cpu", "gloo-tls"), ("cpu", "mpi")]),
        (None, [BOTH], [("cuda", BOTH)]),
        (["cpu", "cuda"], ["gloo", "nccl"], [("cpu", "gloo"), ("cuda", "gloo"), ("cuda", "nccl")]),
        (["cpu", "rocm", "xpu"], [BOTH], [("cpu", BOTH), ("rocm", BOTH)]),
        (["mps"], ["gloo"], [("mps", "gloo")]),
        (["auto", "cpu"], None, [("cpu", "gloo")]),
        (["auto"], ["gloo", "nccl"], [("cpu", "gloo"), ("cuda", "nccl")]),
    ],
)
def test_pairs(built_for, devices, backends, expected):
    built_for()
    assert pairs(devices, backends) == expected


def test_auto_is_the_accelerator_that_is_here(built_for, acme, monkeypatch):
    built_for()
    assert pairs(["auto"], None) == [("acme", "accl")]
    assert pairs(["auto"], ["gloo"]) == [("cpu", "gloo")]
    monkeypatch.setenv("ACME_VISIBLE", "")
    assert pairs(["auto"], None) == [("cpu", "gloo")]


@pytest.mark.parametrize(
    ("devices", "backends", "message"),
    [
        (["GPU"], None, "Unknown device 'GPU'. Did you mean 'cuda'"),
        (["cdua"], None, "Unknown device 'cdua'. Did you mean 'cuda'"),
        (None, ["NCCL"], "Did you mean 'nccl'"),
        (["cpu"], ["gloo", "glo"], "Unknown backend 'glo'"),
        (None, ["fake"], "Unknown backend 'fake'"),
        (["cuda:1"], None, "write 'cuda' in place of 'cuda:1'"),
        (["cpu"], ["nccl"], "nccl runs on cuda.*use backend 'gloo' with cpu"),
        ([], None, "list of devices is empty"),
        (None, [], "list of backends is empty"),
        (None, ["gloo,nccl"], "give a list"),
        (None, ["cpu:"], "neither one name nor a pairing"),
        (None, ["cpu:gloo,cuda:ncl"], "Did you mean 'nccl'"),
        (None, ["cpu:nccl"], "pairs cpu with nccl, which runs on cuda"),
        (None, ["cuda:gloo,rocm:nccl"], "names cuda twice"),
        (None, ["cpu:mpi"], "Write 'mpi' alone"),
    ],
)
def test_bad_names(devices, backends, message):
    with pytest.raises(UsageError, match=message):
        pairs(devices, backends)


def test_a_pairing_is_made_of_its_members():
    row = backend_of("cpu:gloo-tls, rocm:nccl")
    assert (row.torch_name, row.devices) == (BOTH, ("cuda", "cpu"))
    assert row.binds_device and not row.shares_devices
    assert "monitored_barrier" in row.ops("cpu") and "monitored_barrier" not in row.ops("cuda")


def test_a_vendor_replaces_our_row_but_not_the_defaults(install):
    install(
        """
        HPU, CPU = Device("hpu", backend="ucc"), Device("cpu", backend="ucc")
        UCC, GLOO = Backend("ucc", devices=("hpu",)), Backend("gloo", devices=("hpu",))
        """,
        devices=["hpu", "cpu"],
        backends=["ucc", "gloo"],
    )
    assert pairs(["hpu", "cpu"], None) == [("hpu", "ucc"), ("cpu", "gloo")]
    assert pairs(None, ["ucc", "gloo"]) == [("hpu", "ucc"), ("cpu", "gloo")]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise OSError('no libacme.so')", "no libacme.so\nRepair or uninstall acme"),
        ("ACME = 3", "must be an everyrank.Device named 'acme', but acme:ACME is 3"),
        ("ACME = Device('other', backend='gloo')", "must be an everyrank.Device named 'acme'"),
    ],
)
def test_a_broken_package_is_named_and_harms_no_other_device(install, source, message):
    install(source, devices=["acme"])
    assert pairs(["cpu", "cuda"], None) == [("cpu", "gloo"), ("cuda", "nccl")]
    with pytest.raises(UsageError, match=message):
        device_of("acme")


def test_two_packages_may_not_claim_one_name(install):
    for package in ("first", "second"):
        install("ACME = Device('acme', backend='gloo')", package=package, devices=["acme"])
    with pytest.raises(UsageError, match=r"published by (first and second|second and first)"):
        device_of("acme")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Backend("x", devices="cpu"), r"Write devices=\('cpu',\)"),
        (lambda: Backend("x", devices=()), "names no device"),
        (lambda: Backend("x", devices=("cpu",), ops="send"), r"Write ops=\('send',\)"),
        (lambda: Backend("x", devices=("cpu",), launcher="srun"), "Use 'mpirun' or None"),
        (lambda: Device("x", backend="gloo", visible="X"), r"Write visible=\('X',\)"),
    ],
)
def test_bad_rows(make, message):
    with pytest.raises(UsageError, match=message):
        make()


def test_a_cpu_world_needs_no_torch_no_child_and_no_search_for_vendors():
    in_new_interpreter(
        """
        import sys
        from everyrank._rank import platform
        from everyrank._core.model.spec import WorldSpec

        started = []
        sys.addaudithook(lambda event, _: event in ("os.fork", "subprocess.Popen") and started.append(event))
        assert platform.pairs(None, None) == platform.pairs(["cpu"], ["gloo"]) == [("cpu", "gloo")]
        assert platform.all_ranks("cpu") == 2
        assert platform.missing(WorldSpec()) is None
        with platform.reserve(WorldSpec()):
            assert platform.initialised() is None
        assert not started and "torch" not in sys.modules
        assert platform.vendors._published.cache_info().misses == 0
        """
    )


def test_auto_says_when_it_passes_over_a_broken_device(install, built_for):
    built_for()
    install('ACME = Device("acme", backend="gloo", count=lambda: 1 / 0)', devices=["acme"])
    with pytest.warns(UserWarning, match="passes over acme, which could not be counted: ZeroDivisionError"):
        warnings.simplefilter("error")
        assert pairs(["auto"], None) != [("acme", "gloo")]
