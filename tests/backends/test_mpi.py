"""Ranks under mpirun. The tests that need MPI skip without it; `make conform-mpi` runs them."""

import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import everyrank
from everyrank._core.model.spec import WorldSpec
from everyrank._launch.launchers.mpi import MpiLauncher
from everyrank._launch.supervisor.rank_process import StartError

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="mpirun is started on POSIX only")
# A skip by `run` is a WorldError too, which `pytest.raises` would take for the failure that it expects.
needs_mpi = pytest.mark.skipif(
    not dist.is_mpi_available() or shutil.which("mpirun") is None, reason="needs torch's MPI backend"
)


def start_with(script, folder):
    mpirun = folder / "mpirun"
    mpirun.write_text(f"#!/bin/sh\n{script}\n")
    mpirun.chmod(0o755)
    return MpiLauncher().start(WorldSpec(), [{**os.environ, "PATH": str(folder)}] * 2)


def test_an_mpirun_that_fails_is_quoted(tmp_path):
    with pytest.raises(StartError, match=r"mpirun exited with code 7.*\nnot enough slots"):
        start_with("echo not enough slots >&2; exit 7", tmp_path)


def test_an_mpirun_that_numbers_nobody_is_refused(tmp_path):
    with pytest.raises(StartError, match="did not number its processes"):
        start_with('shift 4; "$@" & "$@"; wait', tmp_path)


def test_ranks_are_in_the_order_of_mpi_and_not_of_arrival(tmp_path):
    ranks = start_with('shift 4; PMI_RANK=1 "$@" & /bin/sleep 0.3; PMI_RANK=0 "$@"; wait', tmp_path)
    family = psutil.Process(ranks[0].pid).parents()[:2]
    for rank in ranks:
        rank.close()
    assert [rank.variables["PMI_RANK"] for rank in ranks] == ["0", "1"]
    assert not psutil.wait_procs(family, 30)[1]


@pytest.mark.parametrize(
    "engine", [pytest.param(name, marks=pytest.mark.ranks(engine=name)) for name in ("fork", "spawn", "pool")]
)
@pytest.mark.ranks(3, backend="mpi")
def test_mpi_and_everyrank_number_the_ranks_alike(world, engine):
    assert dist.get_backend() == "mpi"
    assert (dist.get_rank(), dist.get_world_size()) == (world.rank, 3)
    assert int(os.environ["RANK"]) == int(os.environ["OMPI_COMM_WORLD_RANK"]) == world.rank
    x = torch.tensor([world.rank + 1.0])
    dist.all_reduce(x)
    assert x.item() == 6


@needs_mpi
def test_a_crash_names_its_rank_and_leaves_nothing():
    def crash(world):
        print(f"I am {world.rank}")
        dist.barrier()
        if world.rank == 1:
            os.kill(os.getpid(), signal.SIGSEGV)
        dist.barrier()

    segments = set(Path("/dev/shm").glob("sm_segment*"))
    with pytest.raises(everyrank.WorldError, match=r"(?s)[Rr]ank 1.*SIGSEGV.*in crash") as caught:
        everyrank.run(crash, 2, backend="mpi")
    assert [outcome.stdout for outcome in caught.value.outcomes] == ["I am 0\n", "I am 1\n"]
    assert not [child for child in psutil.Process().children() if child.name() in ("mpirun", "prterun")]
    assert set(Path("/dev/shm").glob("sm_segment*")) <= segments


@needs_mpi
def test_an_abort_by_mpi_is_quoted():
    def truncate(world):
        # Both sizes are small, or Open MPI would choose an algorithm for each and hang.
        dist.broadcast(torch.ones(1 if world.rank == 2 else 2), 0)
        dist.barrier()

    with pytest.raises(everyrank.WorldError, match=r"^Rank 2 of 3 exited") as caught:
        everyrank.run(truncate, 3, backend="mpi", check="off")
    assert [outcome.status for outcome in caught.value.outcomes] == ["stopped", "stopped", "crashed"]
    assert "MPI_ERR_TRUNCATE" in caught.value.outcomes[2].stderr


@needs_mpi
def test_the_checker_sees_mpi():
    def disagree(world):
        dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if world.rank else dist.ReduceOp.SUM)

    with pytest.raises(everyrank.WorldError) as caught:
        everyrank.run(disagree, 2, backend="mpi")
    assert [finding.code for finding in caught.value.findings] == ["argument-mismatch"]
