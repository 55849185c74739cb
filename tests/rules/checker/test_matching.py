"""Which calls belong together, and when a difference between them is told."""

import pytest
from support.scripted_calls import HASH, Ranks

from everyrank._rules.checker import compare
from everyrank._rules.checker.calls import UNCHECKED, Call, Group, Line, Site

OPERATION, ARGUMENT = ["collective-mismatch"], ["argument-mismatch"]
BASE = Call("reduce", Group(1, "0", (0, 1), "gloo"), Site(), "float32", ((2, 3),), (6,), "SUM", 0)


@pytest.mark.parametrize(
    ("one", "other", "aspects"),
    [
        ({}, {}, []),
        ({}, {"op": "gather", "dtype": "int32"}, ["operation"]),
        ({}, {"peer": 1, "dtype": "int32"}, ["root", "dtype"]),
        ({}, {"counts": (7,), "reduce": "MAX"}, ["size", "reduce op"]),
        ({}, {"reduce": ""}, []),
        ({}, {"shapes": ((3, 2),)}, ["shape"]),
        ({}, {"shapes": ((2, 1, 3),)}, []),
        ({"shapes": ((2, 2, 3),)}, {"shapes": ((2, 3, 2),)}, ["shape"]),
        ({}, {"shapes": ((3,), (3,))}, []),
        ({"counts": (0,), "shapes": ((0, 2),)}, {"counts": (0,), "shapes": ((3, 0),)}, []),
        ({"counts": (0, 6), "shapes": ((0, 2), (6,))}, {"counts": (0, 6), "shapes": ((3, 0), (6,))}, []),
        ({}, {"strides": (1, 2)}, ["strides"]),
        ({}, {"strides": (1, 2), "misfilled": True}, []),
    ],
)
def test_how_collectives_differ(one, other, aspects):
    one, other = BASE._replace(**one), BASE._replace(**other)
    assert compare.collectives(one, other) == compare.collectives(other, one) == aspects
    assert compare.is_error(aspects) == (aspects not in ([], ["shape"], ["strides"]))


@pytest.mark.parametrize(
    ("receive", "aspects"),
    [
        ({}, []),
        ({"dtype": "int32"}, ["dtype"]),
        ({"counts": (5,)}, ["size"]),
        ({"counts": (7,)}, ["length"]),
        ({"counts": (3, 3)}, ["length"]),
        ({"shapes": ((3, 2),)}, ["shape"]),
    ],
)
def test_how_messages_differ(receive, aspects):
    assert compare.messages(BASE, BASE._replace(**receive)) == aspects


def test_a_mismatch_waits_for_latecomers_only_while_we_are_patient():
    ranks = Ranks(3)
    assert not ranks.checker.undecided
    ranks.each("all_reduce", size=[1, 2])
    assert ranks.review() == [] and ranks.checker.undecided
    assert ranks.review(patient=False) == ARGUMENT and not ranks.checker.undecided
    assert [op.rank for op in ranks.checker.blamed] == [0, 1]


def test_a_mismatch_that_all_have_met_is_told_at_once():
    ranks = Ranks()
    ranks.each("all_reduce", "wait", size=[1, 2])
    assert ranks.review() == ARGUMENT and not ranks.checker.stuck


@pytest.mark.parametrize("world", ["half joined", "renumbered", "smaller", "own store"])
def test_ranks_that_may_not_be_ours_are_not_judged(world):
    ranks = Ranks(joined=False)
    ranks.matcher.joined(0, 1, 0, 2)
    if world != "half joined":
        ranks.matcher.joined(1, 1, 0 if world == "renumbered" else 1, 1 if world == "smaller" else 2)
    group = Group(UNCHECKED, "x", (0, 1), "gloo") if world == "own store" else ranks.world
    ranks.each("all_reduce", size=[1, 2], common={"group": group})
    ranks.call(0, "barrier", "wait", group=group)
    ranks.finish(1)
    assert ranks.doubt() is None and ranks.close() == []
    assert bool(ranks.matcher.orders) == (world == "half joined")


def test_a_mismatch_is_kept_until_all_ranks_have_joined():
    ranks = Ranks(3, joined=False)
    ranks.each("all_reduce", size=[1, 2], common={"group": ranks.group(1, 0, 1)})
    assert ranks.review(patient=False) == []
    for rank in range(3):
        ranks.matcher.joined(rank, 1, rank, 3)
    assert ranks.review() == ARGUMENT


def test_only_a_groups_first_error_is_told():
    ranks = Ranks()
    for line in (1, 2):
        ranks.each("all_reduce", size=[1, 2], common={"line": line})
    assert ranks.close() == ARGUMENT and "Call 1 " in str(ranks.checker.findings[0])


def test_an_ignored_error_does_not_hide_the_groups_next():
    ranks = Ranks(ignore=ARGUMENT)
    ranks.each("all_reduce", size=[1, 2])
    ranks.call(0, "barrier")
    ranks.call(1, "all_reduce")
    assert ranks.close() == OPERATION


def test_a_warning_does_not_hide_the_groups_next_finding_nor_come_before_an_error():
    ranks = Ranks()
    for line in (1, 2):
        ranks.each("all_reduce", shapes=[((2, 2),), ((4,),)], common={"line": line})
    assert ranks.review() == ["shape-differs"] * 2
    assert [op.call.site.lines[0].number for op in ranks.checker.blamed] == [1, 1]
    for name in (3, 4):
        ranks.each("all_reduce", size=[1, 2], common={"line": name, "group": ranks.group(name)})
    assert ranks.close() == ARGUMENT * 2 + ["shape-differs"] * 2
    assert [op.call.site.lines[0].number for op in ranks.checker.blamed] == [3, 3]


@pytest.mark.parametrize(("wrong", "most"), [({"size": [1, 2]}, 3), ({"shapes": [((2, 2),), ((4,),)]}, 10)])
def test_a_report_holds_only_so_many_findings(wrong, most):
    ranks = Ranks()
    for line in range(12):
        ranks.each("all_reduce", **wrong, common={"line": line, "group": ranks.group(line)})
    assert len(ranks.close()) == most


def test_one_line_is_told_once_whoever_called_it_on_whatever_group():
    ranks = Ranks()
    for caller in (1, 2):
        site = Site((Line("lib.py", 1, "sum"), Line("train.py", caller, "main")))
        for group in (ranks.world, ranks.group(caller)):
            ranks.each("all_reduce", shapes=[((2, 2),), ((4,),)], common={"site": site, "group": group})
    assert len(ranks.matcher.mismatches) == 3
    assert ranks.close() == ["shape-differs"]


def test_a_mismatch_that_the_test_expected_does_not_hide_that_line_in_a_new_group():
    ranks = Ranks()
    ranks.each("all_reduce", "raise", size=[1, 2], common={"timeout": 5})
    ranks.each("all_reduce", size=[1, 2], common={"timeout": 5, "group": ranks.group(1)})
    assert ranks.close() == ARGUMENT


def test_the_earliest_wrong_operation_is_told_though_it_comes_to_light_last():
    ranks = Ranks(3)
    for rank, ops in enumerate([["barrier", "barrier"], ["barrier", "gather"], ["gather"]]):
        for op in ops:
            ranks.call(rank, op, "start")
    assert ranks.close() == OPERATION and "Call 1 " in str(ranks.checker.findings[0])


def test_nothing_is_matched_after_a_wrong_operation_even_an_ignored_one():
    ranks = Ranks(3, ignore=OPERATION)
    ranks.call(0, "barrier")
    ranks.call(1, "barrier")
    ranks.each("all_reduce", size=[1, 2])
    ranks.call(2, "gather")
    ranks.each("all_reduce", size=[1, 2], common={"line": 2})
    assert sorted(ranks.matcher.orders[ranks.world].meetings) == [1]
    assert ranks.close() == []


@pytest.mark.parametrize("ops", [["gather", "gather", "barrier"], ["gather", "barrier", "gather"]])
@pytest.mark.parametrize("ignore", [[], OPERATION])
def test_a_wrong_operation_outranks_wrong_arguments(ops, ignore):
    ranks = Ranks(3, ignore=ignore)
    for rank, op in enumerate(ops):
        ranks.call(rank, op, size=rank + 1)
    assert ranks.close() == ([] if ignore else OPERATION)


@pytest.mark.parametrize(
    ("sends", "receives", "codes"),
    [
        ([(2,), (2,)], [(2,), (2,)], []),
        ([(2,), (3,)], [(2,), (3,)], ARGUMENT),
        ([(1, 2), (3, 4)], [(1, 3), (2, 4)], []),
        ([(1, 2), (3, 4)], [(1, 9), (2, 4)], ARGUMENT),
        ([(1, 2), (3, 4)], [(1, 3), (9, 4)], ARGUMENT),
        ([(1, 2), (1, 2)], [(1, 2), (1, 2)], ARGUMENT),
        ([(), (3, 4)], [(), (2, 4)], []),
    ],
)
def test_splits(sends, receives, codes):
    ranks = Ranks()
    ranks.each("all_to_all", sends=sends, receives=receives)
    assert ranks.close() == codes


def test_a_refused_call_takes_no_place_in_the_order():
    ranks = Ranks()
    ranks.call(0, "all_gather", "refuse")
    ranks.all("barrier")
    ranks.matcher.failed(0)
    assert ranks.close() == [] and ranks.matcher.orders[ranks.world].made == {0: 1, 1: 1}


def test_after_a_wait_has_raised_only_other_groups_are_matched():
    ranks = Ranks()
    ranks.call(0, "barrier", "raise")
    ranks.call(1, "barrier")
    ranks.each("all_reduce", size=[1, 2])
    ranks.call(0, "send", peer=1, size=9)
    ranks.call(1, "recv", peer=0)
    assert ranks.review(patient=False) == []
    ranks.each("all_reduce", size=[1, 2], common={"group": ranks.group(1)})
    assert ranks.review() == ARGUMENT


def test_the_peers_of_a_rank_whose_wait_raised_are_not_matched_either():
    ranks = Ranks(3)
    ranks.call(2, "recv", "raise", peer=0)
    ranks.each("all_reduce", size=[1, 2])
    assert ranks.close() == []


@pytest.mark.parametrize(
    ("before", "handling", "codes"),
    [
        ("raise", "OSError", []),
        ("cut off", "OSError", []),
        ("raise", "", ARGUMENT),
        ("refuse", "E", ARGUMENT),
    ],
)
def test_cleaning_up_after_a_lost_connection_is_not_matched(before, handling, codes):
    ranks = Ranks()
    ranks.call(0, "send", before, peer=1, group=ranks.group(1))
    ranks.call(0, "all_gather", "refuse")
    ranks.each("all_reduce", size=[1, 2], common={"site": Site(handling=handling)})
    assert ranks.close() == codes


@pytest.mark.parametrize("how", ["failed", "silence"])
def test_calls_after_a_failure_are_not_matched_or_flagged(how):
    ranks = Ranks()
    number = ranks.call(0, "all_reduce", "start", group=ranks.group(1))
    ranks.matcher.failed(0) if how == "failed" else ranks.matcher.silence()
    ranks.matcher.flagged(0, number, "never-awaited")
    ranks.each("all_reduce", "raise", size=[1, 2])
    ranks.call(0, "barrier", "refuse")
    ranks.call(0, "barrier", "drop")
    assert ranks.close() == []


def test_a_rank_that_failed_has_not_finished():
    ranks = Ranks()
    ranks.finish(0)
    for rank in (0, 1, 0):
        ranks.matcher.failed(rank)
    ranks.finish(1)
    assert ranks.matcher.failures == [0, 1] and not any(rank.finished for rank in ranks.matcher.ranks)


@pytest.mark.parametrize(
    ("thens", "failing", "early", "late"),
    [
        (["end", "end"], None, ARGUMENT, ARGUMENT),
        (["end", "wait"], None, [], ARGUMENT),
        (["end", "raise"], None, [], []),
        (["end", "raise"], 1, [], ARGUMENT),
        (["end", "raise"], 0, [], ARGUMENT),
    ],
)
def test_a_mismatch_under_a_short_timeout_is_told_unless_the_test_caught_its_error(
    thens, failing, early, late
):
    ranks = Ranks()
    for rank, then in enumerate(thens):
        ranks.call(rank, "all_reduce", then, size=rank + 1, timeout=59.9)
    assert ranks.review() == early
    if failing is not None:
        ranks.matcher.failed(failing)
    assert ranks.close() == late


def test_a_held_mismatch_is_told_when_its_calls_end():
    ranks = Ranks()
    numbers = ranks.each("all_reduce", "wait", size=[1, 2], common={"timeout": 5})
    assert ranks.review() == []
    for rank, number in enumerate(numbers):
        ranks.end(rank, number)
    assert ranks.review() == ARGUMENT


def test_a_caught_mismatch_is_not_blamed_for_another_calls_error():
    ranks = Ranks()
    ranks.each("all_reduce", "raise", size=[1, 2], common={"timeout": 5})
    ranks.call(0, "barrier", "refuse", group=ranks.group(1))
    ranks.matcher.failed(0)
    assert ranks.close() == []


@pytest.mark.parametrize("timeout", [5, 60])
def test_a_caught_mismatch_does_not_hide_that_line_under_a_long_timeout(timeout):
    ranks = Ranks()
    numbers = ranks.each("all_reduce", "start", size=[1, 2], common={"timeout": 5})
    ranks.each("all_reduce", "wait", size=[1, 2], common={"timeout": timeout})
    ranks.raises(0, numbers[0])
    assert ranks.review() == ARGUMENT * (timeout == 60)


def test_a_gap_in_the_record_ends_the_checking_with_its_first_reason():
    ranks = Ranks()
    ranks.each("all_reduce", size=[1, 2])
    ranks.call(0, "barrier", "wait", misfilled=True)
    ranks.finish(1)
    ranks.matcher.went_blind(0, "first")
    ranks.matcher.went_blind(1, "second")
    assert (ranks.doubt(), ranks.close(), ranks.matcher.blind) == (None, [], "first")


def test_a_flag_is_told_once_for_each_line_with_all_its_ranks():
    ranks = Ranks()
    for line, caller in [(1, 1), (1, 2), (2, 1)]:
        for rank in (0, 1):
            site = Site((Line("lib.py", line, "sum"), Line("train.py", caller + rank, "main")))
            ranks.call(rank, "all_reduce", site=site, misfilled=True)
    assert len(ranks.matcher.flags) == 4
    assert ranks.close() == ["strided-tensor"] * 2
    assert [finding.ranks for finding in ranks.checker.findings] == [(0, 1)] * 2
    assert not ranks.matcher.flags


CROSSED = [*ARGUMENT, "tags-ignored"]


@pytest.mark.parametrize(("backend", "codes"), [("gloo", []), ("nccl", CROSSED), ("nccl-lazy", CROSSED)])
def test_messages_pair_by_tag_unless_the_backend_ignores_it(backend, codes):
    ranks = Ranks(2, backend)
    for tag in (1, 2):
        ranks.call(0, "send", "start", peer=1, tag=tag, size=tag)
    for tag in (2, 1):
        ranks.call(1, "recv", "start", peer=0, tag=tag, size=tag)
    assert [code for code in ranks.close() if code != "shape-differs"] == codes
    assert not ranks.matcher.messages._inboxes


@pytest.mark.parametrize(("sender", "codes"), [(1, []), (2, ARGUMENT), (None, [])])
def test_a_receive_from_any_rank_pairs_with_the_sender_that_its_wait_names(sender, codes):
    ranks = Ranks(3)
    number = ranks.call(0, "recv", "wait", size=1)
    for rank in (1, 2):
        ranks.call(rank, "send", "start", peer=0, size=rank)
    ranks.end(0, number, sender)
    assert ranks.review() == codes
    assert [op.rank for op in ranks.matcher.messages.unpaired()] == ([3 - sender] if sender else [])


def test_a_receive_from_any_rank_keeps_its_place_while_another_pairs():
    ranks = Ranks(3)
    ranks.call(0, "recv", "start", peer=1)
    number = ranks.call(0, "recv", "wait", size=1)
    ranks.call(1, "send", peer=0)
    ranks.end(0, number, 2)
    ranks.call(2, "send", peer=0)
    assert ranks.review() == ARGUMENT


@pytest.mark.parametrize("how", ["competing", "dropped"])
def test_receives_whose_messages_are_unknown_are_left_alone(how):
    ranks = Ranks()
    ranks.call(0, "recv", "wait", peer=1, thread=2)
    first = ranks.call(0, "recv", "wait" if how == "competing" else "drop", thread=3)
    ranks.call(0, "recv", "wait", peer=1, size=1)
    ranks.call(1, "send", "wait", peer=0, size=9)
    ranks.call(1, "send", "wait", peer=0, size=9)
    assert all(op.paired for op in ranks.matcher.ranks[0].recent)
    ranks.end(0, first, 1, thread=3)
    assert ranks.doubt() is None and ranks.close() == []


@pytest.mark.parametrize(
    ("lists", "codes"),
    [
        ([(0, 1), (0, 1), (0, 1)], []),
        ([(0,), (1,), (2,)], ["group-out-of-step"]),
        ([(0, 1), (0, 1), (2,)], ["group-out-of-step"]),
        ([(1, 2), (0, 2), (0, 1)], ["group-out-of-step"]),
        ([(0, 1), (0, 1)], ["group-out-of-step"]),
        ([(0, 1), (0, 1), (0, 2)], ["group-mismatch"]),
        ([(0, 1), (1,), (2,)], ["group-mismatch"]),
        ([(0, 1), (0, 1), (2, 3), (2, 3)], ["group-mismatch"]),
    ],
)
def test_lists_passed_to_one_call_of_new_group(lists, codes):
    ranks = Ranks(max(3, len(lists)))
    for rank, members in enumerate(lists):
        ranks.new_group(rank, 1, members)
    assert ranks.checker.undecided == (codes == ["group-mismatch"])
    assert ranks.review() == [code for code in codes if code == "group-mismatch"]
    assert not ranks.checker.undecided
    ranks.finish()
    assert ranks.close() == codes


@pytest.mark.parametrize("joined", [True, False])
def test_a_group_mismatch_waits_for_latecomers_only_while_we_are_patient(joined):
    ranks = Ranks(3, joined=joined)
    ranks.new_group(0, 1, (0, 1))
    ranks.new_group(1, 1, (1, 2))
    assert ranks.review() == []
    assert ranks.review(patient=False) == ["group-mismatch"] * joined


@pytest.mark.parametrize("excuse", ["", "running", "threads", "raised", "strangers"])
def test_a_call_of_new_group_that_was_left_out_is_told_once_all_is_known(excuse):
    ranks = Ranks(joined=excuse != "strangers")
    for name in (1, 2):
        ranks.new_group(0, name, (0,), "raise" if excuse == "raised" else "end", line=name)
    ranks.finish(0)
    if excuse == "running":
        ranks.matcher.closed(1)
    else:
        ranks.finish(1, busy_threads=excuse == "threads")
    assert ranks.close() == ["group-out-of-step"] * (not excuse)


@pytest.mark.parametrize("name", [HASH, "1" * 40, "of-a-library"])
def test_a_group_with_no_count_for_a_name_needs_only_its_members(name):
    ranks = Ranks(3)
    for rank in (2, 0, 1):
        ranks.new_group(rank, name, (0, 1))
    assert not ranks.matcher.creations._open
    ranks.new_group(0, name, (0, 1))
    ranks.finish()
    assert ranks.close() == []


def test_calls_that_belong_together_share_an_index_and_keep_their_times():
    ranks = Ranks(history=9)
    for _ in range(2):
        ranks.all("barrier")
        ranks.call(0, "send", peer=1)
        ranks.call(1, "recv", peer=0)
    ranks.new_group(0, 1, (0,))
    ranks.new_group(1, 1, (0,))
    assert [[op.index for op in rank.recent] for rank in ranks.matcher.ranks] == [[0, 0, 1, 1, 0]] * 2
    assert not any(op.meeting for rank in ranks.matcher.ranks for op in rank.recent)
    call = ranks.matcher.ranks[0].recent[0].call
    for number, end in enumerate(
        [lambda: ranks.matcher.refused(0, 0, False, 7.0), lambda: ranks.matcher.broke(0, [1], 7.0)]
    ):
        ranks.matcher.issued(0, number, call, 6.0)
        end()
        op = ranks.matcher.ranks[0].recent[-1]
        assert (op.began, op.ended, op.raised) == (6, 7, True)


def test_at_the_end_nobody_waits_for_latecomers():
    ranks = Ranks(3)
    ranks.each("all_reduce", size=[1, 2])
    assert ranks.close() == ARGUMENT


def test_the_earliest_wrong_argument_is_told_and_keeps_the_blame():
    ranks = Ranks(3)
    for rank, sizes in enumerate([[1, 1], [1, 2], [2]]):
        for line, size in enumerate(sizes):
            ranks.call(rank, "all_reduce", size=size, line=line)
    ranks.review(patient=False)
    ranks.call(0, "send", peer=1, misfilled=True)
    assert ranks.close() == [*ARGUMENT, "strided-tensor"]
    assert [op.index for op in ranks.checker.blamed] == [0, 0, 0]


def test_a_short_timeout_holds_a_mismatch_back_only_for_the_call_that_has_it():
    ranks = Ranks()
    ranks.call(0, "all_reduce", size=1, timeout=5)
    ranks.call(1, "all_reduce", "wait", size=2)
    assert ranks.review() == ARGUMENT


def test_one_ranks_short_timeout_does_not_hide_that_line_later():
    ranks = Ranks()
    ranks.each("all_reduce", "start", size=[1, 2], timeout=[5, 99])
    ranks.each("all_reduce", size=[1, 2])
    assert ranks.review() == ARGUMENT


def test_equal_splits_are_compared_once_another_ranks_are_not():
    ranks = Ranks(3)
    ranks.each("all_to_all", sends=[(2,), (2, 2, 3), (2,)], receives=[(2,), (2, 2, 2), (2,)])
    assert ranks.close() == ARGUMENT


def test_a_third_ranks_line_is_no_new_divergence():
    ranks = Ranks(3)
    for rank, lines in enumerate([[1, 1, 1], [2, 2, 2], [3, 1, 3]]):
        for line in lines:
            ranks.call(rank, "barrier", line=line)
    assert [meeting.index for meeting in ranks.matcher.divergences] == [0]


def test_nothing_is_kept_of_calls_that_cannot_be_matched():
    ranks = Ranks()
    ranks.call(0, "recv", "raise", peer=1)
    number = ranks.call(1, "barrier")
    ranks.matcher.flagged(1, number, "never-awaited")
    assert not ranks.matcher.orders[ranks.world].meetings and not ranks.matcher.flags


def test_receives_from_any_rank_that_follow_each_other_are_all_matched():
    ranks = Ranks()
    for size in (4, 1):
        ranks.end(0, ranks.call(0, "recv", "wait", size=size), 1)
        ranks.call(1, "send", peer=0)
    assert ranks.review() == ARGUMENT


def test_only_a_receive_from_any_rank_is_settled_by_its_end():
    ranks = Ranks()
    named = ranks.call(0, "recv", "start", peer=1)
    any_source = ranks.call(0, "recv", "start")
    ranks.end(0, named)
    assert [op.paired for op in ranks.matcher.ranks[0].recent] == [False, False]
    ranks.matcher.released(0, any_source)
    assert [op.paired for op in ranks.matcher.ranks[0].recent] == [True, True]


def test_a_member_that_has_yet_to_call_new_group_breaks_nothing():
    ranks = Ranks(4)
    ranks.new_group(0, 1, (0, 1))
    assert not ranks.matcher.differing_creations
    for rank in (2, 3):
        ranks.new_group(rank, 1, (rank,))
    assert len(ranks.matcher.differing_creations) == 1 and ranks.review(patient=False) == []


def test_new_group_that_raised_on_one_rank_is_not_out_of_step():
    ranks = Ranks(3)
    for rank, then in enumerate(["end", "raise"]):
        ranks.new_group(rank, 1, (0, 1), then)
    ranks.finish()
    assert ranks.close() == []


@pytest.mark.parametrize(
    ("members", "backend", "named"), [((0, 1), "gloo", True), ((0,), "gloo", False), ((0, 1), "fake", False)]
)
def test_the_first_unchecked_call_between_processes_is_kept(members, backend, named):
    ranks = Ranks()
    for op in ("barrier", "all_reduce"):
        ranks.call(0, op, group=Group(UNCHECKED, "own", members, backend))
    assert getattr(ranks.matcher.unchecked, "op", None) == ("barrier" if named else None)


def test_a_call_in_which_the_rank_died_is_matched():
    ranks = Ranks()
    ranks.each("all_reduce", "inside", size=[1, 2])
    for rank in (0, 1):
        ranks.matcher.failed(rank)
    assert ranks.close() == ["argument-mismatch"]


def test_splits_that_the_backend_will_refuse_are_not_compared():
    ranks = Ranks()
    ranks.each("all_to_all", sends=[(1, 2), ()], receives=[(1, 2), ()])
    assert ranks.close() == []


def test_one_broken_group_among_harmless_lists_is_undecided():
    ranks = Ranks(3)
    for rank in (0, 1):
        ranks.new_group(rank, 1, (rank,))
    assert not ranks.checker.undecided
    for rank in (0, 1):
        ranks.new_group(rank, 2, (rank, 2))
    assert ranks.checker.undecided


def test_a_mismatch_of_messages_is_told_before_that_of_a_later_collective():
    ranks = Ranks()
    ranks.all("barrier")
    ranks.each("all_reduce", dtype=["float32", "int32"], line=[2, 2])
    ranks.call(0, "send", peer=1, line=3)
    ranks.call(1, "recv", peer=0, line=3, size=1)
    ranks.close()
    assert ranks.checker.findings[0].summary.startswith("The size that rank 0 sends")


@pytest.mark.parametrize(("other", "named"), [("barrier", True), ("all_reduce", False)])
def test_an_early_exit_is_named_only_where_the_calls_are_out_of_step(other, named):
    ranks = Ranks(source_of=lambda _: "for x in xs:\n    step(x)\n    if x: break")
    ranks.call(0, "all_reduce", line=2)
    ranks.call(1, other, line=2, size=1)
    ranks.close()
    assert ("break" in str(ranks.checker.findings[0])) == named


def test_observations_are_kept_for_each_rank():
    matcher = Ranks().matcher
    matcher.observed(1, "step")
    assert matcher.observations == [[], ["step"]]
