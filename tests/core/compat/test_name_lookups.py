import ctypes
import os
import platform
import socket
import struct
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist

import everyrank


def questions(world):
    """Whether a name server on loopback is asked for a new store's address, and for a plain lookup."""
    server = socket.socket(type=socket.SOCK_DGRAM)
    server.bind(("127.0.0.1", 0))
    server.setblocking(False)
    libc = ctypes.CDLL(None)
    libc["__res_init"]()
    state = ctypes.CFUNCTYPE(ctypes.c_void_p)(("__res_state", libc))()
    address = struct.pack("=H", socket.AF_INET) + struct.pack("!H4B8x", server.getsockname()[1], 127, 0, 0, 1)
    # One try of one second, at one server.
    ctypes.memmove(state, struct.pack("ii", 1, 1), 8)
    ctypes.memmove(state + 16, struct.pack("i", 1) + address, 20)

    def asks(action):
        with suppress(OSError):
            action()
        with suppress(BlockingIOError):
            return bool(server.recv(512))
        return False

    store = asks(lambda: dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
    return store, asks(lambda: socket.getnameinfo(("::ffff:127.0.0.1", 1), 0))


@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch asks every time")
@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or platform.architecture()[0] != "64bit", reason="glibc"
)
@pytest.mark.parametrize("engine", ["fork", "spawn"])
def test_a_store_asks_no_name_server(engine):
    ((store, plain),) = everyrank.run(questions, 1, engine=engine)
    if not plain:
        pytest.skip("this system answers for loopback by itself")
    assert not store
