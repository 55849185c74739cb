import math
import warnings

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import everyrank
from everyrank import UsageError, assert_size_invariant, record
from everyrank._rank.assertions import divergence
from everyrank._rank.assertions.distance import Tolerance
from everyrank._rank.assertions.leaves import flatten
from everyrank._rank.assertions.recording import Entry

pytestmark = pytest.mark.filterwarnings("error:assert_size_invariant")

VALUES = torch.tensor([1.0, -2.0, 3.0, 4.0])
DEFAULT = Tolerance(None, None, equal_nan=False)


def test_names_the_first_value_that_parts_and_its_step():
    def train(world):
        value = torch.zeros(2)
        for step in range(3):
            record("loss", 1.0 if step < 2 else world.size + 0.1)
            record("state", {"w": value.add_(1) * (world.size if step == 1 else 1)})

    with pytest.raises(AssertionError) as caught:
        assert_size_invariant(train)
    first, distance, hint, _, origin, also = str(caught.value).splitlines()
    assert also == "Also different: loss at step 2"
    assert first == "state['w'] at step 1 is not the same on 2 ranks as on 1 rank."
    assert "2 of 2 elements differ, most at [0]: 4 against 2" in distance
    assert "2.0 times the single-process value: the world size" in hint
    assert (
        f"test_invariance.py:{train.__code__.co_firstlineno + 4} in train. The 3 records before it" in origin
    )


def test_values_are_copied_when_recorded():
    def overwrite(world):
        value = torch.tensor(float(world.size))
        record("value", value)
        value.zero_()

    with pytest.raises(AssertionError, match="2 against 1"):
        assert_size_invariant(overwrite, (1, 2))


def test_the_last_size_counts_and_so_does_the_result():
    with pytest.raises(AssertionError, match="result is not the same on 3 ranks as on 1 rank"):
        assert_size_invariant(lambda world: world.size == 3, (3, 1, 2))


def test_shards_are_put_together_and_rank_0_keeps_its_seed():
    async def sharded(world, scale, *, offset):
        mesh = init_device_mesh("cpu", (world.size,))
        shard = VALUES.chunk(world.size)[world.rank] * scale + offset
        parts = {
            key: DTensor.from_local(shard * key, mesh, [Shard(0)])
            for key in (1, 2)[:: -1 if world.rank else 1]
        }
        with everyrank.collectives() as calls:
            record("parts", parts)
        assert calls == []
        return torch.rand(3)

    assert_size_invariant(sharded, (1, 2), args=(2,), kwargs={"offset": 1})


def test_tolerances_and_nan():
    def nearly(world):
        return [1 + world.size * 1e-3, math.nan]

    with pytest.raises(AssertionError, match=r"(?s)result\[1\].*NaN is never close"):
        assert_size_invariant(nearly, (1, 2), rtol=1e-2, atol=0)
    assert_size_invariant(nearly, (1, 2), rtol=1e-2, atol=0, equal_nan=True)


def test_a_rank_that_fails_is_reported():
    with pytest.raises(everyrank.RankFailedError, match="Rank 1 of 2 failed: ZeroDivisionError"):
        assert_size_invariant(lambda world: 1 / (1 - world.rank), (1, 2))


@pytest.mark.parametrize(
    ("fn", "sizes", "phrase"),
    [
        (lambda world: None, (1, 2), "recorded and returned no values"),
        (lambda world: record("gradients", [None]) or {}, (1, 2), "recorded and returned no values"),
        (
            lambda world: record(f"loss{world.size}", 1),
            (1, 2),
            "'loss1' was recorded on 1 rank and not on 2 ranks",
        ),
        (lambda world: 1, (2, 2), "two different sizes"),
        (lambda world: 1, 2, "several numbers of ranks"),
        (lambda world: 1, (1, 0), "at least 1"),
        (lambda world: (yield), (1, 2), "without `yield`"),
        (None, (1, 2), "takes a function"),
    ],
)
def test_misuse(fn, sizes, phrase):
    with pytest.raises(UsageError, match=phrase):
        assert_size_invariant(fn, sizes)


@pytest.mark.ranks(1)
def test_misuse_in_a_rank():
    with pytest.raises(UsageError, match="call it outside ranks"):
        assert_size_invariant(lambda world: 1)
    with pytest.raises(UsageError, match="nothing else would compare"):
        record("loss", 1)
    with pytest.raises(UsageError, match="a name and then a value"):
        record(1.0, "loss")


def test_record_outside_a_rank():
    with pytest.raises(UsageError, match="assert_size_invariant"):
        record("loss", 1)


def test_a_name_is_taken_from_the_lowest_rank_that_has_it():
    def pipeline(world, error):
        record("own", world.rank)
        if world.rank >= world.size // 2:
            record("loss", 1.0 + error * (world.size == 4) + world.rank - world.size // 2)

    assert_size_invariant(pipeline, (1, 4), args=(0,))
    with pytest.raises(AssertionError, match=r"(?s)^loss is not the same on 4 ranks as on 2.*by rank 2 at"):
        assert_size_invariant(pipeline, (2, 4), args=(1,))


@pytest.mark.parametrize("action", ["always", "error"])
def test_what_could_not_be_compared_is_a_warning_at_the_callers_line(action):
    def stages(world):
        record(f"input {world.rank}", 1)
        record("loss", 1.0 if world.rank else None)
        record("gradient", VALUES * 1e-7 * world.size)

    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings(action, "assert_size_invariant")
        assert_size_invariant(stages, (1, 2))
    masked, lone, small = (str(each.message) for each in caught if each.filename == __file__)
    assert "'loss' was not compared: the lowest rank that recorded it gave no value" in masked
    assert "'input 1' was not compared: rank 1 of 2 recorded it, and nothing did on 1 rank" in lone
    assert "gradient differs by a large factor between 1 rank and 2 ranks" in small


@pytest.mark.parametrize("end", [lambda: pytest.skip("too large"), lambda: 1 / 0], ids=["skip", "error"])
def test_a_larger_world_that_does_not_run_hides_no_difference(end):
    with pytest.raises(AssertionError, match="result is not the same on 2 ranks"):
        assert_size_invariant(lambda world: end() if world.size == 3 else world.size, (1, 2, 3))


def records(values, rank=0):
    leaves = ({leaf.path: leaf for leaf in flatten(value, "x", whole=True)} for value in values)
    return divergence.Records([[Entry("x", step, each, rank=rank) for step, each in enumerate(leaves)]])


def report_of(steps_by_size):
    with pytest.raises(AssertionError) as caught:
        divergence.compare({size: records(steps) for size, steps in steps_by_size.items()}, DEFAULT)
    return str(caught.value)


def report(found, wanted, size=4, base=1):
    return report_of({base: wanted, size: found})


def test_a_pass_needs_a_value_that_both_sizes_have():
    with pytest.raises(UsageError, match="nothing to compare"):
        divergence.compare({2: records([1.0], rank=1), 4: records([])}, DEFAULT)


def test_every_entry_that_differs_is_named_once():
    def steps(*wrong):
        return [{name: 1 + (name in wrong[: step + 2]) for name in "abcde"} for step in range(3)]

    lines = report_of({1: steps(), 2: steps("a", "c", "b"), 4: steps("a", "e")}).splitlines()
    assert lines[0].startswith("x['a'] at step 0 is not the same on 2 ranks")
    assert lines[-1] == "Also different: x['c'] at step 0, x['b'] at step 1, x['e'] at step 0 on 4 ranks"
    assert report([[1] * 204], [[0] * 204]).endswith("x[200] and 3 more")


@pytest.mark.parametrize(
    ("factors", "phrase"),
    [
        ({2: 2, 4: 4}, "2.0 times the single-process value: the world size."),
        ({2: 2}, "A third size would tell that from a constant factor."),
        ({2: 2, 4: 2}, "2 times the single-process value throughout, at every larger size."),
        ({2: 2, 4: 3}, "2 times the single-process value throughout."),
        ({2: 1, 4: 4}, "4 times the single-process value throughout."),
    ],
)
def test_a_hint_holds_at_every_size(factors, phrase):
    text = report_of({size: [VALUES * factor] for size, factor in {1: 1, **factors}.items()})
    assert phrase in text
    assert ("third size" in text) == (len(factors) == 1)


@pytest.mark.parametrize(
    ("found", "wanted", "warns"),
    [
        (VALUES * 2e-9, VALUES * 1e-9, True),
        (1.6e-5, 8e-6, True),
        (VALUES * 0, VALUES * 1e-6, True),
        (VALUES.flip(0) * 1e-6, VALUES * 1e-6, True),
        ([VALUES, VALUES * 2e-9], [VALUES, VALUES * 1e-9], True),
        ([VALUES, VALUES.flip(0) * 1e-8], [VALUES, VALUES * 1e-8], False),  # Rounding around zero.
        (VALUES * 1.01e-6, VALUES * 1e-6, False),
        ([VALUES * 0, VALUES[:0], math.inf, 1, "a"], [VALUES * 0, VALUES[:0], math.inf, 1, "a"], False),
    ],
)
def test_what_passes_only_by_atol(found, wanted, warns):
    worlds = {1: records([wanted]), 2: records([found])}
    divergence.compare(worlds, DEFAULT)
    assert len(list(divergence.doubts(worlds, DEFAULT))) == warns


@pytest.mark.parametrize(
    ("found", "phrase"),
    [
        (VALUES * 4, "4.0 times the single-process value: the world size."),
        (VALUES / 4, "0.25 times the single-process value: one over the world size."),
        (VALUES * 2, ": the square root of the world size."),
        (VALUES / 2, ": one over the square root of the world size."),
        (VALUES * 16, ": the square of the world size."),
        (VALUES * 1.5, "1.5 times the single-process value throughout."),
        (VALUES[:1], "the size of one rank's shard"),
        (VALUES.flip(0), "the same numbers in another order"),
    ],
)
def test_telling_differences(found, phrase):
    assert phrase in report([found], [VALUES])


def test_ratios_between_two_distributed_worlds():
    assert "2.0 times the value on 2 ranks: the ratio of the world sizes" in report([6.0], [3.0], base=2)


@pytest.mark.parametrize(
    ("found", "wanted"), [(VALUES + 1, VALUES), (1.5, 1.0), (0.0, 1.0), (VALUES, VALUES * 0)]
)
def test_no_hint_is_made_up(found, wanted):
    assert len(report([found], [wanted]).splitlines()) == 3


def test_another_number_of_steps():
    assert "x has 1 steps on 4 ranks and 2 on 1 rank" in report([1], [1, 1])
    assert "x has 3 steps on 4 ranks and 2 on 1 rank" in report([1, 1, 1], [1, 1])
