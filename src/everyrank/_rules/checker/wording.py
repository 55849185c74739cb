"""The text of each finding: what happened, the calls with the user's lines, and the rule that was broken."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from everyrank._core.model.codes import CODES
from everyrank._core.model.findings import Finding
from everyrank._rules.checker import compare, phrases
from everyrank._rules.checker.calls import GATE, POINT_TO_POINT, Call, Site, share
from everyrank._rules.checker.group_creation import Creation, is_hashed
from everyrank._rules.checker.matching import Matcher, Mismatch
from everyrank._rules.checker.phrases import Row, ranks, table, verb
from everyrank._rules.checker.stalls import Stall
from everyrank._rules.checker.state import BUFFER, SCALER, Fact, Meeting, Op

_SAME_ORDER = "Every rank of a group must make the same calls in the same order."
_ALL_CALL = "Every rank, member or not, must make the same new_group calls in the same order."
_BATCH_SENDS = (
    "On NCCL even isend and irecv hold up later calls. Use batch_isend_irecv, or let one rank go first."
)
_BATCH_BOTH_ENDS = "A batched send or receive never meets one that is not, so batch both ends or neither."
_RULES = {
    "operation": _SAME_ORDER,
    "root": "Every rank must name the same root.",
    "dtype": "The backend copies raw bytes, so every rank must pass the same dtype.",
    "size": "Every rank must pass the same number of elements: pad, or exchange the sizes first.",
    "split sizes": "What each rank sends to another must be what that rank expects from it.",
    "reduce op": "Every rank must pass the same op, or the result is a mixture of them.",
    "shape": "Elements are paired by their position in memory. If that is meant, flatten the tensors first.",
    "length": "The end of the receiver's buffer keeps its old values, and NCCL would hang. Use equal sizes.",
    "strides": "gloo pairs elements by their position in memory. Call .contiguous() on every rank.",
    "tag": "NCCL ignores tags, and pairs messages by their order. Receive them in the order of sending.",
}
_BUFFERS = "DDP broadcasts the model's buffers, and these differ:"
_EQUAL_BUFFERS = "Give it one shape on all ranks, make it a plain attribute, or pass broadcast_buffers=False."
_SKIP_TOGETHER = "Where ranks hold different gradients, use a ShardedGradScaler, so that all skip or none."
_FLAGS = {
    "never-awaited": (
        "{who} started {name} and never waited for it.",
        "Keep the handle and call wait(): until then the data may not have moved, and errors go unseen.",
    ),
    "written-in-flight": (
        "{who} changed a tensor while {name} was still using it.",
        "What the other ranks get then depends on timing. Call wait() before writing, or pass a clone.",
    ),
    "strided-tensor": (
        "{who} gave {name} a tensor whose layout gloo mishandles.",
        "gloo ignores these strides and uses the wrong elements. Pass .contiguous(), and copy it back.",
    ),
}


def mismatch(found: Mismatch, matcher: Matcher) -> Finding:
    ops = sorted(found.ops.values(), key=lambda op: op.rank)
    aspect, meeting = found.aspects[0], found.meeting
    code = compare.CODE_OF[aspect]
    if meeting is None:
        return _message_mismatch(code, aspect, ops)
    where = phrases.group(meeting.order.group)
    culprits: Sequence[int] = ()
    asserting = [op for op in ops if op.call.site.via == "assert_same"]
    if asserting and (strays := [op for op in ops if op not in asserting]):
        # Whatever differs between the calls, the cause is that they should not have met.
        aspect = "operation"
        summary = f"{ranks(op.rank for op in strays).capitalize()} made a call that "
        summary += f"{ranks(op.rank for op in asserting)} did not: {_name(strays)} met assert_same()."
    elif aspect == "operation":
        callers: dict[str, list[int]] = {}
        for op in ops:
            callers.setdefault(op.call.site.api or op.call.op, []).append(op.rank)
        sides = [f"{verb(who, 'calls', 'call')} {name}" for name, who in list(callers.items())[:3]]
        summary = f"Different collectives met: {sides[0]} while {' and '.join(sides[1:]) or 'others differ'}."
    elif aspect == "split sizes":
        sender, receiver, sent, expected = _wrong_split(meeting)
        culprits = (sender, receiver)
        summary = f"In {_name(ops)}, rank {sender} sends {sent} elements to rank {receiver}, "
        summary += f"which expects {expected}."
    else:
        summary = f"The ranks disagree on the {' and the '.join(found.aspects)} in {_name(ops)}."
    buffers = _buffers(ops)
    details = [
        f"Call {meeting.index + 1} on {where} differs:",
        *table((phrases.row(op, inner=aspect != "operation") for op in ops), keep=culprits),
        f"{_matched_before(meeting)}{_BUFFERS if buffers else _RULES[aspect]}",
        *([*buffers, _EQUAL_BUFFERS] if buffers else []),
    ]
    if CODES[code] == "error":
        details += divergences(matcher, unless=meeting)
    return _finding(code, ops, summary, details)


def _buffers(ops: Sequence[Op]) -> list[str]:
    """Rows for the first buffers whose shapes differ, if the calls are DDP's broadcast of those."""
    if not all(op.call.op == "broadcast" and not op.call.site.api for op in ops):
        return []
    subjects = dict.fromkeys(subject for op in ops for subject in op.facts if subject[0] == BUFFER)
    differing = [subject for subject in subjects if len({op.facts.get(subject) for op in ops}) > 1]
    rows = [
        Row(op.rank, op.facts.get(subject, Fact(f"there is no buffer {subject[1]}")).text)
        for subject in differing[:2]
        for op in ops
    ]
    return table(rows) if rows else []


def skipped_steps(finding: Finding, ops: Iterable[Op], matcher: Matcher) -> list[str]:
    facts = {rank: matcher.ranks[rank].facts for rank in finding.ranks} | {op.rank: op.facts for op in ops}
    skips = {rank: own.get(SCALER, Fact("no step was skipped")) for rank, own in facts.items()}
    if len({fact.text for fact in skips.values()}) < 2:
        return []
    rows = (Row(rank, text, Site((line,) if line else ())) for rank, (text, line) in skips.items())
    return ["The ranks did not skip the same steps:", *table(rows), _SKIP_TOGETHER]


def _message_mismatch(code: str, aspect: str, ops: Sequence[Op]) -> Finding:
    send, receive = sorted(ops, key=lambda op: op.call.op != "send")
    if aspect == "tag":
        summary = (
            f"Rank {receive.rank}'s receive with tag {receive.call.tag} gets rank {send.rank}'s message "
            f"with tag {send.call.tag}."
        )
        return _finding(code, ops, summary, [*table(map(phrases.row, ops)), _RULES[aspect]])
    what = "size" if aspect == "length" else aspect
    summary = f"The {what} that rank {send.rank} sends is not the one that rank {receive.rank} expects."
    rule = {
        "size": "The receiver's buffer is too small. Send the size first, or pad.",
        "dtype": "The backend copies raw bytes, so both ends must pass the same dtype.",
    }.get(aspect, _RULES[aspect])
    return _finding(code, ops, summary, [*table(phrases.row(op, inner=True) for op in ops), rule])


def _wrong_split(meeting: Meeting) -> tuple[int, int, int, int]:
    places = meeting.order.places
    ops = [op for _, op in sorted(meeting.ops.items()) if op.call.sends]
    return next(
        (sender.rank, receiver.rank, sent, expected)
        for sender in ops
        for receiver in ops
        if (sent := share(sender.call.sends, places[receiver.rank]))
        != (expected := share(receiver.call.receives, places[sender.rank]))
    )


def group_mismatch(creation: Creation) -> Finding:
    ops = list(creation.ops.values())
    details = [f"Call {creation.name} of new_group differs:", *table(map(phrases.row, ops)), _ALL_CALL]
    return _finding("group-mismatch", ops, "The ranks ask for different groups in the same call.", details)


def group_out_of_step(creation: Creation, size: int) -> Finding:
    ops = list(creation.ops.values())
    absent = [rank for rank in range(size) if rank not in creation.ops]
    summary = (
        f"{ranks(absent).capitalize()} left out a call of new_group, so the next group would hang."
        if absent
        else "The ranks pass different lists to the same call of new_group."
    )
    rows = [*map(phrases.row, ops), *(Row(rank, "no such call") for rank in absent)]
    details = [f"Call {creation.name} of new_group differs:", *table(rows), _ALL_CALL]
    return _finding("group-out-of-step", ops, summary, details)


def flag(code: str, ops: Sequence[Op]) -> Finding:
    summary, rule = _FLAGS[code]
    who = ranks(op.rank for op in ops).capitalize()
    return _finding(
        code, ops, summary.format(who=who, name=_name(ops)), [*table(map(phrases.row, ops)), rule]
    )


def stall(stuck: Stall, matcher: Matcher) -> Finding:
    finished = {rank for need in stuck.values() for rank in need.ranks if matcher.ranks[rank].finished}
    return _peer_finished(stuck, finished, matcher) if finished else _deadlock(stuck, matcher)


def _peer_finished(stuck: Stall, finished: set[int], matcher: Matcher) -> Finding:
    first = next(need for need in stuck.values() if need.ranks & finished)
    direct = [rank for rank, need in stuck.items() if need.ranks & finished]
    summary = (
        f"{verb(direct, 'waits', 'wait').capitalize()} in {_name([stuck[rank].op for rank in direct])} "
        f"for {ranks(finished)}, which finished without making the matching call."
    )
    rows = [_waiting_row(stuck, rank, matcher, tell_whom=rank not in direct) for rank in stuck]
    for rank in finished:
        last = next((op for op in reversed(matcher.ranks[rank].recent) if op.call.group.epoch != GATE), None)
        if last is None:
            rows.append(Row(rank, "finished, having made no call"))
        else:
            rows.append(Row(rank, f"finished after {phrases.call_in_group(last.call)}", last.call.site))
    call, meeting = first.op.call, first.op.meeting
    if meeting is not None:
        where = phrases.group(call.group)
        heading = [f"Call {meeting.index + 1} on {where} was never made by {ranks(first.ranks & finished)}:"]
        rule = [_matched_before(meeting) + _SAME_ORDER]
    elif call.op in POINT_TO_POINT:
        heading, rule = [], _message_rules(stuck, matcher)
    else:
        heading, rule = [], _new_group_rules([call]) if call.op == "new_group" else [_SAME_ORDER]
    details = [*heading, *table(rows, keep=[first.op.rank, min(finished)]), *rule, *divergences(matcher)]
    return Finding("peer-finished", "error", tuple(sorted({*stuck, *finished})), summary, tuple(details))


def _deadlock(stuck: Stall, matcher: Matcher) -> Finding:
    cycle = _cycle(stuck)
    # Ranks that wait in the same call are named together.
    parties = [
        [rank for rank, need in stuck.items() if rank == member or _same_meeting(need.op, stuck[member].op)]
        for member in cycle
    ]
    if len(parties) <= 3:
        chain = "".join(
            f"{ranks(party)}, which {'waits' if len(party) == 1 else 'wait'} for " for party in parties[1:]
        )
        text = f"{verb(parties[0], 'waits', 'wait')} for {chain}{ranks(parties[0])}"
    else:
        text = f"{ranks(rank for party in parties for rank in party)} wait for each other in a ring"
    calls = [stuck[rank].op.call for rank in cycle]
    if any(call.group.epoch == GATE for call in calls):
        rules = [
            "All ranks finish set-up before any starts the test, so a fixture's calls must match in set-up."
        ]
    elif any(call.op == "new_group" for call in calls):
        rules = _new_group_rules([call for call in calls if call.op == "new_group"])
    elif all(call.op in POINT_TO_POINT for call in calls):
        rules = _message_rules({rank: stuck[rank] for rank in cycle}, matcher)
    else:
        rules = [
            "Ranks that share several groups, or mix sends with collectives, must use them in one order."
        ]
    rows = [_waiting_row(stuck, rank, matcher, tell_whom=len(parties) > 2) for rank in stuck]
    details = [*table(rows, keep=cycle[:3]), *rules, *divergences(matcher)]
    return Finding(
        "deadlock", "error", tuple(stuck), f"Deadlock on {len(stuck)} ranks: {text}.", tuple(details)
    )


def _cycle(stuck: Stall) -> list[int]:
    path: dict[int, int] = {}
    rank = min(stuck)
    while rank not in path:
        path[rank] = len(path)
        rank = min(stuck[rank].ranks)
    cycle = list(path)[path[rank] :]
    start = cycle.index(min(cycle))
    return cycle[start:] + cycle[:start]


def _same_meeting(one: Op, other: Op) -> bool:
    return one.meeting is not None and one.meeting is other.meeting


def _waiting_row(stuck: Stall, rank: int, matcher: Matcher, *, tell_whom: bool) -> Row:
    op, awaited, _ = stuck[rank]
    obvious = op.call.op in POINT_TO_POINT or not tell_whom
    notes = [] if obvious else [f"waits for {ranks(awaited)}"]
    state = matcher.ranks[rank]
    if line := next((wait.line for wait in state.waits.values() if wait.line and op in wait.ops), None):
        notes.append(f"the host waits for it at {line}")
    if behind := next(
        (other for other in state.device.calls.values() if other in state.device.unstarted), None
    ):
        notes.append(
            f"{phrases.call_in_group(behind.call)} is queued behind it at {phrases.place(behind.call.site)}"
        )
    return Row(rank, phrases.call_in_group(op.call), op.call.site, "; ".join(notes))


def _new_group_rules(calls: Sequence[Call]) -> list[str]:
    local = [call for call in calls if is_hashed(call.group.name)]
    if not local:
        return [_ALL_CALL]
    why = (
        "The default group is bound to a device (device_id), so every rank must help to split a group off it."
        if local[0].split_off
        else "The members must all call, and have equally many groups so far, or torch's names for it differ."
    )
    return [why, "Remove use_local_synchronization=True, and call new_group on every rank, member or not."]


def _message_rules(stuck: Stall, matcher: Matcher) -> list[str]:
    ops = [need.op for need in stuck.values() if need.op.call.op in POINT_TO_POINT]
    offers = {(op.rank, op.call.peer, op.call.op): op for op in matcher.messages.unpaired()}
    for op in ops:
        partner = "recv" if op.call.op == "send" else "send"
        if op.call.peer is not None and (near := offers.get((op.call.peer, op.rank, partner))):
            if near.call.group == op.call.group and near.own_channel != op.own_channel:
                return [_BATCH_BOTH_ENDS, *([] if near in ops else table([phrases.row(near)]))]
            mine, theirs = (
                f"tag {each.call.tag}" if op.call.group == near.call.group else phrases.group(each.call.group)
                for each in (op, near)
            )
            lines = [
                f"Rank {op.rank}'s {op.call.op} uses {mine}, but rank {near.rank}'s {partner} uses {theirs}."
            ]
            return lines if near in ops else lines + table([phrases.row(near)])
    if len(ops) > 1 and all(rank in stuck for need in stuck.values() for rank in need.ranks):
        if all(op.call.group.nccl_like for op in ops):
            return [_BATCH_SENDS, _BATCH_BOTH_ENDS]
        return ["Each waits before it does its own part. Let one rank go first, or use isend and irecv."]
    tag = "" if all(op.call.group.nccl_like for op in ops) else " and tag"
    return [f"Every send needs one receive, with the same group{tag}."]


def divergences(matcher: Matcher, *, unless: Meeting | None = None) -> list[str]:
    """Where calls that matched came from different lines: legal, and often where things began to go wrong."""
    lines: list[str] = []
    for meeting in matcher.divergences:
        if meeting is not unless and not meeting.mismatch:
            lead = "They parted again" if lines else "The ranks' lines first parted"
            lines.append(f"{lead} at call {meeting.index + 1} on {phrases.group(meeting.order.group)}:")
            lines += table(map(phrases.row, meeting.ops.values()))
    return lines


def unchecked(call: Call) -> str:
    return (
        f"{phrases.call(call)} at {phrases.place(call.site)} was not checked: "
        "its group has a store of its own, or numbers the ranks differently from the test's world"
    )


def last_calls(matcher: Matcher) -> list[str]:
    """For a timeout: what each rank did last."""
    rows = []
    for rank, state in enumerate(matcher.ranks):
        recent = [op for op in list(state.recent)[-3:] if op.call.group.epoch != GATE]
        if not recent:
            rows.append(Row(rank, "did not run" if rank in matcher.absent else "no call"))
            continue
        last = recent[-1]
        notes = []
        if last.raised:
            notes.append("which raised")
        elif last.meeting is not None and (
            absent := set(last.call.group.members).difference(last.meeting.ops, matcher.absent)
        ):
            notes.append(f"not yet made by {ranks(absent)}")
        elif not last.paired:
            notes.append("with no partner yet")
        if len(recent) > 1:
            before = recent[-2].call
            notes.append(f"after {phrases.call_in_group(before)} at {phrases.place(before.site)}")
        site = last.call.site._replace(lines=last.call.site.lines[:1])
        rows.append(Row(rank, phrases.call_in_group(last.call), site, ", ".join(notes)))
    if all(row.what == "no call" for row in rows):
        return []
    return ["Each rank's last call:", *table(rows), *divergences(matcher)]


def _name(ops: Iterable[Op]) -> str:
    names = dict.fromkeys(op.call.site.api or op.call.op for op in ops)
    return " or ".join(list(names)[:2])


def _matched_before(meeting: Meeting) -> str:
    if meeting.index == 0:
        return ""
    if meeting.index == 1:
        return "The call before it matched. "
    return f"The {meeting.index} calls before it matched. "


def _finding(code: str, ops: Collection[Op], summary: str, details: Iterable[str]) -> Finding:
    return Finding(code, CODES[code], tuple(sorted({op.rank for op in ops})), summary, tuple(details))
