"""What is known of a rank's exception once it has left the rank."""

import threading
import unittest

import pytest
import torch.distributed as dist

from everyrank._core.model.outcomes import Stage
from everyrank._rank.worker import exceptions


class Locked(KeyError):
    def __init__(self):
        super().__init__("held")
        self.lock = threading.Lock()


class Demanding(ValueError):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class Skipped(Exception):
    pass


@pytest.mark.parametrize("error", [Locked(), Demanding(1, 2), pytest.fail.Exception("no")], ids=type)
def test_one_that_does_not_survive_pickling_keeps_its_class_name_and_message(error):
    arrived = exceptions.unpack(exceptions.pack(error))
    assert isinstance(arrived, type(error))
    assert (type(arrived).__name__, str(arrived)) == (type(error).__name__, str(error))


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (pytest.skip.Exception("why"), "skipped"),
        (pytest.xfail.Exception("why"), "skipped"),
        (unittest.SkipTest("why"), "skipped"),
        (Skipped("a class of the user's"), "failed"),
        (pytest.fail.Exception("why"), "failed"),
        (SystemExit(0), "crashed"),
    ],
    ids=repr,
)
def test_only_a_real_skip_is_taken_for_one(error, status):
    assert exceptions.describe(error, 0, Stage.CALL).status == status


@pytest.mark.parametrize(
    ("error", "lost"),
    [
        (RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer"), True),
        (dist.DistNetworkError("Broken pipe"), True),
        (RuntimeError("my server: Connection refused"), False),
        (RuntimeError("gloo: sizes differ"), False),
        (AssertionError("gloo: Connection closed by peer"), False),
    ],
    ids=repr,
)
def test_only_a_transports_own_words_mean_that_a_peer_has_gone(error, lost):
    assert exceptions.lost_peer(error) == lost
