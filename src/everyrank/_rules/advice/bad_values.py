"""Values that are wrong in themselves: those that are not finite, and those that a checkpoint loses."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator

from everyrank._core.model.findings import Finding
from everyrank._core.model.names import name_ranks
from everyrank._rules.advice.observations import Checkpoint, NotFinite, Observations, of_kind
from everyrank._rules.advice.text import advice, alike, called_from, listed

_FIXES = {
    "weight": "Look at how it is initialised or loaded, and at the learning rate and the optimizer's eps.",
    "loss": "The weights are finite, so look at the batch, and for a log, a root or a mean of no elements.",
    "gradient": "torch.autograd.set_detect_anomaly(True) names the operation whose backward made it.",
}
"""In the order in which one backward pass meets them."""


def not_finite(observations: Observations) -> Iterator[Finding]:
    # A reduction spreads it to the other ranks, whose reports are then consequences.
    found = dict(of_kind(observations, NotFinite))
    order = {rank: (one.backward, list(_FIXES).index(one.what)) for rank, one in found.items()}
    if not found:
        return
    ranks = [rank for rank in found if order[rank] == min(order.values())]
    first = found[ranks[0]]
    names = list(dict.fromkeys(one.name for rank in ranks for one in found[rank].parameters))
    subject = {"loss": "the loss", "weight": "the weight {}", "gradient": "the gradient of {}"}[first.what]
    made = first.parameters[0].made if names else None
    yield advice(
        "not-finite",
        ranks,
        f"{subject.format(*names[:1])} is not finite on {name_ranks(ranks)}, first {first.when}.",
        (("its module is made", made), ("the backward pass", first.place)),
        *([f"The same goes for {listed(names[1:])}."] if names[1:] else []),
        _FIXES[first.what],
    )


def lost_in_checkpoints(observations: Observations, silenced: Callable[[str], bool]) -> Iterator[Finding]:
    saves: dict[Hashable, dict[int, Checkpoint]] = {}
    for rank, save in of_kind(observations, Checkpoint):
        saves.setdefault((save.members, save.number), {})[rank] = save
    for by_rank in saves.values():
        values: dict[tuple[str, Hashable], dict[int, int]] = {}
        for rank, save in by_rank.items():
            for key, digest in save.digests.items():
                values.setdefault(key, {})[rank] = digest
        lost = {key: some for (key, _), some in values.items() if len(alike(some)) > 1 and not silenced(key)}
        if lost:
            ranks = {rank for some in lost.values() for rank in some}
            subject = f"{listed(lost)} {'differs' if len(lost) == 1 else 'differ'}"
            yield advice(
                "checkpoint-key-differs",
                ranks,
                f"A distributed checkpoint keeps only one rank's value, but {subject} between "
                f"{name_ranks(ranks)}.",
                called_from("the save", by_rank[min(ranks)].lines),
                "Every rank will load that one. Put the rank into the key, or make the values equal first.",
                name=next(iter(lost)) if len(lost) == 1 else "",
            )
