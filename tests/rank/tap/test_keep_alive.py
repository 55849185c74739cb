"""The tap gives DDP's tensors Python objects. That must neither hang a sound program nor leak."""

import gc
import os
import sys
import threading
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

import everyrank
from everyrank._core.compat import torch_tensors
from everyrank._rank.tap import keep_alive


def put_gloo_behind():
    """On one core, a worker that wakes the main thread gives way to it before letting go of its tensors."""
    core = {min(os.sched_getaffinity(0))}
    for thread in map(int, os.listdir("/proc/self/task")):
        os.sched_setaffinity(thread, core)
        if thread != threading.get_native_id():
            os.setpriority(os.PRIO_PROCESS, thread, 19)


@pytest.mark.skipif(sys.platform != "linux", reason="sets the priority of single threads")
@pytest.mark.parametrize("again", range(3))
def test_a_group_can_go_just_after_ddps_own_calls(again):
    def program(world):
        put_gloo_behind()
        model = DDP(torch.nn.Linear(3, 1))
        dist.destroy_process_group()
        del model

    assert everyrank.run(program, 2, timeout=60) == [None, None]


@pytest.mark.skipif(sys.platform != "linux", reason="sets the priority of single threads")
@pytest.mark.skipif(torch.__version__ < "2.7", reason="it always frees a group with the GIL held")
@pytest.mark.parametrize("check", ["off", "strict"])
@pytest.mark.parametrize("again", range(3))
def test_a_group_can_go_just_after_a_backward_pass(check, again):
    def program(world):
        dist.init_process_group("gloo")
        model = DDP(torch.nn.Linear(3, 1))
        put_gloo_behind()
        model(torch.ones(3)).sum().backward()
        dist.destroy_process_group()
        del model

    assert everyrank.run(program, 2, init=False, check=check, timeout=60) == [None, None]


def test_a_tensor_is_kept_for_as_long_as_torch_has_it():
    tensor = torch.ones(1)
    worker, alive = torch_tensors.native_reference(tensor), weakref.ref(tensor)
    keep_alive.keep([tensor])
    keep_alive.release_unused()
    assert torch_tensors.reference_count(tensor) == 3
    del tensor, worker
    assert alive() is not None
    keep_alive.release_unused()
    assert alive() is None


def test_the_buckets_of_models_that_have_gone_do_not_pile_up():
    def program(world):
        for _ in range(30):
            model = DDP(torch.nn.Linear(3, 1))
            model(torch.ones(3)).sum().backward()
            gc.collect()
        return len(keep_alive._kept)

    assert all(0 < kept < 15 for kept in everyrank.run(program, 2))
