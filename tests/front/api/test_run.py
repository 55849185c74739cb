import os
import pickle
import signal
import sys
import threading
import unittest

import pytest
import torch
import torch.distributed as dist
from support.project import Project

import everyrank


def total(world, scale, *, shift):
    value = torch.tensor(world.rank * scale + shift)
    dist.all_reduce(value)
    return world.rank, value.item()


def test_results_come_in_rank_order():
    assert everyrank.run(total, 3, args=(10,), kwargs={"shift": 1}) == [(0, 33), (1, 33), (2, 33)]


def test_closures_lambdas_and_coroutines():
    base = torch.arange(3)

    async def later(world):
        return world.size

    assert [part.tolist() for part in everyrank.run(lambda world: base + world.rank, 2)] == [
        [0, 1, 2],
        [1, 2, 3],
    ]
    assert everyrank.run(later, 1) == [1]


def test_megabytes_go_both_ways():
    data = os.urandom(20_000_000)
    assert everyrank.run(lambda world, sent: sent[::-1], 2, args=(data,)) == [data[::-1]] * 2


def test_output_is_passed_on_with_the_rank(capsys):
    everyrank.run(lambda world: print("hello", end=""), 2)
    assert {"[rank 0] hello", "[rank 1] hello"} <= set(capsys.readouterr().out.splitlines())


def test_a_failure_has_its_cause_its_line_and_every_outcome():
    class Local(Exception):
        pass

    def body(world):
        if world.rank == 1:
            raise Local("mine")
        dist.barrier()

    with pytest.raises(
        everyrank.RankFailedError, match=r'(?s)Rank 1 of 2 failed: Local: mine.*raise Local\("mine"\)'
    ) as caught:
        everyrank.run(body, 2)
    error = caught.value
    assert isinstance(error.__cause__, Local) and error.findings == ()
    assert [(outcome.rank, outcome.status) for outcome in error.outcomes] == [(0, "stopped"), (1, "failed")]


def test_an_error_can_be_pickled():
    with pytest.raises(everyrank.RankCrashedError) as caught:
        everyrank.run(lambda world: os._exit(7), 1)
    assert pickle.loads(pickle.dumps(caught.value)).outcomes[0].exit_code == 7


def test_a_skip_is_a_skip():
    with pytest.raises(unittest.SkipTest, match=r"no reason \(ranks 0-1\)"):
        everyrank.run(lambda world: pytest.skip("no reason"), 2)
    with pytest.raises(everyrank.WorldSkipped, match="cuda") as caught:
        everyrank.run(print, 64, device="cuda")
    assert not isinstance(caught.value, everyrank.WorldError)


def strike(failure):
    if os.environ["RANK"] == "1":
        failure()


class Imported:
    """Strikes as the rank loads it."""

    def __init__(self, failure):
        self.failure = failure

    def __reduce__(self):
        return strike, (self.failure,)


def spin():
    while True:
        pass


def raise_unpicklable():
    raise ValueError(threading.Lock())


@pytest.mark.parametrize(
    ("failure", "error"),
    [
        (lambda: 1 / 0, everyrank.RankFailedError),
        (raise_unpicklable, everyrank.RankFailedError),
        (lambda: sys.exit(0), everyrank.RankCrashedError),
        (lambda: os._exit(0), everyrank.RankCrashedError),
        (lambda: signal.raise_signal(signal.SIGKILL), everyrank.RankCrashedError),
        (lambda: signal.raise_signal(signal.SIGSEGV), everyrank.RankCrashedError),
        (lambda: signal.raise_signal(signal.SIGSTOP), everyrank.WorldTimeoutError),
        (spin, everyrank.WorldTimeoutError),
    ],
)
def test_a_fault_during_the_imports(failure, error):
    timeout = 1.5 if error is everyrank.WorldTimeoutError else 120
    with pytest.raises(error, match=r"\ARank 1 of 2 .*while importing"):
        everyrank.run(lambda world, _: None, 2, args=(Imported(failure),), timeout=timeout)


def generator(world):
    yield


@pytest.mark.parametrize(
    ("arguments", "keywords", "phrase"),
    [
        ((2, total), {}, "takes a function and then"),
        ((generator, 2), {}, "Remove its `yield`"),
        ((total, 0), {}, "at least 1"),
        ((total, 2), {"args": 5}, r"args=\(value,\)"),
        ((total, 2), {"args": (threading.Lock(),)}, "cannot be sent to the ranks"),
        ((total, 2), {"timout": 5}, "Did you mean 'timeout'"),
        ((total, 2), {"device": ["cpu", "cuda"]}, "one device and one backend"),
    ],
)
def test_misuse(arguments, keywords, phrase):
    with pytest.raises(everyrank.UsageError, match=phrase):
        everyrank.run(*arguments, **keywords)


def test_a_result_that_cannot_be_sent():
    with pytest.raises(everyrank.RankFailedError, match="result, a lock, cannot be sent back"):
        everyrank.run(lambda world: threading.Lock(), 1)


def test_no_world_outside_a_rank():
    with pytest.raises(everyrank.UsageError, match="not running in a rank"):
        everyrank.current_world()


def test_from_several_threads():
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(3) as threads:
        results = list(
            threads.map(lambda n: everyrank.run(total, 2, args=(n,), kwargs={"shift": 0}), range(6))
        )
    assert results == [[(0, n), (1, n)] for n in range(6)]


def test_in_a_script_without_pytest(tmp_path):
    script = """
    import os, sys, everyrank, helper
    print(everyrank.run(helper.imported_as, 2), "pytest" in sys.modules)
    os.environ["LATER"] = "set"
    print(everyrank.run(lambda world: os.environ["LATER"], 1))
    try:
        import endless
    except everyrank.WorldError as error:
        print(error)
    """
    helper = "import os\nRANK = os.environ.get('RANK')\ndef imported_as(world): return RANK"
    endless = "import everyrank\ndef body(world): pass\neveryrank.run(body, 1)"
    run = Project(tmp_path, script=script, helper=helper, endless=endless).python("script.py")
    assert run.output.startswith("['0', '1'] False\n['set']\n") and "while a rank was importing" in run.output
