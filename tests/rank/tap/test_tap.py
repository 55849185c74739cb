"""What the tap sees in a rank. These tests hold its assumptions about torch's private parts."""

import gc
import socket
import sys
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.nn.parallel import DistributedDataParallel as DDP

import everyrank
from everyrank._core.compat import torch_dispatcher, torch_groups
from everyrank._rank import tap
from everyrank._rank.tap import arguments, call_sites, kernels
from everyrank._rank.tap.membership import DefaultGroups
from everyrank._rank.tap.recorder import Recorder


def test_every_operator_that_takes_a_group_is_tapped():
    names = [name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    grouped = {
        n
        for n in names
        if "process_group" in torch_dispatcher.argument_names(torch_dispatcher.operator("c10d", n))
    }
    assert grouped == set(arguments.OPERATORS)


def test_an_unfamiliar_torch_turns_checking_off_with_a_reason(monkeypatch):
    monkeypatch.setitem(kernels.arguments.OPERATORS, "renamed_", arguments.Operator("barrier"))
    assert "there is no operator c10d::renamed_" in tap.install.__wrapped__()


@pytest.mark.ranks(3, check="strict")
def test_calls_are_described_in_the_worlds_numbers(world):
    group, calls, ended = dist.new_group([1, 2], timeout=timedelta(seconds=77)), [], []
    if world.rank == 0:
        return
    with tap.listen(calls.append, after=ended.append) as listening:
        dist.reduce(torch.ones(2, 3, dtype=torch.int64), 2, dist.ReduceOp.MIN, group)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=88), group)
        dist.barrier(group)
    call = calls[0]
    assert listening and ended == calls
    assert (call.op, call.group.members, call.peer, call.reduce) == ("reduce", (1, 2), 2, "MIN")
    assert (call.dtype, call.shapes, call.nbytes) == ("int64", ((2, 3),), 48)
    assert (call.site.api, call.site.via) == ("reduce", "")
    assert call.site.lines[0].function == "test_calls_are_described_in_the_worlds_numbers"
    assert [each.timeout for each in calls] == [77, 88]


@pytest.mark.ranks(2, check="strict")
def test_the_tap_keeps_no_work_or_group_alive(world):
    group = dist.new_group()
    work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
    work.wait()
    dist.barrier()
    dist.destroy_process_group(group)
    references = [weakref.ref(work), weakref.ref(group)]
    del work, group
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def train(world):
    model = DDP(torch.nn.BatchNorm1d(2), find_unused_parameters=True)
    for _ in range(3):
        model(torch.randn(3, 2)).sum().backward()
    funcol.all_gather_tensor(torch.ones(1), 0, dist.group.WORLD).tolist()
    dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda _: None).wait()


def drop(world):
    dist.all_reduce(torch.ones(1), async_op=True)
    dist.barrier()


def leave_functional(world):
    funcol.all_reduce(torch.ones(1), "sum", dist.group.WORLD)
    dist.barrier()


def catch(world):
    with pytest.raises(RuntimeError):
        dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND)


@pytest.mark.parametrize(
    ("program", "clean"), [(train, True), (drop, False), (leave_functional, False), (catch, False)]
)
def test_a_rank_knows_whether_its_groups_are_fit_for_another_test(program, clean):
    def run(world):
        program(world)
        tap.finish()
        return tap.clean()

    assert everyrank.run(run, 2, check="off") == [clean, clean]


def test_a_collective_in_one_ranks_set_up_is_a_deadlock():
    def program(world):
        if world.rank == 0:
            dist.barrier()
        with tap.gate():
            dist.distributed_c10d._get_default_store().wait(["never set"])

    with pytest.raises(everyrank.WorldError, match="the end of set-up") as caught:
        everyrank.run(program, 2, timeout=50)
    assert [finding.code for finding in caught.value.findings] == ["deadlock"]


@pytest.mark.ranks(2)
def test_a_call_that_cannot_be_read_is_made_and_ends_the_checking(world, monkeypatch):
    sent = []
    with monkeypatch.context() as patch:
        patch.setattr(arguments, "describe", lambda *_: 1 / 0)
        patch.setattr(Recorder, "send", lambda self, *events: sent.extend(events))
        dist.all_reduce(x := torch.ones(1))
    reason = "the tap cannot read a call of all_reduce (ZeroDivisionError: division by zero)"
    assert (x.item(), sent) == (2, [("went_blind", reason)])


def test_a_supervisor_that_has_gone_does_not_fail_the_ranks_call():
    ours, theirs = socket.socketpair()
    theirs.close()
    with ours:
        recorder = Recorder(ours, 0, DefaultGroups())
        recorder.send(("failed",))
    assert recorder.queue == []


def test_a_stream_that_the_test_has_closed_is_an_error():
    ours, theirs = socket.socketpair()
    recorder = Recorder(ours, 0, DefaultGroups())
    ours.close()
    theirs.close()
    with pytest.raises(OSError):
        recorder.send(("failed",))


def test_the_reduce_op_of_a_functional_collective_is_compared():
    def program(world):
        funcol.all_reduce(torch.ones(1), ["sum", "max"][world.rank], dist.group.WORLD).tolist()

    with pytest.raises(everyrank.WorldError, match="disagree on the reduce op"):
        everyrank.run(program, 2)


@pytest.mark.ranks(2)
def test_a_backend_that_does_not_tell_its_timeout_has_the_one_it_was_made_with(world, monkeypatch):
    monkeypatch.setattr(torch_groups, "group_timeout", lambda group, device: None)
    group, calls = dist.new_group(timeout=timedelta(seconds=55)), []
    with tap.listen(calls.append):
        dist.barrier(group)
    assert [call.timeout for call in calls] == [55]


@pytest.mark.parametrize("folder", ["/home/me/lib/python3.11", "/usr/lib/app", "/home/me/my-site-packages"])
def test_the_users_code_is_known_wherever_it_lies(folder):
    names = {"sites": call_sites, "sys": sys}
    exec(compile("frames = sites.frames_from(sys._getframe())", f"{folder}/train.py", "exec"), names)
    assert call_sites.origin(names["frames"], "", "").site.lines[0] == (f"{folder}/train.py", 1, "<module>")


@pytest.mark.ranks(2)
def test_no_wait_is_claimed_while_an_rpc_agent_might_make_the_missing_call(world, monkeypatch):
    sent = []
    with monkeypatch.context() as patch:
        patch.setattr(torch_groups, "serves_rpc", lambda: True)
        send = Recorder.send
        patch.setattr(Recorder, "send", lambda self, *events: (sent.extend(events), send(self, *events)))
        dist.barrier()
    assert [event[2] for event in sent if event[0] == "waits"] == [[]]


@pytest.mark.ranks(1)
def test_one_line_with_several_reduce_ops_gives_several_calls(world):
    kinds, calls = dist.ReduceOp, []
    with tap.listen(calls.append):
        for op in (kinds.SUM, kinds.MAX, kinds(kinds.MIN), kinds(kinds.PRODUCT), kinds.SUM):
            dist.all_reduce(torch.ones(1), op)
    assert [call.reduce for call in calls] == ["SUM", "MAX", "MIN", "PRODUCT", "SUM"]
