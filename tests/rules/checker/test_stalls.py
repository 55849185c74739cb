"""Which waits can never end, and on what assumption."""

import pytest
from support.scripted_calls import HASH, OTHER_HASH, Ranks

from everyrank._rules.checker.stalls import Doubt

NONE, ALGORITHM, TIMEOUT = Doubt
FINISHED = ["peer-finished"]


@pytest.mark.parametrize(
    ("backend", "op", "fields", "doubt", "awaited"),
    [
        ("gloo", "all_reduce", {}, NONE, {1, 2}),
        ("mpi", "all_reduce", {}, NONE, {1, 2}),
        ("gloo", "all_reduce", {"size": 0}, ALGORITHM, {1, 2}),
        ("gloo", "all_to_all", {"sends": (1, 1, 1), "receives": (1, 0, 1)}, ALGORITHM, {1, 2}),
        ("gloo", "all_reduce", {"timeout": 59}, TIMEOUT, {1, 2}),
        ("gloo", "all_reduce", {"timeout": 60}, NONE, {1, 2}),
        ("mpi", "gather", {"peer": 0}, NONE, {1, 2}),
        ("mpi", "reduce", {"peer": 0}, NONE, {1, 2}),
        ("mpi", "monitored_barrier", {"peer": 0}, NONE, {1, 2}),
        ("mpi", "gather", {"peer": 1}, ALGORITHM, {1, 2}),
        ("gloo", "gather", {"peer": 1}, NONE, {1, 2}),
        ("mpi", "broadcast", {"peer": 1}, NONE, {1}),
        ("mpi", "broadcast", {"peer": 0}, ALGORITHM, {1, 2}),
        ("gloo", "broadcast", {"peer": 0}, NONE, {1, 2}),
        ("gloo", "send", {"peer": 1}, NONE, {1}),
        ("mpi", "send", {"peer": 1}, ALGORITHM, {1}),
        ("mpi", "recv", {"peer": 1}, NONE, {1}),
        ("gloo", "recv", {}, NONE, {1, 2}),
    ],
)
def test_a_wait_for_finished_ranks(backend, op, fields, doubt, awaited):
    ranks = Ranks(3, backend)
    ranks.call(0, op, "wait", **fields)
    assert ranks.doubt() is None
    ranks.finish(1, 2)
    assert (ranks.doubt(), ranks.stall(doubt)) == (doubt, {0: awaited})
    assert ranks.convict(doubt) == FINISHED and ranks.checker.stuck


@pytest.mark.parametrize(
    ("op", "peer", "doubt"), [("all_reduce", None, NONE), ("broadcast", 0, ALGORITHM), ("recv", None, None)]
)
def test_a_wait_for_one_finished_rank_and_one_that_runs(op, peer, doubt):
    ranks = Ranks(3)
    ranks.call(0, op, "wait", peer=peer)
    ranks.finish(2)
    assert ranks.doubt() == doubt
    assert ranks.stall(ALGORITHM) == ({} if doubt is None else {0: {2}})


def test_a_broadcast_that_has_its_root_may_end_without_the_rest():
    ranks = Ranks(3)
    ranks.each("broadcast", "wait", peer=[0, 0])
    ranks.finish(2)
    assert ranks.doubt() == ALGORITHM


@pytest.mark.parametrize(("timeout", "doubt"), [(None, NONE), (60.0, NONE), (59.0, TIMEOUT)])
def test_a_waits_own_timeout(timeout, doubt):
    ranks = Ranks()
    ranks.matcher.waits(0, 1, [ranks.call(0, "barrier", "start"), 99], timeout, "")
    ranks.finish(1)
    assert ranks.doubt() == doubt
    assert ranks.matcher.ranks[0].recent[0].timed == (doubt == TIMEOUT)


@pytest.mark.parametrize(
    ("backend", "left", "doubt"),
    [("gloo", "0", TIMEOUT), ("gloo", None, TIMEOUT), ("gloo", "1", NONE), ("nccl", None, NONE)],
)
def test_a_peer_that_destroyed_the_group_may_make_the_wait_raise(backend, left, doubt):
    ranks = Ranks(2, backend)
    ranks.call(0, "barrier", "wait")
    ranks.matcher.left(1, 1, left)
    ranks.finish(1)
    assert ranks.doubt() == doubt


def test_a_finished_ranks_threads_may_still_call():
    ranks = Ranks()
    ranks.call(0, "barrier", "wait")
    ranks.finish(1, busy_threads=True)
    assert ranks.doubt() == TIMEOUT


@pytest.mark.parametrize("trouble", ["failed", "raised", "mismatched", "finished too"])
def test_a_wait_after_other_trouble_is_no_stall(trouble):
    ranks = Ranks(3)
    if trouble == "mismatched":
        ranks.call(0, "barrier")
        ranks.call(1, "gather")
    elif trouble == "raised":
        ranks.call(2, "send", "raise", peer=1)
    ranks.call(0, "barrier" if trouble == "mismatched" else "recv", "wait", peer=1)
    ranks.finish(1, 0 if trouble == "finished too" else 1)
    if trouble == "failed":
        ranks.matcher.failed(2)
    assert ranks.doubt() is None


def test_a_wait_beyond_a_mismatch_that_came_to_light_later_is_no_stall():
    ranks = Ranks()
    ranks.call(0, "barrier")
    ranks.call(0, "barrier", "wait")
    ranks.call(1, "gather")
    ranks.finish(1)
    assert ranks.doubt() is None


@pytest.mark.parametrize(("op", "doubt"), [("barrier", NONE), ("all_reduce", ALGORITHM)])
def test_calls_that_differed_wait_for_nobody(op, doubt):
    ranks = Ranks(ignore=["collective-mismatch", "argument-mismatch"])
    ranks.call(0, "all_reduce", "wait")
    ranks.call(1, op, "wait", size=9)
    assert (ranks.doubt(), ranks.stall(doubt)) == (doubt, {0: set(), 1: set()})
    assert ranks.convict() == [] and not ranks.checker.stuck


def test_a_stall_is_not_told_where_an_error_explains_it():
    ranks = Ranks(3)
    ranks.each("all_reduce", size=[1, 2])
    ranks.call(0, "recv", "wait", peer=1)
    ranks.finish(1)
    assert ranks.convict() == ["argument-mismatch"] and ranks.checker.stuck


def test_a_warning_neither_explains_a_stall_nor_makes_one_fatal():
    for ignore in ([], FINISHED):
        ranks = Ranks(ignore=ignore)
        ranks.each("all_reduce", shapes=[((2, 2),), ((4,),)])
        ranks.call(0, "barrier", "wait")
        ranks.finish(1)
        assert ranks.convict() == ["shape-differs", *FINISHED * (not ignore)]
        assert ranks.checker.stuck == (not ignore)


@pytest.mark.parametrize("step", [1, -1])
def test_a_pipeline_whose_head_runs_is_free_whichever_way_it_flows(step):
    ranks = Ranks(5)
    head, *rest = range(5)[::step]
    for rank in rest:
        ranks.call(rank, "recv", "wait", peer=rank - step)
    assert ranks.doubt() is None
    ranks.finish(head)
    assert ranks.stall() == {rank: {rank - step} for rank in rest}


@pytest.mark.parametrize(
    ("thread", "peer", "stuck"), [(2, 1, True), (2, 2, False), (-1, 1, True), (-1, 2, False)]
)
def test_every_thread_and_callback_of_a_rank_must_be_stuck(thread, peer, stuck):
    ranks = Ranks(3)
    ranks.call(0, "recv", "wait", peer=1)
    ranks.call(0, "recv", "wait", peer=peer, thread=thread)
    ranks.finish(1)
    assert bool(ranks.stall()) == stuck


@pytest.mark.parametrize(("thread", "stuck"), [(0, True), (-1, False)])
def test_a_callback_alone_holds_nobody_up(thread, stuck):
    ranks = Ranks()
    ranks.call(0, "barrier", "wait", thread=thread)
    ranks.finish(1)
    assert bool(ranks.stall()) == stuck


def test_a_receive_from_any_rank_and_a_send_free_each_other():
    ranks = Ranks()
    ranks.call(0, "recv", "wait")
    number = ranks.call(1, "send", "wait", peer=0)
    assert ranks.doubt() is None
    ranks.end(1, number)
    ranks.finish(1)
    assert ranks.doubt() is None


def test_a_send_may_end_once_a_receive_from_any_rank_has_begun():
    ranks = Ranks()
    ranks.call(0, "recv", "start")
    ranks.call(0, "barrier", "wait")
    ranks.call(1, "send", "wait", peer=0)
    assert ranks.doubt() is None


@pytest.mark.parametrize(("backend", "doubt"), [("gloo", NONE), ("nccl", ALGORITHM)])
def test_new_group_waits_for_its_members_only(backend, doubt):
    ranks = Ranks(4, backend)
    for rank in (0, 3):
        ranks.new_group(rank, 1, (0, 1), "wait")
    ranks.finish(2)
    assert ranks.doubt() is None
    ranks.finish(1)
    assert (ranks.doubt(), ranks.stall(doubt)) == (doubt, {0: {1}})


def test_new_group_that_all_have_called_is_only_slow():
    ranks = Ranks()
    ranks.new_group(0, HASH, (0, 1), "wait")
    ranks.new_group(1, HASH, (0, 1))
    assert ranks.doubt() is None
    ranks.new_group(1, HASH, (0, 1), "wait")
    assert ranks.doubt() is None


@pytest.mark.parametrize("helps", [False, True])
def test_a_split_waits_for_every_rank_whatever_group_that_asks_for(helps):
    ranks = Ranks(3, "nccl")
    for rank in range(3):
        ranks.new_group(rank, 1, (0, 1), split_off=True)
    ranks.new_group(0, HASH, (0, 1), "wait", split_off=True)
    ranks.new_group(1, OTHER_HASH, (0, 1), "wait", split_off=True)
    ranks.new_group(2, "c" * 40, (2,), split_off=helps)
    ranks.finish(2)
    assert ranks.stall(ALGORITHM) == ({} if helps else {0: {2}, 1: {2}})


@pytest.mark.parametrize(
    ("backend", "op", "fields", "doubt"),
    [
        ("nccl", "barrier", {"blocks": True}, NONE),
        ("gloo", "barrier", {"blocks": True}, NONE),
        ("nccl", "barrier", {"blocks": True, "timeout": 5}, TIMEOUT),
        ("nccl", "barrier", {}, ALGORITHM),
        ("nccl", "all_reduce", {"blocks": True}, ALGORITHM),
        ("nccl", "send", {"peer": 1}, ALGORITHM),
        ("nccl", "recv", {"peer": 1}, ALGORITHM),
        ("nccl", "recv", {}, None),
        ("gloo", "all_reduce", {}, None),
    ],
)
def test_a_call_inside_its_operator(backend, op, fields, doubt):
    ranks = Ranks(2, backend)
    ranks.all("barrier")
    ranks.call(0, op, "inside", **fields)
    assert ranks.doubt() is None
    ranks.finish(1)
    assert ranks.doubt() == doubt
    assert ranks.convict(TIMEOUT) == FINISHED * (doubt is not None)


@pytest.mark.parametrize("before", [0, 1])
@pytest.mark.parametrize("then", ["inside", "end"])
@pytest.mark.parametrize("op", ["barrier", "all_reduce"])
def test_a_barrier_inside_its_operator_meets_the_peers_call(op, then, before):
    ranks = Ranks(2, "nccl")
    for _ in range(before):
        ranks.all("gather")
    ranks.call(0, "barrier", "inside", blocks=True)
    ranks.call(1, op, then)
    if then == "end":
        ranks.finish(1)
    assert ranks.convict(NONE) == ["collective-mismatch"] * (op != "barrier")


def test_an_operator_is_not_compared_with_one_at_another_place_or_beyond_a_mismatch():
    ranks = Ranks(2, "nccl")
    ranks.call(0, "gather")
    ranks.call(0, "barrier", "inside", blocks=True)
    number = ranks.call(1, "gather", "inside")
    assert ranks.doubt() is None
    ranks.matcher.refused(1, number)
    ranks.call(1, "all_reduce")
    ranks.finish(1)
    assert ranks.doubt() is None


@pytest.mark.parametrize(
    ("calls", "stuck"),
    [
        ([("send", True), ("send", True)], False),
        ([("recv", False), ("recv", False)], False),
        ([("recv", True), ("send", True)], False),
        ([("barrier", True), ("recv", False)], False),
        ([("recv", True), ("recv", True)], True),
    ],
)
def test_ranks_inside_one_group_may_be_connecting(calls, stuck):
    ranks = Ranks(2, "nccl")
    for rank, (op, blocks) in enumerate(calls):
        ranks.call(rank, op, "inside", blocks=blocks, peer=None if op == "barrier" else 1 - rank)
    assert bool(ranks.stall(TIMEOUT)) == stuck


def test_a_cycle_through_the_operators_of_two_groups():
    ranks = Ranks(3, "nccl")
    ranks.each("barrier", "inside", group=[ranks.world, ranks.group(1, 0, 1)], common={"blocks": True})
    ranks.call(2, "all_reduce", "inside", group=ranks.group(2, 1, 2))
    assert ranks.convict(NONE) == ["deadlock"]
    assert [len(rank.in_backend()) for rank in ranks.matcher.ranks] == [0, 0, 1]


@pytest.mark.parametrize(
    ("op", "posted", "stuck"),
    [
        ("send", [(1, "recv", 0)], False),
        ("recv", [(1, "send", 0)], False),
        ("send", [(1, "recv", None)], False),
        ("send", [(1, "recv", None)] * 2, False),
        ("send", [(0, "send", 1)], True),
        ("send", [(1, "recv", 2)], True),
    ],
)
def test_a_message_inside_its_operator_needs_nobody_once_its_partner_is_posted(op, posted, stuck):
    ranks = Ranks(3, "nccl")
    for rank, other, peer in posted:
        ranks.call(rank, other, "start", peer=peer)
    ranks.call(0, op, "inside", peer=1)
    ranks.finish(1)
    assert bool(ranks.stall(ALGORITHM)) == stuck


@pytest.mark.parametrize(
    ("backend", "op", "then", "fields", "codes"),
    [
        ("nccl", "all_reduce", "end", {}, FINISHED),
        ("nccl", "all_reduce", "drop", {}, FINISHED),
        ("nccl", "all_reduce", "start", {}, []),
        ("nccl", "all_reduce", "end", {"size": 0}, []),
        ("nccl", "all_to_all", "end", {"sends": (1, 0), "receives": (1, 0)}, []),
        ("nccl", "all_reduce", "end", {"timeout": 30}, []),
        ("gloo", "all_reduce", "end", {}, FINISHED),
        ("gloo", "all_reduce", "drop", {}, []),
        ("nccl", "send", "end", {"peer": 1}, FINISHED),
        ("nccl", "recv", "end", {"peer": 1}, FINISHED),
        ("nccl", "send", "start", {"peer": 1}, []),
        ("mpi", "send", "end", {"peer": 1}, FINISHED),
        ("gloo", "send", "end", {"peer": 1}, []),
    ],
)
def test_a_call_that_nobody_is_seen_to_wait_for(backend, op, then, fields, codes):
    ranks = Ranks(2, backend)
    ranks.all("barrier")
    ranks.call(0, op, then, **fields)
    ranks.finish(0)
    ranks.finish(1, busy_threads=True)
    assert ranks.review() == []
    ranks.finish(1)
    assert ranks.review() == ranks.close() == codes


@pytest.mark.parametrize("op", ["all_reduce", "send"])
@pytest.mark.parametrize("excuse", ["", "destroyed", "failed", "raised", "strangers"])
def test_what_excuses_an_unanswered_call(op, excuse):
    ranks = Ranks(3, "nccl", joined=excuse != "strangers")
    ranks.call(0, op, peer=1 if op == "send" else None)
    if excuse == "failed":
        ranks.matcher.failed(2)
    elif excuse == "raised":
        ranks.call(2, op, "raise", peer=1 if op == "send" else None)
    elif excuse == "destroyed":
        ranks.matcher.left(1, 1, None)
    ranks.finish(1)
    assert ranks.review() == FINISHED * (excuse in ("", "destroyed"))


def test_gloo_may_have_answered_after_the_group_was_destroyed():
    ranks = Ranks()
    ranks.call(0, "all_reduce")
    ranks.matcher.left(1, 1, "0")
    ranks.finish()
    assert ranks.close() == []


@pytest.mark.parametrize("op", ["send", "recv"])
@pytest.mark.parametrize(("then", "codes"), [("end", []), ("start", FINISHED)])
def test_an_unknown_backend_may_ignore_tags(op, then, codes):
    ranks = Ranks(2, "vendor")
    ranks.call(0, op, peer=1, tag=1)
    ranks.call(1, "recv" if op == "send" else "send", then, peer=0, tag=2)
    ranks.finish()
    assert ranks.close() == codes


@pytest.mark.parametrize(
    ("backend", "then", "end", "codes"),
    [
        ("nccl", "end", "dies", FINISHED),
        ("nccl", "inside", "dies", FINISHED),
        ("nccl", "end", "is stopped", FINISHED),
        ("nccl", "end", "finishes", []),
        ("nccl", "end", "another dies", []),
        ("nccl", "wait", "catches", []),
        ("nccl", "inside", "refuses", FINISHED),
        ("gloo", "wait", "dies", []),
    ],
)
def test_a_short_timeout_that_raises_nothing(backend, then, end, codes):
    ranks = Ranks(3, backend)
    number = ranks.call(0, "all_reduce", then, timeout=30)
    ranks.finish(1)
    if then != "end":
        ranks.foresee()
    assert ranks.review() == []
    if end == "catches":
        ranks.raises(0, number)
        ranks.call(0, "barrier", group=ranks.group(1, 0))
    elif end == "refuses":
        ranks.matcher.refused(0, number)
    if end == "finishes":
        ranks.finish(0)
    elif end == "another dies":
        ranks.matcher.failed(2)
        ranks.matcher.failed(0)
    elif end != "is stopped":
        ranks.matcher.failed(0)
    assert ranks.close() == codes


def test_a_foreseen_stall_that_came_undone_explains_nothing():
    ranks = Ranks(2, "nccl")
    ranks.call(0, "barrier", "wait", timeout=30)
    ranks.finish(1, busy_threads=True)
    ranks.foresee()
    ranks.call(1, "barrier")
    ranks.matcher.failed(0)
    assert ranks.close() == []


@pytest.mark.parametrize(
    ("op", "then", "peer", "codes"),
    [
        ("barrier", "raise", None, FINISHED),
        ("recv", "raise", 1, FINISHED),
        ("send", "cut off", 1, FINISHED),
        ("send", "refuse", 1, []),
        ("recv", "cut off", None, []),
        ("broadcast", "cut off", 1, []),
    ],
)
@pytest.mark.parametrize("peer_state", ["finished", "running", "shaken", "stranger"])
def test_an_error_that_a_finished_peer_caused(op, then, peer, codes, peer_state):
    ranks = Ranks(joined=peer_state != "stranger")
    if peer_state == "shaken":
        ranks.call(1, "barrier", "raise", group=ranks.group(1))
    ranks.call(0, op, then, peer=peer)
    if peer_state != "running":
        ranks.finish(1)
    ranks.matcher.failed(0)
    assert ranks.close() == codes * (peer_state == "finished")


@pytest.mark.parametrize(
    ("failures", "third", "codes"),
    [([0], None, FINISHED), ([0, 2], None, []), ([0, 2], "raise", FINISHED), ([3, 0], None, [])],
)
def test_a_finished_peer_is_not_blamed_where_a_rank_crashed(failures, third, codes):
    ranks = Ranks(4)
    ranks.call(0, "barrier", "raise", group=ranks.group(1, 0, 1, 2))
    if third:
        ranks.call(2, "barrier", third, group=ranks.group(2, 0, 2))
    ranks.finish(1)
    for rank in failures:
        ranks.matcher.failed(rank)
    assert ranks.close() == codes


def test_messages_that_have_paired_are_only_slow():
    ranks = Ranks()
    ranks.call(0, "send", "wait", peer=1)
    ranks.call(1, "recv", "wait", peer=0)
    assert ranks.doubt() is None


def test_a_rank_whose_stream_has_ended_may_yet_turn_out_to_have_failed():
    ranks = Ranks(2, "nccl")
    ranks.call(0, "all_reduce")
    ranks.matcher.closed(1)
    assert ranks.review() == []


@pytest.mark.parametrize(
    ("second", "codes"), [({"then": "start"}, FINISHED), ({"timeout": 5}, []), ({"size": 9}, [])]
)
def test_an_unanswered_call_of_two_ranks(second, codes):
    ranks = Ranks(3, "nccl", ignore=["argument-mismatch"])
    ranks.call(0, "all_reduce")
    ranks.call(1, "all_reduce", **second)
    ranks.finish(2)
    assert ranks.review() == codes


def test_a_call_beyond_a_mismatch_is_not_unanswered():
    ranks = Ranks(2, "nccl", ignore=["collective-mismatch"])
    ranks.call(0, "barrier")
    ranks.call(0, "barrier")
    ranks.call(1, "gather")
    ranks.finish()
    assert ranks.close() == []


def test_a_rank_behind_an_ignored_mismatch_is_no_deadlock():
    ranks = Ranks(3, ignore=["collective-mismatch"])
    ranks.call(0, "barrier", "wait")
    ranks.call(1, "gather", "wait")
    ranks.call(2, "recv", "wait", peer=0)
    assert len(ranks.stall()) == 3 and ranks.convict() == []


def test_a_foreseen_stall_that_one_rank_got_out_of_explains_nothing():
    ranks = Ranks(2, "nccl")
    numbers = ranks.each("recv", "wait", peer=[1, 0], common={"timeout": 5})
    ranks.foresee()
    ranks.raises(1, numbers[1])
    ranks.matcher.failed(0)
    assert ranks.close() == []


def test_a_stuck_operator_is_matched_though_another_thread_is_inside_another_group():
    ranks = Ranks(2, "nccl")
    ranks.call(0, "all_reduce", "inside", blocks=True)
    ranks.call(1, "barrier", "inside", blocks=True)
    ranks.call(1, "all_reduce", "inside", group=ranks.group(1), thread=2)
    ranks.checker.convict({0: ranks.checker.stall([0], Doubt.ALGORITHM)[0]})
    assert ranks.codes == ["collective-mismatch"]


def test_a_message_that_raised_inside_its_operator_blames_no_finished_peer():
    ranks = Ranks()
    ranks.raises(0, ranks.call(0, "send", "inside", peer=1))
    ranks.finish(1)
    ranks.matcher.failed(0)
    assert ranks.close() == []
