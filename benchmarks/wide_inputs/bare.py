"""The floor: one import of torch, and a fork for each rank, with no checks.

bare.py SIZE WORLDS STEPS   takes so many DDP steps in each of so many worlds
bare.py "SIZE SCRIPT ARGS" ...   runs each script in a world of its own
"""

import gc
import os
import runpy
import socket
import sys
import traceback

import bodies
import torch._dynamo  # noqa: F401 (each rank would import it)
import torch.distributed as dist

from everyrank._core.compat import name_lookups


def world(size, work):
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    port, ranks = listener.getsockname()[1], []
    for rank in range(size):
        ranks.append(os.fork())
        if not ranks[-1]:
            told = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
            told |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": True}
            os.environ.update({name: str(value) for name, value in told.items()})
            try:
                work()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    assert not any(os.waitpid(pid, 0)[1] for pid in ranks)
    del store


def steps():
    dist.init_process_group("gloo")
    for _ in range(int(sys.argv[3])):
        bodies.ddp()
    dist.barrier()


if any("trainer.py" in argument for argument in sys.argv):
    from transformers import GPT2LMHeadModel, Trainer  # noqa: F401
# Or a lost answer of DNS would make the floor seem high.
name_lookups.stop()
gc.freeze()
if sys.argv[1].isdigit():
    for _ in range(int(sys.argv[2])):
        world(int(sys.argv[1]), steps)
else:
    for run in sys.argv[1:]:
        size, *sys.argv = run.split()
        world(int(size), lambda: runpy.run_path(sys.argv[0], run_name="__main__"))
