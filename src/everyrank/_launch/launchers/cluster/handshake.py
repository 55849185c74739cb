"""What each process says of itself as it joins, and whether they can work together. No I/O."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

_MOST_NAMED = 5


@dataclass(frozen=True)
class Hello:
    """Travels as JSON."""

    rank: int
    node: int
    machine: str
    local_processes: int
    serves: bool = False
    software: str = ""
    """Pickled code runs only in the Python that made it."""
    tests: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    """A digest of each file that has tests."""
    problem: str = ""
    """Why it cannot take part."""
    local_rank: int = 0

    @property
    def name(self) -> str:
        return f"node {self.node} ({self.machine})"


def objections(leader: Hello, followers: Sequence[Hello], *, narrowed: bool) -> list[str]:
    """`narrowed` says that the leader has chosen among the tests by its cache, which the others lack."""
    found = (_objection(leader, follower, narrowed) for follower in followers)
    return list(dict.fromkeys(filter(None, found)))


def has_virtual_local_ranks(everyone: Sequence[Hello]) -> bool:
    """torchrun then shows each process one GPU, and no variable says so."""
    return len({(hello.node, hello.local_rank) for hello in everyone}) < len(everyone)


def _objection(leader: Hello, other: Hello, narrowed: bool) -> str | None:
    if other.problem:
        return f"On {other.name}, {other.problem}"
    if not other.serves:
        return None
    if other.software != leader.software:
        return (
            f"The nodes differ: {leader.name} has {leader.software}, and {other.name} has {other.software}. "
            "Install the same on both."
        )
    lacking = set(leader.tests) - set(other.tests)
    extra = set() if narrowed else set(other.tests) - set(leader.tests)
    if lacking or extra:
        return "\n".join(
            (
                "The nodes collected different tests. Give each the same files, arguments and packages.",
                *_listed(f"Only on {leader.name}, not on {other.name}:", lacking),
                *_listed(f"Only on {other.name}:", extra),
            )
        )
    if changed := [path for path, digest in leader.files.items() if other.files.get(path) != digest]:
        title = f"These files differ between {leader.name} and {other.name}. Give both the same checkout."
        return "\n".join(_listed(title, changed))
    return None


def _listed(title: str, names: Collection[str]) -> list[str]:
    if not names:
        return []
    lines = [title, *(f"  {name}" for name in sorted(names)[:_MOST_NAMED])]
    if len(names) > _MOST_NAMED:
        lines.append(f"  ... and {len(names) - _MOST_NAMED} more")
    return lines
