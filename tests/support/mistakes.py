"""The mistakes that users make, each with its corrected twin.

A program takes the world and `wrong`. A finding must cite each line that is marked ``# guilty``.
"""

import inspect
import os
import signal
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Mistake(NamedTuple):
    title: str
    program: Callable
    code: str | None
    """None where the cause is a rank's own failure, which no finding may hide."""
    size: int
    says: str

    @property
    def guilty_lines(self):
        lines, first = inspect.getsourcelines(self.program)
        return [first + at for at, line in enumerate(lines) if "# guilty" in line]


MISTAKES: dict[str, Mistake] = {}


def mistake(title, code, *, size=2, says=""):
    def register(program):
        MISTAKES[program.__name__] = Mistake(title, program, code, size, says)
        return program

    return register


@mistake("Collective inside `if rank == 0`", "peer-finished", says="rank 1, which finished")
def only_on_rank_0(world, wrong):
    def log(loss):
        dist.all_reduce(loss)  # guilty

    if world.rank == 0 or not wrong:
        log(torch.ones(1))  # guilty


@mistake(
    "DDP forward with buffers on one rank",
    "collective-mismatch",
    size=3,
    says="DistributedDataParallel.forward",
)
def ddp_forward_on_one_rank(world, wrong):
    model = DDP(nn.BatchNorm1d(3))
    if world.rank == 0 or not wrong:
        model(torch.randn(4, 3))  # guilty
    dist.barrier()  # guilty


@mistake("FSDP2 forward on one rank", "peer-finished", says="inside FSDP")
def fsdp_forward_on_one_rank(world, wrong):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (world.size,)))
    if world.rank == 0 or not wrong:
        model(torch.randn(2, 4))  # guilty


@mistake("DTensor gathered on one rank", "peer-finished", says="DTensor.full_tensor")
def dtensor_gathered_on_one_rank(world, wrong):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    weight = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (world.size,)), [Shard(0)])
    if world.rank == 0 or not wrong:
        weight.full_tensor()  # guilty


@mistake("Uneven last batch under DDP", "peer-finished", says="inside Tensor.backward")
def uneven_batches(world, wrong):
    model = DDP(nn.Linear(3, 1))
    for _ in range(3 + (wrong and world.rank == 0)):
        model(torch.randn(2, 3)).sum().backward()  # guilty


@mistake("One gather for each local item", "peer-finished", says="all_gather_object()")
def gather_for_each_item(world, wrong):
    for item in range(2 + wrong * world.rank):
        dist.all_gather_object([None] * world.size, item)  # guilty


@mistake("`continue` on one rank", "collective-mismatch", says="The 2 calls before it matched")
def early_continue(world, wrong):
    for step in range(3):
        if step == 1 and (world.rank == 1 or not wrong):
            continue
        dist.all_reduce(torch.ones(2))  # guilty
    dist.barrier()  # guilty


@mistake("Unequal shapes", "argument-mismatch", says="float32[40]")
def unequal_shapes(world, wrong):
    dist.all_reduce(torch.ones(4 + 36 * wrong * world.rank))  # guilty


@mistake("Equal counts in different shapes", "shape-differs", says="float32[3, 2]")
def transposed_shapes(world, wrong):
    dist.all_reduce(torch.ones((3, 2) if wrong and world.rank else (2, 3)))  # guilty


@mistake("Unequal dtypes", "argument-mismatch", says="float64[4]")
def unequal_dtypes(world, wrong):
    dist.all_reduce(torch.ones(4, dtype=torch.float64 if wrong and world.rank else torch.float32))  # guilty


@mistake("Unequal dtypes of equal size", "argument-mismatch", says="int32[4]")
def dtypes_of_equal_size(world, wrong):
    dist.all_reduce(torch.ones(4, dtype=torch.int32 if wrong and world.rank else torch.float32))  # guilty


@mistake("SUM against MAX", "argument-mismatch", says="op=MAX")
def unequal_reduce_ops(world, wrong):
    dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX if wrong and world.rank else dist.ReduceOp.SUM)  # guilty


@mistake("Unequal roots", "argument-mismatch", says="src=1")
def unequal_roots(world, wrong):
    dist.broadcast(torch.ones(4), src=world.rank if wrong else 0)  # guilty


@mistake(
    "Splits of all_to_all that disagree",
    "argument-mismatch",
    says="sends 3 elements to rank 1, which expects 1",
)
def unequal_splits(world, wrong):
    sends = [1, 3]
    receives = [1, 1] if wrong or world.rank == 0 else [3, 3]
    dist.all_to_all_single(torch.empty(sum(receives)), torch.ones(4), receives, sends)  # guilty


@mistake("A message longer than its buffer", "argument-mismatch", says="buffer is too small")
def long_message(world, wrong):
    if world.rank == 0:
        dist.send(torch.ones(8), dst=1)  # guilty
    else:
        dist.recv(torch.empty(2 if wrong else 8), src=0)  # guilty


@mistake("Two groups in opposite order", "deadlock", says="rank 0 waits for rank 1, which waits for rank 0")
def opposite_groups(world, wrong):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups[::-1] if wrong and world.rank else groups:
        dist.all_reduce(torch.ones(1), group=group)  # guilty


@mistake("Iteration over a set", "argument-mismatch")
def set_order(world, wrong):
    # 1 and 9 collide in a small set, so its order is that of insertion, which differs as string hashes would.
    sizes = {*([1, 9] if world.rank == 0 else [9, 1])}
    for size in sizes if wrong else sorted(sizes):
        dist.all_reduce(torch.ones(size))  # guilty


@mistake("Every rank receives first", "deadlock", size=3, says="Let one rank go first")
def all_receive_first(world, wrong):
    before, after = (world.rank - 1) % world.size, (world.rank + 1) % world.size
    if world.rank == 0 and not wrong:
        dist.send(torch.ones(1), after)
    dist.recv(torch.empty(1), before)  # guilty
    if world.rank != 0 or wrong:
        dist.send(torch.ones(1), after)


@mistake("Tags that never meet", "deadlock", says="uses tag 7, but rank 1's recv uses tag 8")
def unequal_tags(world, wrong):
    if world.rank == 0:
        dist.send(torch.ones(1), dst=1, tag=7)  # guilty
    else:
        dist.recv(torch.empty(1), src=0, tag=7 + wrong)  # guilty


@mistake("A functional collective in a cycle", "deadlock")
def functional_cycle(world, wrong):
    other = dist.new_group()
    if world.rank == 0 and wrong:
        dist.barrier(other)  # guilty
    funcol.all_reduce(torch.ones(2), "sum", dist.group.WORLD).tolist()  # guilty
    if world.rank == 1 or not wrong:
        dist.barrier(other)


@mistake("new_group by its members only", "group-mismatch", size=3, says="new_group([1, 2])")
def members_only_groups(world, wrong):
    for members in ([0, 1], [1, 2]):
        if world.rank in members or not wrong:
            dist.new_group(members)  # guilty


@mistake("The last new_group by its members only", "group-out-of-step", size=3, says="Rank 2 left out")
def members_only_last_group(world, wrong):
    if world.rank < 2 or not wrong:
        dist.new_group([0, 1])  # guilty


@mistake("new_group with different lists", "group-mismatch", size=3)
def different_lists(world, wrong):
    dist.new_group([0, 1, 2] if wrong and world.rank == 0 else [0, 1])  # guilty


@mistake("A buffer written before wait()", "written-in-flight")
def written_in_flight(world, wrong):
    x = torch.ones(4)
    work = dist.all_reduce(x, async_op=True)  # guilty
    if wrong:
        x.add_(1)
    work.wait()
    x.add_(1)


@mistake("A collective never awaited", "never-awaited")
def collective_never_awaited(world, wrong):
    work = dist.all_reduce(torch.ones(4), async_op=True)  # guilty
    if not wrong:
        work.wait()
    dist.barrier()


@mistake("A send never awaited", "never-awaited")
def send_never_awaited(world, wrong):
    if world.rank == 0:
        work = dist.isend(torch.ones(4), dst=1)  # guilty
        if not wrong:
            work.wait()
    else:
        dist.recv(torch.empty(4), src=0)
    dist.barrier()


@mistake("A strided tensor", "strided-tensor", says="strides=[3]")
def strided_column(world, wrong):
    column = torch.ones(4, 3)[:, 0]
    dist.all_reduce(column if wrong else column.contiguous())  # guilty


@mistake("A transposed tensor on one rank", "strided-tensor")
def transposed_on_one_rank(world, wrong):
    x = torch.ones(3, 3)
    dist.all_reduce(x.t() if wrong and world.rank else x)  # guilty


@mistake("A barrier that pairs with another", "peer-finished", says="lines first parted at call 1")
def barriers_out_of_step(world, wrong):
    if world.rank == 0 or not wrong:
        dist.barrier()  # guilty
    dist.barrier()  # guilty


@mistake("One rank raises", None, says="the real cause")
def hidden_exception(world, wrong):
    if wrong and world.rank == 1:
        raise ValueError("the real cause")  # guilty
    dist.barrier()


@mistake("One rank is killed", None, says="SIGKILL")
def hidden_kill(world, wrong):
    if wrong and world.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()
