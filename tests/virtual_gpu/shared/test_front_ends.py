"""How users ask for shared GPUs. torch only pretends to have CUDA, so ranks call the stand-ins by hand."""

import sys
import uuid

import pytest
from support.platforms import forget
from support.project import Project

from everyrank import UsageError
from everyrank._core.model.shared_hardware import SharedHardware
from everyrank._front.api.conformance import target_of
from everyrank._front.api.script import script_spec
from everyrank._front.api.specs import make_spec
from everyrank._front.cli import doctor
from everyrank._front.cli.main import main
from everyrank._rank import platform
from everyrank._rank.platform import needs, shared_gpus, torch_build
from everyrank._rank.platform.locks import try_lock
from everyrank._rank.platform.probes import Survey
from everyrank._tools.conform.catalogue import catalogue
from everyrank._virtual_gpu import cache, shared

CUDA = {"__version__": "2.13.0", "cuda": "13.0"}
PRETEND = f"from everyrank._rank.platform import torch_build\ntorch_build._facts = lambda: {CUDA}"
COUNT = "import ctypes; print(ctypes.CDLL('libcaller.so').linked_count())"
TESTS = f"""
    import ctypes, os, subprocess, sys, pytest
    from everyrank._rank.platform.locks import try_lock

    def count():
        return ctypes.CDLL("libcaller.so").linked_count()

    def listed():
        found = ctypes.c_uint()
        ctypes.CDLL("libnvidia-ml.so.1").nvmlDeviceGetCount_v2(ctypes.byref(found))
        return found.value

    def check(gpus):
        assert count() == gpus and not try_lock("cuda device " + os.environ["EVERYRANK_SHARED_CARD"])
        assert subprocess.check_output([sys.executable, "-c", {COUNT!r}]) == b"%d\\n" % gpus

    AT_COLLECTION = listed()

    @pytest.mark.ranks(2, device="cpu", shared_gpus=3)
    @pytest.mark.parametrize("engine", [0, pytest.param(1, marks=pytest.mark.ranks(engine="spawn"))])
    def test_own(engine):
        check(3)

    @pytest.mark.ranks(2, device="cpu", shared_gpus=3, env={{"CUDA_VISIBLE_DEVICES": "2"}})
    def test_own_mask():
        check(1)

    @pytest.mark.ranks(2)
    def test_ranks_of_the_run():
        check(4)

    def test_process_of_the_run():
        assert AT_COLLECTION == 4
        check(4)
"""


@pytest.fixture
def cards(asked, monkeypatch):
    """The entries of two, which no other run of these tests leases."""

    def start_afresh():
        for cached in (shared_gpus.library, shared_gpus._visible_cards, shared_gpus._check_room):
            cached.cache_clear()
        forget()

    names = [f"GPU-{uuid.uuid4()}" for _ in range(2)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(names))
    monkeypatch.setattr(torch_build, "_facts", lambda: CUDA)
    start_afresh()
    yield names
    start_afresh()


@pytest.fixture
def project(cards, tmp_path):
    return Project(tmp_path / "project", pretend=PRETEND, test_it=TESTS)


def test_a_marker_gives_them_to_its_ranks_and_to_what_those_start(project, cards, asked):
    run = project.pytest("-k", "own", plugins=["pretend"])
    run.expect_all_passed(3)
    assert "3 of the tests will run on shared GPUs" in run.output
    assert "3 tests passed with shared GPUs, not with several cards" in run.output
    assert (
        run["test_own_mask[ranks2]"].properties["everyrank-shared-gpus"] == "3 shared GPUs of one real card"
    )
    assert {line for line in asked() if line.startswith("cuInit")} == {
        f"cuInit {','.join(cards)}",
        f"cuInit {cards[0]}",
    }


def test_the_flag_gives_them_to_the_whole_run_on_a_card_that_is_free(project, cards, asked):
    release = try_lock(f"cuda device {cards[0]}")
    run = project.pytest("--ranks-shared-gpus=4", "-k", "of_the_run", plugins=["pretend"])
    release()
    run.expect_all_passed(2)
    assert run.output.count("everyrank: 4 shared GPUs of one real card on each node") == 1
    assert "2 tests passed with shared GPUs" in run.output
    assert "everyrank-shared-gpus" in run["test_process_of_the_run"].properties
    assert f"cuInit {cards[0]}" not in asked()


def test_a_pytest_that_cannot_start_again_says_what_to_do(project):
    project.configure("ranks_shared_gpus = 2")
    run = project.python("-c", "import pytest; pytest.main(['-p', 'pretend', '-p', 'everyrank'])")
    assert "everyrank exec --check off --shared-gpus 2 -- COMMAND" in run.output


def test_exec(cards, capfd):
    script = f'{sys.executable} -c "{COUNT}"; CUDA_VISIBLE_DEVICES=1,4 {sys.executable} -c "{COUNT}"'
    assert main(["exec", "--check=off", "--shared-gpus=5", "sh", "-c", script]) == 0
    out, err = capfd.readouterr()
    assert out == "5\n2\n" and "running on 5 shared GPUs of one real card, not on several cards" in err
    try_lock(f"cuda device {cards[0]}")()


def test_each_node_has_all_of_them_and_a_script_chooses_for_itself(cards):
    spec = make_spec("all", shared_gpus=2, nodes=2)
    assert (spec.size, spec.device, spec.backend, platform.missing(spec)) == (4, "cuda", "nccl", None)
    with (
        platform.reserve(spec) as here,
        platform.reserve(script_spec(3, shared_gpus=2), loopback=False) as far,
    ):
        assert here.indices == (0, 1, 0, 1) and far.indices == (None,) * 3
        assert [held.env[shared.CARD] for held in (here, far)] == cards
        assert here.env["CUDA_VISIBLE_DEVICES"] == "0,1"
        assert [shared.ON_CLUSTER in held.env for held in (here, far)] == [False, True]


@pytest.mark.parametrize(
    ("found", "keywords", "gpus"),
    [
        (2, {"share_devices": True}, 3),
        (1, {"share_devices": True, "backend": "cpu:gloo,cuda:nccl"}, 3),
        (3, {"share_devices": True}, None),
        (0, {"share_devices": True}, None),
        (2, {"share_devices": True, "backend": "gloo"}, None),
        (2, {}, None),
    ],
)
def test_nccl_ranks_that_may_share_get_them_when_cards_are_too_few(cards, monkeypatch, found, keywords, gpus):
    monkeypatch.setattr(needs, "survey_device", lambda *_: Survey(found))
    monkeypatch.setattr(needs, "survey_backend", lambda *_: Survey(1))
    spec = make_spec(3, device="cuda", **keywords)
    assert spec.shared == (gpus and SharedHardware(gpus))
    assert bool(platform.missing(spec)) is (not found or not keywords)
    if not keywords:
        assert "share_devices=True" in platform.missing(spec)


@pytest.mark.parametrize(
    ("variables", "keywords", "phrase"),
    [
        ({"CUDA_VISIBLE_DEVICES": ""}, {}, "need an NVIDIA card .*no CUDA-capable device is detected"),
        ({"STAND_IN_GIB": "3"}, {"shared_gpus": 4}, "need about 4 GiB, and card GPU-.* has 3.0 GiB free"),
        ({"STAND_IN_GIB": "3"}, {"nodes": 2}, "need about 4 GiB"),
        ({"STAND_IN_MODE": "3"}, {}, "admits one process"),
        ({"CC": "no-such-compiler"}, {}, "CC names 'no-such-compiler', which was not found"),
        ({"CC": "false"}, {}, "did not compile"),
        ({cache.CACHE_VARIABLE: "/a b"}, {}, "LD_PRELOAD cannot name"),
        ({}, {"virtual_gpus": 2}, "Both 2 virtual GPUs .* and 2 shared GPUs"),
        ({"EVERYRANK_VIRTUAL_GPUS": "2"}, {}, "only one kind"),
        ({}, {"shared_gpus": 1}, "needs 2 cuda devices, found 1 shared. Raise shared_gpus"),
        ({}, {"shared_gpus": 65}, "from 1 to 64"),
        ({}, {"device": "rocm"}, "never been tried with ROCm"),
        ({}, {"engine": "thread"}, "Shared GPUs need ranks that are processes"),
    ],
)
def test_what_is_in_the_way_is_named_before_any_rank_starts(cards, monkeypatch, variables, keywords, phrase):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with (
        pytest.raises(UsageError, match=phrase),
        platform.reserve(make_spec(2, **{"shared_gpus": 2, **keywords})),
    ):
        pass


@pytest.mark.parametrize(("facts", "phrase"), [({}, "built without CUDA"), ({"hip": "6.4"}, "ROCm")])
def test_another_build_of_torch_is_refused_by_every_command(cards, monkeypatch, capfd, facts, phrase):
    monkeypatch.setattr(torch_build, "_facts", lambda: {"__version__": "2.13.0", **facts})
    for command in (["run", __file__], ["compare", __file__], ["exec", "true"], ["conform", "--ranks=2"]):
        assert main([command[0], "--shared-gpus=2", *command[1:]]) == 2
        assert phrase in capfd.readouterr().err
    line = doctor._shared(60)
    assert line.state == doctor.ABSENT and phrase in line.text


def test_a_conformance_case_repeats_on_them(cards):
    target = target_of(2, 20, (), backend="nccl", shared_gpus=4)
    assert "shared_gpus=4" in target.script(catalogue([2])[0])


def test_conform_takes_the_sizes_that_fit(capsys):
    assert main(["conform", "--shared-gpus=2", "--list"]) == 0
    listed = capsys.readouterr().out
    assert "ranks2" in listed and "ranks3" not in listed
