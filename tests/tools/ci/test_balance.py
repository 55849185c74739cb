import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from everyrank._tools.ci.balance import lower_bound, split, split_within, weigh

seeded = settings(derandomize=True, deadline=None, max_examples=80, database=None)


def timed(seconds):
    return {f"t{at}": time for at, time in enumerate(seconds)}


def longest(shards):
    return max(shard.seconds for shard in shards)


@seeded
@given(
    st.sets(st.text(max_size=3), max_size=40),
    st.dictionaries(st.text(max_size=3), st.floats(0, 1e6)),
    st.integers(1, 12),
    st.randoms(use_true_random=False),
)
def test_shards_are_disjoint_and_complete_in_any_order_with_stale_durations(tests, durations, count, chance):
    shuffled = chance.sample(sorted(tests), len(tests))
    shards = split(sorted(tests), durations, count)
    assert len(shards) == count
    assert sorted(test for shard in shards for test in shard.tests) == sorted(tests)
    assert split(shuffled, dict(reversed(durations.items())), count) == shards


@seeded
@given(st.lists(st.integers(1, 100), min_size=1, max_size=8), st.integers(2, 3))
def test_few_tests_come_within_five_percent_of_the_best_split(seconds, count):
    best = min(
        max(sum(time for time, at in zip(seconds, places, strict=True) if at == one) for one in range(count))
        for places in itertools.product(range(count), repeat=len(seconds))
    )
    durations = timed(seconds)
    assert lower_bound(weigh(durations, durations), count) / 1e6 <= best + 1e-9
    assert longest(split(durations, durations, count)) <= 1.05 * best


@pytest.mark.parametrize("count", [2, 3, 4, 8, 16])
def test_the_worst_case_of_longest_first(count):
    durations = timed([count, *(time for time in range(count, 2 * count) for _ in "ab")])
    assert longest(split(durations, durations, count)) <= 1.05 * 3 * count


@pytest.mark.parametrize(("tests", "count"), [(30, 8), (100, 32), (1000, 64), (20_000, 7)])
@pytest.mark.parametrize("shape", ["uniform", "long tail"])
def test_the_longest_shard_is_within_five_percent_of_the_lower_bound(tests, count, shape):
    chance = random.Random(tests)
    draw = {"uniform": lambda: chance.uniform(1, 60), "long tail": lambda: chance.lognormvariate(0, 1.5)}
    durations = timed([draw[shape]() for _ in range(tests)])
    bound = max(sum(durations.values()) / count, *durations.values())
    assert longest(split(durations, durations, count)) <= 1.05 * bound


def test_tests_that_take_no_time_are_still_spread():
    durations = timed([0] * 100)
    assert [len(shard.tests) for shard in split(durations, durations, 4)] == [25] * 4


def test_an_unknown_test_counts_as_the_mean_of_its_neighbours():
    assert split(["a", "b", "new"], {"a": 2, "b": 4, "deleted": 900}, 1)[0].seconds == 9


@pytest.mark.parametrize(
    ("seconds", "most", "shards"),
    [([10] * 6, 9, 1), ([10] * 7, 9, 2), ([35] * 40, 256, 40), ([500, 40, 40], 3, 2), ([60] * 9, 4, 4)],
)
def test_a_budget_takes_as_few_shards_as_it_can(seconds, most, shards):
    durations = timed(seconds)
    assert len(split_within(durations, durations, 60, most)) == shards
