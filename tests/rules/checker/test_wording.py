"""The text of each finding, against findings.txt. With `tests` on PYTHONPATH, this file prints that."""

from pathlib import Path

import pytest
from support.scripted_calls import CALL_CODES, HASH, OTHER_HASH, Ranks

from everyrank._rules.checker import wording
from everyrank._rules.checker.calls import Line, Site

SCENES = {}


def scene(size=2, backend="gloo"):
    def register(play):
        SCENES[play.__name__] = play, size, backend

    return register


@scene(3)
def operation(ranks):
    ranks.all("barrier")
    lines = (Line("model.py", 4, "validate"), Line("train.py", 9, "main"))
    ranks.call(0, "broadcast", peer=0, site=Site(lines, "broadcast", "DDP.forward", "KeyError: 'lr'"))
    ranks.call(1, "barrier", line=5)
    ranks.call(2, "barrier", line=5)


@scene()
def arguments_after_lines_parted(ranks):
    for lines in ([1, 1], [2, 3], [4, 5], [6, 6], [7, 8], [9, 9], [10, 11], [12, 13], [14, 14]):
        ranks.each("barrier", line=lines)
    ranks.each("reduce", peer=[0, 1], dtype=["float32", "int32"], size=[1, 2], reduce=["SUM", "MAX"])


@scene(3)
def stray_call_meets_assert_same(ranks):
    ranks.call(0, "all_gather", line=3)
    site = Site((Line("train.py", 4, "main"),), "all_gather_object", "assert_same")
    for rank in (1, 2):
        ranks.call(rank, "all_gather", dtype="uint8", site=site)


@scene()
def splits(ranks):
    ranks.each("all_to_all", sends=[(1, 3), (2,)], receives=[(1, 2), (2,)])


@scene()
def shape(ranks):
    ranks.each("all_reduce", shapes=[((2, 3),), ((3, 2),)], size=[6, 6])


@scene()
def strides(ranks):
    ranks.each("all_reduce", strides=[(), (1, 2)])


@scene()
def messages(ranks):
    for line, receive in enumerate([{"size": 2}, {"dtype": "int32"}, {"size": 8}], 1):
        ranks.call(1, "send", peer=0, line=line)
        ranks.call(0, "recv", peer=1, line=line, **receive)


@scene()
def flags(ranks):
    for code in ("never-awaited", "written-in-flight", "strided-tensor"):
        for rank, number in enumerate(ranks.all("all_reduce", "start")):
            ranks.matcher.flagged(rank, number, code)


@scene(3)
def different_groups(ranks):
    for rank, members in enumerate([(0, 1), (0, 1), (1, 2)]):
        ranks.new_group(rank, 1, members)


@scene()
def new_group_left_out(ranks):
    ranks.new_group(0, 1, (0,))
    ranks.finish()


@scene()
def harmless_lists(ranks):
    for rank in (0, 1):
        ranks.new_group(rank, 1, (rank,))
    ranks.finish()


@scene(4)
def finished_peers_and_a_rank_behind_them(ranks):
    group = ranks.group(1, 0, 1, 2)
    ranks.call(1, "send", peer=0)
    ranks.call(0, "recv", peer=1)
    ranks.call(0, "all_reduce", "wait", group=group, line=2)
    ranks.call(3, "barrier", "wait", group=ranks.group(2, 0, 3), line=3)
    ranks.finish(1, 2)


@scene(2, "nccl")
def unanswered_send(ranks):
    ranks.call(0, "send", peer=1)
    ranks.finish()


@scene(2, "nccl")
def receive_in_another_group(ranks):
    ranks.call(0, "send", peer=1, tag=1)
    ranks.call(1, "recv", peer=0, group=ranks.group(1), line=2)
    ranks.finish()


@scene(2, "nccl")
def barrier_inside_its_operator(ranks):
    ranks.call(0, "barrier", "inside", blocks=True)
    ranks.finish(1)


@scene(3, "nccl")
def local_group_under_device_id(ranks):
    for rank in (0, 1):
        ranks.new_group(rank, HASH, (0, 1), "wait", split_off=True)
    ranks.finish(2)


@scene()
def local_groups_with_different_names(ranks):
    for rank, name in enumerate([HASH, OTHER_HASH]):
        ranks.new_group(rank, name, (0, 1), "wait")


@scene()
def new_group_against_a_barrier(ranks):
    ranks.new_group(0, 1, (0, 1), "wait")
    ranks.call(1, "barrier", "wait", line=2)


@scene(3)
def groups_in_opposite_orders(ranks):
    ranks.each("barrier", "wait", group=[ranks.world, ranks.world, ranks.group(1)])


@scene(4)
def ring(ranks):
    ranks.each("recv", "wait", peer=[3, 0, 1, 2])


@scene()
def tags(ranks):
    ranks.call(0, "send", "wait", peer=1, tag=7)
    ranks.call(1, "recv", "wait", peer=0, tag=8)


@scene()
def collective_in_set_up(ranks):
    ranks.call(0, "barrier", "wait")
    ranks.call(1, "gate", "wait", group=ranks.gate, site=Site())


@scene(4)
def last_calls(ranks):
    ranks.call(0, "barrier", group=ranks.group(1, 0))
    ranks.call(0, "all_reduce", "wait", line=2)
    ranks.call(1, "send", "start", peer=3)
    ranks.call(2, "gather", "refuse", peer=0)


def text_of(name):
    play, size, backend = SCENES[name]
    play(ranks := Ranks(size, backend))
    ranks.convict()
    ranks.close()
    parts = [f"{finding}\n({finding.grade} on {list(finding.ranks)})" for finding in ranks.checker.findings]
    return "\n".join(parts or wording.last_calls(ranks.matcher)) + "\n\n"


SNAPSHOT = Path(__file__).with_name("findings.txt")


@pytest.mark.parametrize("name", SCENES)
def test_the_text(name):
    assert text_of(name) == SNAPSHOT.read_text().split(f"## {name}\n")[1].split("## ")[0]


def test_every_code_has_a_text():
    assert all(f"[{code}]" in SNAPSHOT.read_text() for code in CALL_CODES)


if __name__ == "__main__":
    print("".join(f"## {name}\n{text_of(name)}" for name in SCENES), end="")
