"""`everyrank compare` with a reference on several ranks, or in another checkout."""

import re

import pytest
import torch.distributed.fsdp  # The ranks are forked with what this process has imported.

from everyrank._front.cli.main import main

SCRIPT = """
import contextlib, sys, torch, torch.distributed as dist
from torch.distributed import fsdp
from layers import activation

words = sys.argv[1:]
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank if "own" in words else 0)
drop = torch.nn.Dropout(0.5 if "dropout" in words else 0)
model = torch.nn.Sequential(torch.nn.Linear(8, 15), activation(), drop, torch.nn.Linear(15, 4))
if "fsdp2" in words:
    fsdp.fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (size,)))
elif "fsdp1" in words:
    model = fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"))
elif "own" not in words:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for batches in torch.randn(3, 2, 12, 8):
    optimizer.zero_grad()
    for at, batch in enumerate(batches):
        with model.no_sync() if "no_sync" in words and not at else contextlib.nullcontext():
            loss = model(batch[rank::size]).square().mean()
            (loss * (2 if "doubled" in words and rank else 1)).backward()
    dist.all_reduce(loss.detach())
    optimizer.step()
"""


def checkout(folder, activation="Tanh", header=""):
    (folder / "code").mkdir(parents=True)
    (folder / "train.py").write_text(header + SCRIPT)
    (folder / "code/layers.py").write_text(f"from torch.nn import {activation} as activation")
    return str(folder)


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(checkout(tmp_path / "new"))
    # As an editable install does.
    monkeypatch.syspath_prepend(tmp_path / "new/code")
    return lambda *words: (main(["compare", *words]), "".join(capsys.readouterr()))


@pytest.mark.parametrize(
    ("ranks", "before", "after", "status", "text"),
    [
        (2, "dropout", "dropout no_sync", 0, "3 calls, 1.6 KiB -> 2 calls, 800 bytes"),
        (2, "fsdp2 dropout", "fsdp2 dropout x", 0, "The collectives of a step are unchanged"),
        (2, "own", "own doubled", 1, "rank 1: off by 100%"),
        (2, "no_sync", "fsdp2", 0, "none -> 2 calls"),
        (2, "fsdp1", "no_sync", 0, "agrees with the reference"),
        (3, "fsdp2", "no_sync", 0, "agrees with the reference"),
        (3, "fsdp2", "doubled", 1, "first differs from the reference in 3 (Linear)"),
        (3, "own", "no_sync", 2, "nothing says how those fit together"),
        (2, "no_sync", "no_sync", 2, "would compare a run with itself"),
    ],
)
def test_two_command_lines(compare, ranks, before, after, status, text):
    if "fsdp2" in before + after and torch.__version__ < "2.7":
        pytest.skip("FSDP2 does not run on the CPU")
    found, output = compare(
        "--reference-ranks", str(ranks), "--reference", before, "train.py", *after.split()
    )
    assert (found, text in output) == (status, True), output


def test_a_checkout_whose_lines_have_only_moved(compare, tmp_path):
    status, output = compare("--reference-dir", checkout(tmp_path / "old", header="\n\n"), "train.py")
    assert (status, "are unchanged: 3 calls" in output) == (0, True), output


def test_a_checkout_runs_its_own_modules(compare, tmp_path):
    status, output = compare("--reference-dir", checkout(tmp_path / "new/old", "ReLU"), "train.py")
    assert (status, "first differs from the reference in 1 (Tanh)" in output) == (1, True), output


def test_a_checkout_that_reaches_this_ones_code_is_refused(compare, tmp_path):
    header = f"import sys; sys.path.insert(0, {str(tmp_path / 'new/code')!r})"
    status, output = compare("--reference-dir", checkout(tmp_path / "old", header=header), "train.py")
    assert (status, "would be compared with itself" in output) == (2, True), output


def test_a_changed_line_is_named(compare):
    _, output = compare("--reference-ranks", "2", "--reference", "", "train.py", "no_sync")
    assert re.search(r"all_reduce  2 calls, 1.6 KiB -> 1 call, 796 bytes   train.py:24 ", output), output


def test_the_folder_must_exist(compare):
    status, output = compare("--reference-dir", "absent", "train.py")
    assert (status, "must be another folder" in output) == (2, True)
