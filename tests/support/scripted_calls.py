"""Feeds the checker what the ranks' taps would send, with no process and no torch."""

from itertools import count

from everyrank._rules.checker import CODES
from everyrank._rules.checker.calls import GATE, Call, Group, Line, Site
from everyrank._rules.checker.checker import Checker
from everyrank._rules.checker.stalls import Doubt

HASH, OTHER_HASH = "a" * 40, "b" * 40
ON_VIRTUAL_GPUS = ("stream-race", "freed-in-use", "unfinished-copy", "foreign-device")
CALL_CODES = [code for code, grade in CODES.items() if grade != "advice" and code not in ON_VIRTUAL_GPUS]
"""The findings that the checker draws from the ranks' calls."""


class Ranks:
    def __init__(self, size=2, backend="gloo", *, joined=True, **options):
        self.checker = Checker(size, **options)
        self.matcher = self.checker.matcher
        self.size, self.backend = size, backend
        self.world = Group(1, "0", tuple(range(size)), backend, True)
        self.gate = Group(GATE, "gate", self.world.members, "")
        self._numbers = count(1)
        for rank in range(size * joined):
            self.matcher.joined(rank, 1, rank, size)

    def group(self, name, *members):
        return Group(1, str(name), members or self.world.members, self.backend)

    def call(self, rank, op, then="end", *, group=None, line=1, size=4, thread=1, **fields):
        """`then` is how far the call gets: inside, start, wait, end, raise, refuse, cut off or drop."""
        if op not in ("barrier", "monitored_barrier", "new_group", "gate"):
            counts = () if op == "all_to_all" else (size,)
            fields = {"dtype": "float32", "shapes": ((size,),), "counts": counts, **fields}
        fields.setdefault("site", Site((Line("train.py", line, "main"),)))
        matcher, number = self.matcher, next(self._numbers)
        matcher.issued(rank, number, Call(op, group or self.world, **fields))
        if then in ("refuse", "cut off"):
            matcher.refused(rank, number, then == "cut off")
        elif then != "inside":
            matcher.accepted(rank, number)
        if then in ("wait", "end", "raise"):
            matcher.waits(rank, thread, [number], None, "_blocked")
        if then == "end":
            self.end(rank, number, thread=thread)
        elif then == "raise":
            self.raises(rank, number, thread=thread)
        elif then == "drop":
            matcher.released(rank, number)
        return number

    def end(self, rank, number, sender=None, thread=1):
        self.matcher.resumed(rank, thread)
        self.matcher.completed(rank, number, sender)

    def raises(self, rank, number, thread=1):
        self.matcher.resumed(rank, thread)
        self.matcher.broke(rank, [number])

    def all(self, op, then="end", **fields):
        return [self.call(rank, op, then, **fields) for rank in range(self.size)]

    def each(self, op, then="end", *, common=None, **columns):
        """One call on each of the first ranks, with a list of their values for each field."""
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        return [self.call(rank, op, then, **common or {}, **row) for rank, row in enumerate(rows)]

    def new_group(self, rank, name, members, then="end", **fields):
        return self.call(rank, "new_group", then, group=self.group(name, *members), **fields)

    def finish(self, *ranks, busy_threads=False):
        for rank in ranks or range(self.size):
            self.matcher.closed(rank, busy_threads)
            self.matcher.finished(rank)

    def stall(self, doubt=Doubt.NONE):
        """Whom each stuck rank waits for."""
        stall = self.checker.stall(range(self.size), doubt)
        return {rank: set(need.ranks) for rank, need in stall.items()}

    def doubt(self):
        """The least that must be assumed to call some rank stuck."""
        return next((doubt for doubt in Doubt if self.stall(doubt)), None)

    def convict(self, doubt=Doubt.ALGORITHM):
        self.checker.convict(self.checker.stall(range(self.size), doubt))
        return self.codes

    def foresee(self):
        self.checker.foresee(self.checker.stall(range(self.size), Doubt.TIMEOUT))

    def review(self, **options):
        self.checker.review(**options)
        return self.codes

    def close(self):
        self.checker.close()
        return self.codes

    @property
    def codes(self):
        return [finding.code for finding in self.checker.findings]
