"""Generated programs, run by a reference simulator, with the ranks' events given to the checker in any order.

The simulator knows nothing of the checker's rules: a collective ends when all members have made theirs, and a
message when both ends have. It says whether the program hung and whether unequal calls met.
"""

import random
from collections import Counter, defaultdict
from typing import NamedTuple

import pytest

from everyrank._rules.checker.calls import Call, Group, Line, Site
from everyrank._rules.checker.checker import Checker
from everyrank._rules.checker.stalls import Doubt


class Step(NamedTuple):
    kind: str  # "start" or "wait"
    number: int
    call: Call


def generate(rng):
    """One global order of calls is correct for any backend, wherever each rank then waits."""
    size = rng.randint(2, 6)
    groups = [Group(1, "0", tuple(range(size)), "gloo", True)]
    groups += [
        Group(1, str(n), tuple(sorted(rng.sample(range(size), rng.randint(2, size)))), "gloo") for n in (1, 2)
    ]
    programs, pending = [[] for _ in range(size)], [[] for _ in range(size)]
    for number in range(rng.randint(1, 25)):
        group, count = rng.choice(groups), rng.randint(1, 3)
        op = rng.choice(["all_reduce", "broadcast", "gather", "all_gather", "all_to_all", "send", "send"])
        base = Call(op, group, dtype="float32", shapes=((count,),), counts=(count,))
        if op == "send":
            (sender, receiver), base = rng.sample(group.members, 2), base._replace(tag=rng.randint(0, 1))
            calls = {sender: base._replace(peer=receiver), receiver: base._replace(op="recv", peer=sender)}
        elif op == "all_to_all":
            rows = [[rng.randint(0, 2) for _ in group.members] for _ in group.members]
            calls = {
                rank: base._replace(counts=(), sends=tuple(rows[at]), receives=tuple(row[at] for row in rows))
                for at, rank in enumerate(group.members)
            }
        else:
            root = rng.choice(group.members) if op in ("broadcast", "gather") else None
            calls = dict.fromkeys(
                group.members, base._replace(peer=root, reduce="SUM" * (op == "all_reduce"))
            )
        for rank, call in calls.items():
            call = call._replace(site=Site((Line("made.py", 2 * number + rng.randint(0, 1), "main"),)))
            programs[rank].append(Step("start", number, call))
            pending[rank].append(Step("wait", number, call))
            rng.shuffle(pending[rank])
            while pending[rank] and rng.random() < 0.7:
                programs[rank].append(pending[rank].pop())
    return [program + rest for program, rest in zip(programs, pending, strict=True)]


def inject(rng, programs, kind):
    program = rng.choice([program for program in programs if program])
    starts = [step for step in program if step.kind == "start"]
    step = rng.choice(starts)
    mine = [each for each in program if each.number == step.number]
    others = [each for each in program if each.number != step.number]
    at, call = rng.randint(0, len(others)), step.call
    if kind == "drop":
        program[:] = others
    elif kind == "move":
        program[:] = others[:at] + mine + others[at:]
    elif kind == "repeat":
        program[at:at] = [each._replace(number=99) for each in mine]
    else:
        change = {"dtype": "int32"}
        if kind == "operation" and call.op not in ("send", "recv"):
            change = {"op": "barrier", "peer": None, "sends": (), "receives": ()}
        elif call.reduce:
            change = {"reduce": "MAX"}
        elif call.sends:
            change = {"sends": (call.sends[0] + 1, *call.sends[1:])}
        elif call.op == "all_gather":
            change = {"counts": (9,), "shapes": ((9,),)}
        elif call.peer is not None:
            change = {"peer": rng.choice([r for r in call.group.members if r != call.peer])}
            change = {"tag": 5} if call.op in ("send", "recv") else change
        program[program.index(step)] = step._replace(call=call._replace(**change))


def simulate(programs):
    """Each rank's events, the ranks that never end, and whether unequal calls met."""
    met, made, keys = defaultdict(dict), Counter(), {}
    events = [[("joined", 1, rank, len(programs))] for rank in range(len(programs))]
    left, waiting, moved = [list(program) for program in programs], set(), True
    while moved:
        moved = False
        for rank, steps in enumerate(left):
            while steps:
                kind, number, call = steps[0]
                if kind == "start":
                    ends = {"send": (rank, call.peer), "recv": (call.peer, rank)}.get(call.op)
                    line = (call.group, ends, call.tag if ends else None)
                    made[rank, line] += 1
                    keys[rank, number] = key = (*line, made[rank, line])
                    met[key][rank] = call
                    events[rank] += [("issued", number, call), ("accepted", number)]
                else:
                    if rank not in waiting:
                        events[rank].append(("waits", 1, [number], None, "wait"))
                        waiting.add(rank)
                    key = keys[rank, number]
                    if len(met[key]) < len(key[1] or key[0].members):
                        break
                    waiting.remove(rank)
                    events[rank] += [("resumed", 1), ("completed", number)]
                steps.pop(0)
                moved = True
    for rank in set(range(len(programs))) - waiting:
        events[rank] += [("closed",), ("finished",)]
    return events, waiting, any(unequal(key, calls) for key, calls in met.items())


def unequal(key, calls):
    group, ends = key[:2]
    if ends:
        send, receive = (calls.get(rank) for rank in ends)
        return bool(send and receive) and (send.dtype != receive.dtype or send.counts > receive.counts)
    place = group.members.index
    return len({(c.op, c.dtype, c.counts, c.reduce, c.peer) for c in calls.values()}) > 1 or any(
        one.sends and one.sends[place(b)] != other.receives[place(a)]
        for a, one in calls.items()
        for b, other in calls.items()
    )


def check(rng, events):
    """Feed the events in a random order, judging at every step as harshly as the watch ever would."""
    checker, queues, stuck = Checker(len(events)), [list(each) for each in events], set()
    weights = [rng.choice([1, 1, 20]) for _ in queues]
    while live := [rank for rank, queue in enumerate(queues) if queue]:
        [rank] = rng.choices(live, [weights[rank] for rank in live])
        name, *arguments = queues[rank].pop(0)
        getattr(checker.matcher, name)(rank, *arguments)
        checker.review(patient=rng.random() < 0.5)
        proved, stall = (checker.stall(range(len(events)), doubt) for doubt in (Doubt.NONE, Doubt.ALGORITHM))
        assert set(proved) <= set(stall)
        if stall:
            checker.convict(stall)
            stuck |= set(stall)
    checker.close()
    return checker, stuck


def test_correct_programs_give_no_finding_and_leave_nothing_behind():
    for seed in range(150):
        rng = random.Random(seed)
        events, hung, clashed = simulate(generate(rng))
        assert not hung and not clashed
        checker, stuck = check(rng, events)
        assert (checker.findings, stuck) == ([], set()), seed
        matcher = checker.matcher
        assert not any(order.meetings for order in matcher.orders.values())
        assert not list(matcher.messages.unpaired()) and not any(rank.ops for rank in matcher.ranks)


@pytest.mark.parametrize("kind", ["drop", "repeat", "move", "argument", "operation"])
def test_one_mistake_is_found_exactly_when_the_simulator_suffers(kind):
    wrong = 0
    for seed in range(100):
        rng = random.Random(seed)
        programs = generate(rng)
        inject(rng, programs, kind)
        events, hung, clashed = simulate(programs)
        checker, stuck = check(rng, events)
        errors = [finding for finding in checker.findings if finding.grade == "error"]
        assert bool(errors) == bool(hung or clashed), seed
        if not clashed:
            assert stuck == hung, seed
        assert all("made.py" in str(finding) for finding in errors)
        wrong += bool(errors)
    # Moving a call is often harmless. Nothing else is.
    assert 10 < wrong < 100 if kind == "move" else wrong == 100
