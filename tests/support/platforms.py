"""Stand-ins for vendors' packages, and the calls that the backend table makes claims about."""

import subprocess
import sys
import textwrap
from importlib.util import find_spec

import pytest

from everyrank._rank.platform import abilities, devices, numbering, probes, vendors

needs_sim = pytest.mark.skipif(
    find_spec("simulated_device") is None, reason="examples/simulated_device is not installed: make sim"
)


def forget():
    for cached in (vendors._published, devices._built_in, probes._survey_device, probes.survey_backend):
        cached.cache_clear()
    for cached in (abilities._not_yet_in_gloo, numbering._gaudi_modules, numbering._intel_gpus):
        cached.cache_clear()


def write_vendor(folder, source, *, package="acme", devices=(), backends=()):
    """An installed package, once `folder` is on the path. Row `x` is its attribute `X`."""
    (folder / f"{package}.py").write_text(
        f"import os\nfrom everyrank._rank.platform import Backend, Device\n{textwrap.dedent(source)}"
    )
    info = folder / f"{package}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "".join(
            f"[everyrank.{group}]\n" + "".join(f"{name} = {package}:{name.upper()}\n" for name in names)
            for group, names in (("devices", devices), ("backends", backends))
        )
    )


def in_new_interpreter(source, **options):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        capture_output=True,
        text=True,
        timeout=300,
        **options,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def call(op, world):
    """Makes one small, correct call of `dist.<op>`."""
    import torch
    import torch.distributed as dist

    def one(times=1):
        return torch.ones(2 * times, device=world.device)

    def each():
        return [one() for _ in range(world.size)]

    def with_peer(send, receive):
        work = {0: send, 1: receive}[world.rank]()
        if isinstance(work, dist.Work):
            work.wait()

    def batch():
        kinds = [dist.isend, dist.irecv]
        ring = [dist.P2POp(kind, one(), (world.rank + 1) % world.size) for kind in kinds]
        for work in dist.batch_isend_irecv(ring):
            work.wait()

    def blocking():
        with_peer(lambda: dist.send(one(), 1), lambda: dist.recv(one(), 0))

    def immediate():
        with_peer(lambda: dist.isend(one(), 1), lambda: dist.irecv(one(), 0))

    def objects():
        with_peer(lambda: dist.send_object_list([1], 1), lambda: dist.recv_object_list([None], 0))

    root, slots = world.rank == 0, [None] * world.size
    {
        "all_gather": lambda: dist.all_gather(each(), one()),
        "all_gather_coalesced": lambda: dist.all_gather_coalesced([[x] for x in each()], [one()]),
        "all_gather_into_tensor": lambda: dist.all_gather_into_tensor(one(world.size), one()),
        "all_gather_object": lambda: dist.all_gather_object(slots, 1),
        "all_reduce": lambda: dist.all_reduce(one()),
        "all_reduce_coalesced": lambda: dist.all_reduce_coalesced(each()),
        "all_to_all": lambda: dist.all_to_all(each(), each()),
        "all_to_all_single": lambda: dist.all_to_all_single(one(world.size), one(world.size)),
        "barrier": dist.barrier,
        "batch_isend_irecv": batch,
        "broadcast": lambda: dist.broadcast(one(), 0),
        "broadcast_object_list": lambda: dist.broadcast_object_list(slots, 0),
        "gather": lambda: dist.gather(one(), each() if root else None, 0),
        "gather_object": lambda: dist.gather_object(1, slots if root else None, 0),
        "irecv": immediate,
        "isend": immediate,
        "monitored_barrier": dist.monitored_barrier,
        "recv": blocking,
        "recv_object_list": objects,
        "reduce": lambda: dist.reduce(one(), 0),
        "reduce_scatter": lambda: dist.reduce_scatter(one(), each()),
        "reduce_scatter_tensor": lambda: dist.reduce_scatter_tensor(one(), one(world.size)),
        "scatter": lambda: dist.scatter(one(), each() if root else None, 0),
        "scatter_object_list": lambda: dist.scatter_object_list([None], slots, 0),
        "send": blocking,
        "send_object_list": objects,
    }[op]()


def carry(dtype, world):
    """Moves and reduces one dtype, by name."""
    import torch
    import torch.distributed as dist

    x = torch.ones(2).to(getattr(torch, dtype)).to(world.device)
    dist.broadcast(x, 0)
    dist.all_gather([torch.empty_like(x) for _ in range(world.size)], x)
    dist.all_reduce(x)
