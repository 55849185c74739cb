"""How much of a run was seen, since a pass means no more than that."""

from __future__ import annotations

from dataclasses import dataclass

from everyrank._core.model.names import counted


@dataclass(frozen=True)
class Observed:
    """Each count is that of the rank with the most. ``+`` gives the totals of several worlds."""

    ranks: int = 0
    collectives: int = 0
    """Sends and receives count too."""
    nbytes: int = 0
    steps: int = 0
    batches: int = 0
    training: bool = False
    """Whether steps and batches were looked for."""
    notes: tuple[str, ...] = ()
    """What the user should know, though it need be no mistake."""

    def __add__(self, other: Observed) -> Observed:
        return Observed(
            self.ranks + other.ranks,
            self.collectives + other.collectives,
            self.nbytes + other.nbytes,
            self.steps + other.steps,
            self.batches + other.batches,
            self.training or other.training,
            tuple(dict.fromkeys(self.notes + other.notes)),
        )

    def __str__(self) -> str:
        if not self.ranks:
            return "everyrank: observed nothing."
        calls = f"{counted(self.collectives, 'collective')} ({size_in_words(self.nbytes)})"
        start = f"everyrank: observed {counted(self.ranks, 'rank')}"
        if not self.training:
            return f"{start} and {calls}. Training was not observed."
        batches = counted(self.batches, "batch", "batches")
        return f"{start}, {calls}, {counted(self.steps, 'optimizer step')} and {batches}."

    def report(self) -> str:
        """The notes, and then the line with which a command ends."""
        return "\n".join([*(f"Note: {note}" for note in self.notes), str(self)])


def size_in_words(nbytes: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= size:
            return f"{nbytes / size:,.1f} {unit}"
    return counted(nbytes, "byte")
