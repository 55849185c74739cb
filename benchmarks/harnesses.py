"""One pytest module for every harness that `speed.py` compares. BENCH says which tests it holds."""

import contextlib
import gc
import importlib
import json
import os
import socket

import bodies
import pytest
import torch
import torch.distributed as dist

ORDER = json.loads(os.environ["BENCH"])
HARNESS, CELLS, COUNT = ORDER["harness"], ORDER["cells"], ORDER["count"]
CASES = [(body, size, turn) for body, size in CELLS for turn in range(COUNT)]


def case_id(body, size, turn):
    return f"{body}_{size}_{turn:04}"


def in_group(rank, size, body, place):
    """`place` is a file, as in torch's harness, or a port. A file store polls, so the floor avoids one."""
    store = dist.FileStore(place, size) if isinstance(place, str) else dist.TCPStore("127.0.0.1", place)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    getattr(bodies, body)()
    # Or one rank could close its connections while another still makes them.
    dist.barrier()
    dist.destroy_process_group()


def torch_classes(base, run, **members):
    for size in sorted({size for _, size in CELLS}):
        tests = {
            f"test_{case_id(*case)}": (lambda self, body=case[0]: run(self, body))
            for case in CASES
            if case[1] == size
        }
        for name, test in tests.items():
            test.__name__ = name
        name = f"Test{size}"
        globals()[name] = type(
            name, (base,), {"__module__": __name__, "world_size": size, **members, **tests}
        )


every_case = pytest.mark.parametrize(
    ("body", "size"), [pytest.param(*case[:2], id=case_id(*case)) for case in CASES]
)

if HARNESS in ("fork", "spawn", "pool", "thread"):

    @pytest.mark.parametrize(
        "body",
        [
            pytest.param(case[0], id=case_id(*case), marks=pytest.mark.ranks(case[1], engine=HARNESS))
            for case in CASES
        ],
    )
    def test(body):
        getattr(bodies, body)()

elif HARNESS == "empty":

    @every_case
    def test(body, size):
        """What pytest itself spends on a test."""

elif HARNESS == "floor":
    from everyrank._core.compat import name_lookups
    from everyrank._launch.launchers.forkserver.preloading import LAZY

    for module in LAZY:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    torch.set_num_threads(1)
    name_lookups.stop()

    @every_case
    def test(body, size):
        gc.freeze()
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        children = []
        for rank in range(size):
            if (pid := os.fork()) == 0:
                code = 1
                try:
                    in_group(rank, size, body, port)
                    code = 0
                finally:
                    os._exit(code)
            children.append(pid)
        store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
        assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * size
        del store

elif HARNESS == "mp.spawn":

    @every_case
    def test(body, size, tmp_path):
        torch.multiprocessing.spawn(in_group, (size, body, str(tmp_path / "store")), nprocs=size)

elif HARNESS == "MultiProcessTestCase":
    from torch.testing._internal import common_distributed as torchs

    def set_up(self):
        torchs.MultiProcessTestCase.setUp(self)
        self._spawn_processes()

    torch_classes(
        torchs.MultiProcessTestCase,
        lambda self, body: in_group(self.rank, self.world_size, body, self.file_name),
        setUp=set_up,
    )

elif HARNESS == "MultiProcContinuousTest":
    from torch.testing._internal import common_distributed as torchs

    torch_classes(
        torchs.MultiProcContinuousTest,
        lambda self, body: getattr(bodies, body)(),
        backend_str=classmethod(lambda cls: "gloo"),
        device_type=classmethod(lambda cls: "cpu"),
    )

elif HARNESS == "MultiThreadedTestCase":
    from torch.testing._internal import common_distributed as torchs

    def set_up(self):
        torchs.MultiThreadedTestCase.setUp(self)
        self._spawn_threads()

    torch_classes(torchs.MultiThreadedTestCase, lambda self, body: getattr(bodies, body)(), setUp=set_up)
