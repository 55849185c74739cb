"""The order that the rule reads from spans, against true vector clocks, on seeded random programs."""

import itertools
import random
from types import SimpleNamespace

import pytest

from everyrank._rank.tap.call_log import CallLog
from everyrank._rank.tap.training.file_log import FileLog
from everyrank._rules.advice.file_races import racing
from everyrank._rules.checker.calls import Call, Group


def simulate(seed, groups, path):
    """Two ranks write once, at random places among the calls. Returns the truth, and the rule's answer."""
    chance, size = random.Random(seed), 4
    observations = [[] for _ in range(size)]
    calls, keys = [CallLog(rank) for rank in range(size)], itertools.count()
    observers = [SimpleNamespace(calls=calls[rank], emit=observations[rank].append) for rank in range(size)]
    logs = [FileLog(observer, "0") for observer in observers]
    knows = [set() for _ in range(size)]
    actions = [chance.choice(groups) for _ in range(chance.randrange(12))] + chance.sample(range(size), 2)
    chance.shuffle(actions)
    ordered = False
    for action in actions:
        if isinstance(action, int):
            logs[action].opened(path, "w")
            ordered = bool(knows[action])
            knows[action].add(action)
        elif isinstance(action, list):
            sender, receiver = action
            group = Group(1, "0", tuple(range(size)), "gloo")
            calls[sender].issued(next(keys), Call("send", group, peer=receiver))
            calls[receiver].issued(next(keys), Call("recv", group, peer=sender))
            knows[receiver] |= knows[sender]
        else:
            common = set().union(*(knows[rank] for rank in action))
            for rank in action:
                calls[rank].issued(next(keys), Call("barrier", Group(1, str(action), action, "gloo")))
                knows[rank] = set(common)
    for log in logs:
        log.settle()
    return not ordered, bool(list(racing(observations, lambda *_: False)))


@pytest.mark.parametrize(
    ("groups", "share_found"),
    [([(0, 1, 2, 3)], 1), ([(0, 1, 2, 3), (0, 1), (2, 3), (0, 2), (1, 3), [0, 3], [3, 1], [1, 0]], 0.95)],
)
def test_no_race_is_made_up_and_few_are_missed(groups, share_found, tmp_path):
    results = [simulate(seed, groups, tmp_path / "file") for seed in range(1000)]
    assert (False, True) not in results
    races = [found for real, found in results if real]
    assert len(races) > 100 and sum(races) >= share_found * len(races)
