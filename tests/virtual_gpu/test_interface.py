"""How tests and scripts ask for virtual GPUs, who then sees them, and how a result says so."""

import os

import pytest
from support.project import Project

import everyrank
from everyrank._core.model.virtual_hardware import VirtualHardware
from everyrank._front.api.script import script_spec
from everyrank._front.api.specs import make_spec
from everyrank._front.cli.main import main

PROPERTY = "everyrank-virtual-gpus"

COMMON = """
    import os, subprocess, sys
    import pytest, torch, torch.distributed as dist
    import everyrank

    AT_IMPORT = torch.cuda.device_count()

    def reduces(world):
        total = torch.ones(1, device="cuda")
        dist.all_reduce(total)
        assert (total.item(), total.device, dist.get_backend()) == (world.size, world.device, "nccl")
        return torch.cuda.device_count()

    def in_a_child():
        code = "import torch; print(torch.cuda.device_count(), torch.ones(2).cuda().sum().item())"
        return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()

    def race():
        x = torch.ones(2, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            x.add_(1)
"""

WITH_THE_FLAG = """
    from common import *

    CAPABILITY = torch.cuda.get_device_capability()

    @pytest.mark.skipif(AT_IMPORT < 3, reason="needs GPUs")
    @pytest.mark.parametrize("turn", [1, 2])
    def test_unmarked(turn):
        assert torch.cuda.mem_get_info()[1] == 1 << 20
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1 << 20, device="cuda")
        with pytest.raises(RuntimeError, match="stream-race"):
            race()
            torch.cuda.synchronize()

    def test_an_ignored_code_in_an_unmarked_test():
        torch.ones(2, device="cuda").to("cpu", non_blocking=True).tolist()

    @pytest.mark.ranks(2)
    def test_the_flag_chooses_no_device(world):
        assert (world.device.type, world.backend, torch.cuda.device_count()) == ("cpu", "gloo", 3)

    @pytest.mark.ranks("all", device="auto")
    def test_all(world):
        assert reduces(world) == world.size == 3

    @pytest.mark.ranks(6, nodes=2, device="cuda")
    def test_two_nodes(world):
        assert reduces(world) == 3 and world.device.index == world.rank % 3

    @pytest.mark.ranks(4, device="cuda")
    def test_too_many():
        pass

    @pytest.mark.ranks(2, device="cuda", env={"CUDA_VISIBLE_DEVICES": "2,1"})
    def test_fewer_visible(world):
        assert reduces(world) == 2

    @pytest.mark.ranks(2, device="cuda", engine="thread")
    def test_threads():
        pass

    def draw(world):
        return torch.rand(1, device="cuda").item()

    def test_run():
        assert everyrank.run(reduces, 2, device="cuda") == [3, 3]
        draws = [everyrank.run(draw, 2, device="cuda") for _ in range(2)]
        assert draws[0] == draws[1] and draws[0][0] != draws[0][1]

    def _spawned(rank, store, racing):
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2)
        total = torch.ones(1, device="cuda")
        dist.all_reduce(total)
        assert total.item() == 2
        if racing:
            race()
        dist.destroy_process_group()

    @pytest.mark.parametrize("racing", [False, True])
    def test_spawned(tmp_path, racing):
        torch.multiprocessing.spawn(_spawned, (tmp_path / "store", racing), nprocs=2)
"""

WITH_THE_KEYWORD = """
    from common import *

    def has_none():
        ours = "everyrank._virtual_gpu", "EVERYRANK_VIRTUAL"
        return not [name for name in (*sys.modules, *os.environ) if name.startswith(ours)]

    @pytest.mark.ranks(2, virtual_gpus=2)
    def test_fork(world):
        assert reduces(world) == AT_IMPORT == 2
        assert not [name for name in os.environ if name.startswith("EVERYRANK_LEASED")]

    @pytest.mark.ranks(1, virtual_gpus=2, virtual_gpu_memory="1.5KiB", engine="spawn")
    def test_spawn(world):
        assert reduces(world) == AT_IMPORT == 2 and torch.cuda.mem_get_info()[1] == 1536

    @pytest.mark.ranks(1, virtual_gpus=2, env={"PYTHONPATH": os.pathsep.join(sys.path)})
    def test_a_child_of_a_rank():
        assert in_a_child() == ["2", "2.0"]

    @pytest.mark.ranks(2, virtual_gpus=2, engine="pool")
    @pytest.mark.parametrize("turn", [1, 2])
    def test_pool(world, turn):
        assert reduces(world) == 2
        assert vars(sys).setdefault("first_turn", turn) == 1

    @pytest.mark.ranks(2)
    def test_a_later_world():
        assert has_none()

    def test_the_pytest_process():
        assert not torch.cuda.is_initialized() and "everyrank._virtual_gpu.runtime" not in sys.modules
        assert "EVERYRANK_VIRTUAL_GPUS" not in os.environ

    def test_a_script(tmp_path):
        script = tmp_path / "script.py"
        script.write_text("import torch; print(torch.cuda.device_count(), torch.cuda.current_device())")
        assert [rank.stdout for rank in everyrank.run_script(script, 3, virtual_gpus=2)] == ["2 0\\n"] * 3
"""


@pytest.fixture(scope="module")
def flagged(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("flag"), common=COMMON, test_it=WITH_THE_FLAG)
    project.configure(
        "ranks_virtual_gpus = 1\nranks_virtual_gpu_memory = 1MiB\nranks_ignore = unfinished-copy\n"
    )
    # The variable is about real GPUs, and a CI job may well hide them all.
    return project.pytest("--ranks-virtual-gpus=3", "--ranks-fast-spawn", CUDA_VISIBLE_DEVICES="")


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("keyword"), common=COMMON, test_it=WITH_THE_KEYWORD).pytest()


@pytest.mark.parametrize(
    "name",
    [
        "unmarked[1]",
        "unmarked[2]",
        "an_ignored_code_in_an_unmarked_test",
        "the_flag_chooses_no_device[ranks2]",
        "all[ranksall]",
        "two_nodes[ranks6]",
        "fewer_visible[ranks2]",
        "run",
        "spawned[False]",
    ],
)
def test_the_flag_supplies_the_hardware(flagged, name):
    assert flagged.expect(f"test_{name}", "passed").properties[PROPERTY] == "3 virtual GPUs of 1 MiB"


def test_what_the_flag_cannot_run(flagged):
    flagged.expect("test_too_many[ranks4]", "skipped", "needs 4 cuda devices, found 3 virtual")
    flagged.expect("test_threads[ranks2]", "error", "The thread engine stands in for gloo on the CPU")


def test_a_race_fails_a_test_that_spawns_its_own_ranks(flagged):
    flagged.expect("test_spawned[True]", "failed", "[stream-race]")


def test_using_cuda_on_import_does_not_prevent_forking(flagged):
    assert "slower spawn engine" not in flagged.output


def test_the_header_and_the_summary_say_so(flagged, marked):
    assert "everyrank: 3 virtual GPUs of 1 MiB on each node, in place of any real ones" in flagged.output
    assert "everyrank: 9 tests passed with virtual GPUs, not with real ones." in flagged.output
    assert "everyrank: 5 of the tests will run on virtual GPUs of their own" in marked.output
    assert "everyrank: 6 tests passed with virtual GPUs, not with real ones." in marked.output


@pytest.mark.parametrize(
    "name", ["fork[ranks2]", "spawn[ranks1]", "a_child_of_a_rank[ranks1]", "pool[ranks2-2]", "a_script"]
)
def test_the_keyword_gives_one_world_its_gpus(marked, name):
    assert marked.expect(f"test_{name}", "passed").properties[PROPERTY].startswith("2 virtual GPUs")


@pytest.mark.parametrize("name", ["a_later_world[ranks2]", "the_pytest_process"])
def test_they_do_not_leak(marked, name):
    assert PROPERTY not in marked.expect(f"test_{name}", "passed").properties


def test_the_keyword_implies_cuda():
    def chosen(size=2, **keywords):
        spec = make_spec(size, {"device": ("cpu",), "backend": ("gloo",)}, **keywords)
        return spec.size, spec.device, spec.backend

    assert chosen(virtual_gpus=2) == (2, "cuda", "gloo")
    assert chosen(virtual_gpus=2, device="cpu") == (2, "cpu", "gloo")
    assert chosen("all", virtual_gpus=3, nodes=2, backend="nccl") == (6, "cuda", "nccl")
    assert chosen(4, virtual_gpus=1, share_devices=True) == (4, "cuda", "gloo")
    assert script_spec(2, virtual_gpus=1, device="auto").backend == "nccl"


def test_a_process_that_has_them_gives_them_to_its_worlds(monkeypatch):
    monkeypatch.setenv("EVERYRANK_VIRTUAL_GPUS", "4")
    assert make_spec(2, virtual_gpu_memory=512).virtual == VirtualHardware(4, 512)
    monkeypatch.setenv("EVERYRANK_VIRTUAL_GPUS", "many")
    with pytest.raises(everyrank.UsageError, match="EVERYRANK_VIRTUAL_GPUS must be a whole number"):
        make_spec(2)


def test_a_model_brings_its_memory_unless_one_is_given(monkeypatch):
    for name, value in VirtualHardware(2).variables().items():
        monkeypatch.setenv(name, value)
    assert str(make_spec(2, virtual_gpu_model="h200").virtual) == "2 virtual H200s of 143155 MiB"
    assert make_spec(2, virtual_gpu_model="h200", virtual_gpu_memory=512).virtual.capacity == 512


@pytest.mark.parametrize(
    ("given", "size"), [("2GiB", 2 << 30), ("1.5 kb", 1500), ("500MB", 500_000_000), ("7", 7), (9, 9)]
)
def test_sizes(given, size):
    assert make_spec(2, virtual_gpus=2, virtual_gpu_memory=given).virtual.memory == size


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        *[({"virtual_gpus": count}, "whole number from 1 to 64") for count in (0, 65, "2", True)],
        *[
            ({"virtual_gpus": 2, "virtual_gpu_memory": size}, 'such as "2GiB"')
            for size in ("2G", "lots", "-1GiB", "0GiB", "9999999TiB", 1.5, 0, "")
        ],
        ({"virtual_gpus": 1}, "needs 2 cuda devices, found 1 virtual. Raise virtual_gpus"),
        ({"virtual_gpus": 2, "engine": "thread"}, "need ranks that are processes"),
        ({"virtual_gpu_memory": "1GiB"}, "Ask for them too"),
        ({"virtual_gpu_model": "h100"}, "Ask for them too"),
        ({"virtual_gpus": 2, "virtual_gpu_model": "H10"}, "model of GPU 'H10'"),
    ],
)
def test_what_makes_no_sense_is_refused(keywords, words):
    with pytest.raises(everyrank.UsageError, match=words):
        make_spec(2, **keywords)


@pytest.mark.parametrize(
    ("arguments", "environment", "words"),
    [
        (["--ranks-virtual-gpus=99"], {}, "--ranks-virtual-gpus: virtual_gpus must be a whole number"),
        (["-o", "ranks_virtual_gpus=two"], {}, "ranks_virtual_gpus in the configuration file"),
        (["--ranks-virtual-gpus=2"], {"CXX": "no-such-compiler"}, "which was not found. Install one"),
        (["--ranks-virtual-gpus=2", "--ranks-job=gpu-distributed"], {}, "is for real GPUs"),
    ],
)
def test_a_run_that_cannot_have_them_stops_at_once(tmp_path, arguments, environment, words):
    project = Project(tmp_path, test_it="def test_it(): pass")
    project.write(
        "pyproject.toml", '[[tool.everyrank.ci.runners]]\nlabel = "gpu"\ndevice = "cuda"\ndevices = 2'
    )
    run = project.pytest(*arguments, **environment)
    assert run.code == pytest.ExitCode.USAGE_ERROR and words in run.output, run.output


def test_zero_switches_the_key_off_and_nothing_is_imported(tmp_path):
    project = Project(
        tmp_path,
        test_it="""
        import os, sys
        def test_it():
            assert "EVERYRANK_VIRTUAL_GPUS" not in os.environ
            assert not {"torch", "everyrank._virtual_gpu"} & sys.modules.keys()
        """,
    )
    project.configure("ranks_virtual_gpus = 2\n")
    project.pytest("--ranks-virtual-gpus=0").expect_all_passed(1)


def test_the_command_says_that_its_gpus_are_virtual(tmp_path, capfd):
    (tmp_path / "script.py").write_text("import torch; print(torch.cuda.mem_get_info()[1] >> 30, 'GiB')")
    assert main(["run", "-n", "1", "--virtual-gpus", "3", str(tmp_path / "script.py")]) == 0
    out, err = capfd.readouterr()
    assert "80 GiB" in out and "running on 3 virtual GPUs of 80 GiB, not on real ones" in err


def test_the_doctor_builds_nothing_unasked(tmp_path, monkeypatch):
    from everyrank._front.cli.doctor import _virtual

    monkeypatch.setenv("EVERYRANK_CACHE_DIR", str(tmp_path))
    assert "everyrank doctor --virtual-gpus" in _virtual(False, 60).text
    assert not [name for _, _, names in os.walk(tmp_path) for name in names if name != "lock"]
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "apt install g++" in _virtual(False, 60).text
