import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import everyrank
from everyrank import UsageError, assert_same
from everyrank._rank import tap
from everyrank._rank.assertions.leaves import PIECE


def failure(value, group=None, kind=AssertionError, **keywords):
    """The message, once it is known to be the same on every rank."""
    with pytest.raises(kind) as caught:
        assert_same(value, group, **keywords)
    messages = [None] * dist.get_world_size(group)
    dist.all_gather_object(messages, str(caught.value), group)
    assert len(set(messages)) == 1
    return messages[0]


@pytest.mark.ranks(4)
def test_names_the_first_entry_the_camps_and_the_distance(world):
    odd = [0.5, 0, 0, 0.25][world.rank]
    value = {"same": torch.ones(2), "w": torch.tensor([1.0, 2 + odd]), "later": world.rank, "last": odd}
    assert failure(value).splitlines() == [
        "value['w'] is not the same on ranks 0, 3 as on ranks 1-2.",
        "  ranks 1-2  float32[2]",
        "  rank 0     1 of 2 elements differ, most at [1]: 2.5 against 2, off by 0.5",
        "  rank 3     1 of 2 elements differ, most at [1]: 2.25 against 2, off by 0.25",
        "Also different: value['later'] and 1 more",
    ]


@pytest.mark.ranks(3)
def test_other_structures_fail_and_do_not_hang(world):
    mesh = init_device_mesh("cpu", (3,))
    sharded = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
    for usual, odd, phrase in [
        (torch.ones(2), torch.ones(3), "float32[3] against float32[2]"),
        ({"a": 1}, {}, "missing against 1"),
        ({}, {"a": sharded}, "DTensor float32[6]"),
        ([sharded], [torch.ones(6)], "float32[6] against DTensor"),
        (nn.Identity(), None, "None against module"),
        ([sharded] * 2, [sharded], "list of 1 against list of 2"),
    ]:
        message = failure(odd if world.rank == 1 else usual)
        assert "on rank 1 as on ranks 0, 2" in message
        assert phrase in message
    message = failure([threading.Lock() if world.rank == 2 else 1], kind=UsageError)
    assert "of rank 2. value[0], a lock" in message
    assert "different tolerances" in failure(1, kind=UsageError, rtol=world.rank, atol=0)
    assert_same(dict.fromkeys("ab" if world.rank else "ba", float("nan")))


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype(world):
    names = "bool uint8 uint16 uint32 uint64 int8 int64 float8_e4m3fn half bfloat16 double complex32 cdouble"
    for name in names.split():
        assert_same(torch.ones(2).to(getattr(torch, name)))
        assert "1 of 2 elements" in failure(torch.tensor([1.0, world.rank]).to(getattr(torch, name)))
        large = torch.ones(PIECE + 2).index_fill(0, torch.tensor(PIECE), world.rank).to(getattr(torch, name))
        assert f"1 of {PIECE + 2} elements differ, most at [{PIECE}]" in failure(large)


@pytest.mark.parametrize("engine", ["fork", "thread"] if sys.platform == "linux" else ["thread"])
def test_large_tensors_are_compared_in_pieces_whatever_their_strides(engine):
    def body(world):
        for shape in [(2, PIECE + 5), (PIECE // 2, 3)]:
            value = torch.arange(float(shape[0] * shape[1])).reshape(shape)
            value = value.T.contiguous().T if world.rank % 2 else value
            assert_same(value)
            value[0, 1] += world.rank == 0
            value[-1, -1] += 2 * (world.rank == 0)
            assert f"2 of {value.numel()} elements differ, most at {[n - 1 for n in shape]}" in failure(value)
            assert_same(value, rtol=0, atol=2)
        assert f"float32[1] against float32[{2 * PIECE}]" in failure(
            torch.ones(2 * PIECE if world.rank else 1)
        )

    everyrank.run(body, 3, engine=engine)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
@pytest.mark.ranks(3)
def test_a_difference_costs_one_copy_however_many_ranks_differ(world):
    def peak():
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024

    failure(torch.full((2 * PIECE,), float(world.rank)))  # Loads the code that is needed.
    value = torch.full((4000, 3000), float(world.rank)).T
    before = peak()
    failure(value)
    assert peak() - before < 2 * value.nbytes


@pytest.mark.ranks(2)
def test_tolerance(world):
    value = [torch.tensor([1 + world.rank * 1e-4]), 5 + world.rank * 1e-2]
    assert failure(value).startswith("value[0] ")
    assert failure(value, rtol=1e-3, atol=0).startswith("value[1] ")
    assert_same(value, rtol=0, atol=0.1)
    assert "'a1' against 'a0'" in failure(f"a{world.rank}", rtol=1, atol=1)


@pytest.mark.ranks(4)
def test_dtensors_are_compared_among_the_ranks_that_hold_the_same_shard(world):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
    by_shard, drifted = torch.tensor([world.rank % 2.0]), torch.tensor([float(world.rank == 3)])
    for on, placements in [
        (mesh, [Replicate(), Shard(0)]),
        (mesh, [Replicate(), Partial()]),
        (mesh["shards"], [Shard(0)]),
    ]:
        assert_same(DTensor.from_local(by_shard, on, placements))
        message = failure(DTensor.from_local(drifted, on, placements))
        assert "value.to_local() is not the same on rank 3 as on rank 1" in message
    assert "ranks 1, 3" in failure(DTensor.from_local(by_shard, mesh, [Replicate(), Replicate()]))
    assert_same(DTensor.from_local(by_shard, DeviceMesh("cpu", [0, 2]), [Replicate()]))


@pytest.mark.ranks(3)
def test_groups(world):
    group = dist.new_group([1, 2])
    if world.rank == 0:
        with pytest.raises(UsageError, match="not in the group"):
            assert_same(1, group)
    else:
        assert_same(world.rank > 0, group)
        assert "on rank 2 as on rank 1" in failure(world.rank, group)
    with pytest.raises(UsageError, match="is a process group, not a Tensor"):
        assert_same(torch.ones(1), torch.ones(1))


@pytest.mark.ranks(2)
def test_equal_values_cost_only_a_digest(world):
    calls = []
    with tap.listen(calls.append):
        assert_same([torch.ones(10_000) for _ in range(50)])
    assert 0 < sum(call.nbytes for call in calls) < 200


@pytest.mark.ranks(1, init=False)
def test_without_a_group():
    with pytest.raises(UsageError, match="needs a process group"):
        assert_same(1)


def test_outside_a_rank():
    with pytest.raises(UsageError, match=r"assert_same\(\) works only inside a rank"):
        assert_same(1)


@pytest.mark.parametrize("stray", ["all_gather", "all_reduce"])
def test_a_stray_collective_is_reported_as_that_and_not_as_a_dtype(stray):
    def program(world):
        for x in [torch.tensor([8]), torch.ones(8)] * (world.rank == 0):
            dist.all_reduce(x) if stray == "all_reduce" else dist.all_gather([x.clone(), x.clone()], x)
        assert_same(1)

    with pytest.raises(everyrank.WorldError) as caught:
        everyrank.run(program, 2)
    report = str(caught.value)
    assert report.startswith(f"Rank 0 made a call that rank 1 did not: {stray} met assert_same().")
    assert "same dtype" not in report


def test_a_call_on_one_rank_is_a_finding_at_the_users_line():
    def lonely(world):
        if world.rank == 0:
            assert_same(1)

    with pytest.raises(everyrank.RankFailedError) as caught:
        everyrank.run(lonely, 2)
    line = lonely.__code__.co_firstlineno + 2
    assert f"test_same.py:{line} in lonely   (inside assert_same)" in str(caught.value.findings[0])


@pytest.mark.ranks(2)
def test_a_stray_exchange_of_objects_is_not_taken_for_a_value(world):
    if world.rank == 0:
        dist.all_gather_object([None, None], "metrics")
    else:
        with pytest.raises(AssertionError, match=r"^Rank 0 made calls that rank 1 did not"):
            assert_same(1)
