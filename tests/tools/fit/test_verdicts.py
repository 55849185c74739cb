"""What a prediction concludes, what it guesses, and what it keeps from the program's files."""

import collections
import contextlib
import json
import os
import resource
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint

import everyrank
from everyrank._front.cli.main import main

GiB = 1 << 30
TRAINING = """
import itertools, torch
from torch import nn
model = nn.Sequential(nn.Linear(32768, 32768, bias=False), nn.ReLU()).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
for step in itertools.count():
    print("step", step)
    model(torch.randn(8192, 32768, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture
def fit(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(script, *options):
        Path("train.py").write_text(textwrap.dedent(script))
        status = main(["fit", *options, "train.py"])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(("memory", "close"), [("31GiB", True), ("33GiB", False)])
def test_less_room_than_the_error_is_a_close_call(fit, memory, close):
    script = "import torch; torch.empty(30 << 30, dtype=torch.int8, device='cuda')"
    status, text = fit(script, "--virtual-gpu-memory", memory)
    assert (status, "within the prediction's error" in text) == (0, close)


def test_a_run_that_does_not_fit_goes_on_and_says_by_how_much(fit):
    status, text = fit(TRAINING, "--virtual-gpu-memory", "10GiB", "--json", "f.json", "--report", "f.html")
    assert status == 1
    assert "It does not fit: rank 0 needs" in text
    assert "step 2" in text
    assert "step 3\n" not in text
    document = json.loads(Path("f.json").read_text())
    (only,) = document["classes"]
    assert (document["version"], document["verdict"]) == (1, "does not fit")
    assert document["room"] == 10 * GiB - only["reserved"] - only["allowance"]["context"] < -2 * GiB
    peak = only["peak"]
    assert (peak["step"], peak["phase"], peak["line"], peak["module"]) == (2, "backward", "train.py:8", "0")
    assert [peak["by_kind"][kind] for kind in ("weights", "gradients", "optimizer state")] == [4 * GiB] * 3
    assert sum(peak["by_kind"].values()) == only["allocated"]
    assert "<polygon" in Path("f.html").read_text()


@pytest.mark.parametrize(
    ("script", "options", "status", "phrase"),
    [
        (TRAINING, ["--steps", "1"], 0, "Only one optimizer step ran"),
        ("import torch; torch.ones(3)", [], 2, "put no tensor on a GPU"),
        ("import torch; torch.ones(3).cuda(); 1 / 0", [], 2, "ZeroDivisionError"),
        (
            TRAINING.replace("for step", "spare = torch.optim.SGD(model.parameters())\nfor step"),
            [],
            2,
            "py:6 never",
        ),
        ("", ["-n", "12"], 2, "12 ranks cannot be spread evenly"),
        ("", ["--run-ranks", "1"], 2, "a list of ranks below 1"),
        ("", ["--json", "no/such.json"], 2, "cannot be written"),
        (
            """
            import torch
            error = torch.randn(1 << 20, device="cuda").abs().max()
            while error > 0.1:
                error = error * 1
            """,
            [],
            2,
            "train.py:4 seems to loop on a value that was not computed",
        ),
    ],
    ids=["one step", "no GPU", "error", "idle optimizer", "nodes", "ranks", "file", "loop"],
)
def test_statuses(fit, script, options, status, phrase):
    found, text = fit(script, *options)
    assert (found, phrase in text) == (status, True), text


def test_the_run_goes_on_until_each_optimizer_has_had_its_turns():
    def program(world):
        critic, generator = nn.Linear(8, 8).cuda(), nn.Linear(16384, 16384, bias=False).cuda()
        optimizers = [torch.optim.SGD(each.parameters(), momentum=0.9) for each in (critic, generator)]
        while True:
            for model, optimizer in [(critic, optimizers[0])] * 5 + [(generator, optimizers[1])]:
                model(torch.ones(model.in_features, device="cuda")).sum().backward()
                optimizer.step()
                optimizer.zero_grad()

    assert everyrank.assert_fits(program, 1)[0].allocated // GiB == 3


@pytest.mark.parametrize(
    ("kept", "steps", "fits"), [(100, 3, False), (4, 3, False), (4, 7, True), (1, 3, True)]
)
def test_memory_that_grows_with_every_step(kept, steps, fits):
    def program(world):
        model, outputs = nn.Linear(8, 32768).cuda(), collections.deque(maxlen=kept)
        optimizer = torch.optim.AdamW(model.parameters())
        while True:
            outputs.append(model(torch.randn(8192, 8, device="cuda")).detach())
            model.weight.sum().backward()
            optimizer.step()

    doubt = pytest.raises(
        everyrank.UsageError, match=r"keeps 1,024 MiB more in every step, made at \S+py:\d+"
    )
    with contextlib.nullcontext() if fits else doubt:
        everyrank.assert_fits(program, 1, steps=steps)


@pytest.mark.parametrize(("gives_back", "fits"), [(False, False), (True, True)])
def test_what_ranks_put_on_anothers_gpu_counts_there(gives_back, fits):
    def program(world):
        own = torch.empty(1, device="cuda")
        stray = torch.empty(20 * GiB, dtype=torch.uint8, device="cuda:0") if world.rank % 3 else None
        if gives_back:
            del stray
            torch.cuda.empty_cache()
        nn.Linear(1, 1).cuda()(own).backward()
        torch.empty(50 * GiB, dtype=torch.uint8, device="cuda")

    failure = pytest.raises(AssertionError, match=r"40.00 GiB that ranks 1-2 put on rank 0's GPU")
    with contextlib.nullcontext() if fits else failure:
        everyrank.assert_fits(program, 9, virtual_gpus=3, ignore="foreign-device")


def test_masks_decide_shapes_as_in_a_real_run():
    def program(world):
        tokens = torch.arange(1 << 17, device="cuda")
        chosen = torch.rand(1 << 17, device="cuda") < 0.15
        assert len(tokens[chosen]) == pytest.approx(0.15 * (1 << 17), rel=0.1)
        for device in ("cpu", "cuda"):
            mask = torch.ones(32, 4096, device=device)
            mask[:, 4000:] = 0
            assert mask.cuda().sum(1).max() == 4000
        unknown = torch.randn(1 << 17, device="cuda") > 0
        assert len(tokens[unknown]) == len(torch.empty(1 << 17, 8, device="cuda")[unknown]) == 1 << 17

    everyrank.assert_fits(program, 1)


def test_an_object_that_is_too_large_to_carry_is_named():
    def program(world):
        dist.all_gather_object([None, None], bytes(20 << 20))

    with pytest.raises(everyrank.UsageError, match=r"py:\d+ sends an object of over 16 MiB"):
        everyrank.assert_fits(program, 2)


def test_a_program_finds_again_what_it_saved(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")

    def program(world):
        import sqlite3

        os.chdir(tmp_path)
        model = nn.Linear(8192, 8192).cuda()
        os.mkdir("new")
        torch.save(model.state_dict(), "new/model.pt")
        safetensors.save_file(model.state_dict() | {"step": torch.tensor(7)}, "new/model.safetensors")
        os.remove("latest")
        os.symlink("new", "latest")
        shutil.copytree("latest", "best")
        for folder in ("latest", "best"):
            model.load_state_dict(torch.load(f"{folder}/model.pt", "cpu", mmap=True))
            state = safetensors.load_file(f"{folder}/model.safetensors")
            assert state.pop("step") == 7
            model.load_state_dict(state)
        with contextlib.closing(sqlite3.connect("runs.db")) as database:
            database.execute("create table losses(loss)")

    (tmp_path / "old").mkdir()
    (tmp_path / "old/model.pt").write_text("real")
    (tmp_path / "latest").symlink_to("old")
    everyrank.assert_fits(program, 1)
    assert sorted(os.listdir(tmp_path)) == ["latest", "old"]
    assert (tmp_path / "latest/model.pt").read_text() == "real"


def test_a_budget():
    def program(world):
        torch.empty((1 + world.rank) << 20, device="cuda")

    with pytest.raises(AssertionError, match=r"rank 1 needs 2\.0 MiB more"):
        everyrank.assert_fits(program, 2, virtual_gpu_memory="6MiB")


@pytest.mark.parametrize("own_groups", [False, True])
def test_uneven_shards_that_would_hang_are_found_among_512_ranks(own_groups):
    def program(world):
        group = dist.new_subgroups(64)[0] if own_groups else None
        rows = torch.empty(1_000_001, 4096, device="meta").chunk(world.size)[world.rank]
        dist.all_reduce(torch.ones(rows.shape, device="cuda"), group=group)

    with pytest.raises(everyrank.WorldError, match=r"(?s)would hang.*argument-mismatch.*rank 511 "):
        everyrank.assert_fits(program, 512)


def test_a_deadlock_names_the_ranks_by_their_own_numbers():
    def program(world):
        if world.rank:
            dist.barrier()

    with pytest.raises(everyrank.WorldError, match=r"(?s)would hang.*[Rr]ank 63.*peer-finished"):
        everyrank.assert_fits(program, 64)


def test_what_stand_ins_answer(capsys):
    def program(world):
        tokens, mean = torch.tensor([7], device="cuda"), torch.tensor([2.0], device="cuda")
        dist.all_reduce(tokens)
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        assert (tokens.item(), mean.item()) == (7 * 64, 2)
        for group in (None, dist.new_group(backend="gloo")):
            names, sent = [None] * 64, [f"from {world.rank}"]
            dist.all_gather_object(names, "x" * world.rank, group)
            dist.broadcast_object_list(sent, 5, group)
            assert (names[0], names[5], names[63], sent) == ("", "x" * 5, "x" * 63, ["from 5"])
            assert None not in names
            dist.barrier(group)

    assert len(everyrank.assert_fits(program, 64)) == 64
    text = capsys.readouterr().out
    assert "only ranks 0, 5, 63 ran" in text
    assert "an answer for ranks that did not run" in text


def test_all_ranks_run_where_stand_ins_will_not_do(capsys):
    def program(world):
        found = [None] * world.size
        dist.all_gather_object(found, world.rank)
        assert found == list(range(world.size))

    everyrank.assert_fits(program, 9, virtual_gpus=3)
    assert "All 9 ranks ran" in capsys.readouterr().out


def test_a_wait_in_the_store_for_a_rank_that_does_not_run_ends():
    def program(world):
        sys.modules["everyrank._tools.fit.store"].PATIENCE = 0
        dist.distributed_c10d._get_default_store().get("from rank 7")

    with pytest.raises(everyrank.UsageError, match="waits in the store for 'from rank 7'"):
        everyrank.assert_fits(program, 512)


def test_values_that_were_not_computed_are_stated_and_listed(fit):
    status, text = fit(
        """
        import torch
        x = torch.randn(4096, 4096, device="cuda")
        assert torch.arange(1 << 20, device="cuda").sum().item() == (1 << 19) * ((1 << 20) - 1)
        assert (torch.full([9], 2.0, device="cuda") ** 2).sum().item() == 36
        assert x.isfinite().all() and not x.isnan().any()
        assert (2 * x.mean()).cpu().numpy() == 2
        assert x[:, :64].topk(8).indices.flatten().float().histc(64, 0, 63).tolist() == [512] * 64
        assert len(x[x[:, 0] > 0]) == 4096
        assert x[0, :2].tolist() == [1, 1]
        assert torch.nn.utils.get_total_norm([x] * 1000) < 0.1
        assert (torch.arange(1 << 18, device="cuda").view(64, -1) > 5).float().sum(1).min().item() == 4090
        """
    )
    assert status == 0, text
    listed = {line.split()[0] for line in text.splitlines() if line.startswith("  train.py:")}
    assert listed == {f"train.py:{number}:" for number in range(6, 12)}


def test_the_programs_files_stay_as_they_were(tmp_path):
    def program(world):
        os.chdir(tmp_path)
        state = nn.Linear(8192, 8192).cuda().state_dict()
        torch.save(state, "run/last.pt")
        assert torch.load("run/last.pt")["weight"].shape == (8192, 8192)
        torch.export.save(torch.export.export(nn.ReLU(), (torch.ones(1),)), "run/model.pt2")
        checkpoint.save(state, checkpoint_id="run/old")
        checkpoint.load(state, checkpoint_id="run/old")
        os.makedirs("run/new.tmp")
        with open("run/new.tmp/model.pt", "wb") as file:
            torch.save(state, file)
        os.rename("run/new.tmp", "run/new")
        assert os.listdir("run/new") == ["model.pt"]
        with open("run/log", "a") as log:
            log.write(" and more")
        assert Path("run/log").read_text() == "real and more"
        os.symlink("old", "run/latest")
        Path("run/latest/weights").write_text("made up")
        os.replace("run/log", "run/old/weights")
        shutil.rmtree("run/old")
        assert sorted(path.name for path in Path("run").glob("*")) == [
            "last.pt",
            "latest",
            "model.pt2",
            "new",
        ]

    (tmp_path / "run/old").mkdir(parents=True)
    for name in ("last.pt", "log", "model.pt2", "old/weights", "old/.metadata"):
        (tmp_path / "run" / name).write_text("real")

    def files():
        return {path: path.is_file() and path.read_text() for path in tmp_path.rglob("*")}

    before = files()
    everyrank.assert_fits(program, 1)
    assert files() == before


@pytest.mark.parametrize("how", ["torch", "mapped", "safetensors"])
def test_the_host_holds_neither_a_model_nor_the_file_that_it_is_loaded_from(tmp_path, how):
    def program(world):
        from safetensors.torch import load_file

        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        model = nn.Linear(65536, 262144, bias=False)
        if how == "safetensors":
            model.load_state_dict(load_file(path, device="cuda"))
        else:
            model.load_state_dict(torch.load(path, map_location="cuda", mmap=how == "mapped"))
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 300_000

    path, size = tmp_path / "weights", 64 * GiB
    if how == "safetensors":
        header = json.dumps({"weight": {"dtype": "F32", "shape": [262144, 65536], "data_offsets": [0, size]}})
        path.write_bytes((256).to_bytes(8, "little") + header.encode().ljust(256))
        os.truncate(path, 264 + size)
    else:
        with torch._subclasses.FakeTensorMode():
            state = {"weight": torch.empty(262144, 65536)}
        with torch.serialization.skip_data(materialize_fake_tensors=True):
            torch.save(state, path)
    assert everyrank.assert_fits(program, 1)[0].allocated == size
