"""Sets the same tensor of two runs side by side, though they may have cut it among other numbers of ranks."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from everyrank._tools.resume.readings import sketched
from everyrank._tools.resume.trace import Reading

Held = dict[int, Reading]
"""By rank."""


def is_uniform(held: Held) -> bool:
    return len({reading.digest for reading in held.values()}) == 1


def is_cut(wanted: Held, found: Held) -> bool:
    """Whether the ranks hold shards of it, as its placements or its shapes in the two runs say."""
    readings = [*wanted.values(), *found.values()]
    shapes = {reading.values and reading.values.shape for reading in readings}
    return None not in shapes and (len(shapes) > 1 or any(reading.placement for reading in readings))


def side_by_side(wanted: Held, found: Held) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Both as one row of numbers. None for what each rank has its own values of, as an unreduced gradient."""
    if not is_cut(wanted, found) and not (is_uniform(wanted) and is_uniform(found)):
        return None
    one, other = _whole(wanted, found), _whole(found, wanted)
    # Flat shards are padded to divide evenly.
    length = max(len(one), len(other))
    return F.pad(one, (0, length - len(one))), F.pad(other, (0, length - len(other)))


def sketches(wanted: Held, found: Held) -> tuple[torch.Tensor, torch.Tensor] | None:
    """For runs on one number of ranks."""
    if {rank: len(one.sketch) for rank, one in wanted.items()} != {
        r: len(o.sketch) for r, o in found.items()
    }:
        return None
    return torch.cat([*map(sketched, wanted.values())]), torch.cat([*map(sketched, found.values())])


def _whole(own: Held, other: Held) -> torch.Tensor:
    parts = [
        (reading.values.load().double(), reading.placement) for reading in own.values() if reading.values
    ]
    first, placement = parts[0]
    if placement is not None:
        whole = torch.zeros(placement.whole, dtype=torch.float64, device="cpu")
        # The terms of a sum are added. Of replicas, one counts.
        places = {(p.held, rank if p.summed_over else None): (t, p) for rank, (t, p) in enumerate(parts) if p}
        for tensor, place in places.values():
            whole[place.index()] += tensor / place.divisor
        return whole.flatten()
    like = next(iter(other.values()))
    shape = like.placement.whole if like.placement else like.values.shape if like.values else ()
    if all(tensor.shape == shape for tensor, _ in parts):
        return first.flatten()
    if first.ndim == len(shape) > 1:
        cut = next((dim for dim, size in enumerate(shape) if first.shape[dim] != size), 0)
        if len({(t.shape[:cut], t.shape[cut + 1 :]) for t, _ in parts}) == 1:
            return torch.cat([tensor for tensor, _ in parts], cut).flatten()
    return torch.cat([tensor.flatten() for tensor, _ in parts])
