"""Finds where in the reference's tensor a rank's values belong."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from everyrank._core.compat.torch_modules import Index, ShardPlacement
from everyrank._tools.parity.noise import Noise, norm

Region = tuple[Index, ...]
"""Positions along each dimension."""


@dataclass(frozen=True, eq=False)
class Part:
    """What some ranks hold of a tensor. Several ranks hold the same values, or a term each of a sum."""

    ranks: tuple[int, ...]
    tensor: torch.Tensor
    placement: ShardPlacement | None = None
    call: int = 0


@dataclass(frozen=True, eq=False)
class Fit:
    part: Part
    whole: torch.Tensor
    region: Region
    error: float
    """Relative to the norm of the reference's values in the region."""
    excess: float
    """The error as a multiple of what rounding explains."""

    @property
    def wanted(self) -> torch.Tensor:
        return take(self.whole, self.region)


def take(tensor: torch.Tensor, region: Region) -> torch.Tensor:
    for dim, index in enumerate(region):
        if not isinstance(index, range):
            tensor = tensor.index_select(dim, torch.tensor(index, device="cpu"))
        elif len(index) < tensor.shape[dim]:
            tensor = tensor[(slice(None),) * dim + (slice(index.start, index.stop, index.step),)]
    return tensor


def fit(part: Part, whole: torch.Tensor, region: Region, noise: Noise) -> Fit:
    return Fit(part, whole, region, *noise.judge(part.tensor, take(whole, region)))


@functools.lru_cache(maxsize=256)
def splits(size: int, whole: int) -> tuple[Index, ...]:
    """The usual ways to take `size` of `whole` positions."""
    if size >= whole:
        return (range(whole),) if size == whole else ()
    # The larger shards of an uneven split come first, so the smaller ones are counted from the end.
    starts = {*range(0, whole - size + 1, size), *range(whole - size, -1, -size)}
    found: list[Index] = [range(start, start + size) for start in sorted(starts)]
    count = whole // size
    if size > 1 and whole % size == 0 and count <= 64:
        # Fused projections, such as gate and up, or query, key and value.
        for sections in (2, 3):
            if size % sections == 0:
                runs = [range(at, at + size // sections) for at in range(0, whole, size // sections)]
                found += [tuple(itertools.chain(*runs[rank::count])) for rank in range(count)]
                if sections == 2:
                    # Context parallelism gives each rank an early chunk and a late one.
                    found += [(*runs[rank], *runs[-1 - rank]) for rank in range(count)]
        found += [range(rank, whole, count) for rank in range(count)]
    return tuple({tuple(index): index for index in reversed(found)}.values())[::-1]


def choices(part: Part, dim: int, whole: int) -> Sequence[Index]:
    if part.placement is None:
        return splits(part.tensor.shape[dim], whole)
    held = part.placement.held[dim]
    if part.placement.whole[dim] == whole:
        return [held]
    return [tuple(index[at] for at in held) for index in splits(part.placement.whole[dim], whole)]


def weight_regions(part: Part, whole: torch.Tensor) -> Iterator[Region]:
    """Every usual place for a shard."""
    if part.tensor.ndim != whole.ndim:
        return
    options = [choices(part, dim, size) for dim, size in enumerate(whole.shape)]
    yield from itertools.product(*options)


def scattered_regions(part: Part, whole: torch.Tensor) -> Iterator[Region]:
    """For a shard of a matrix that is cut in some other way along one dimension."""
    if part.tensor.ndim == whole.ndim > 1:
        cut = [dim for dim, size in enumerate(whole.shape) if part.tensor.shape[dim] != size]
        if len(cut) == 1 and part.tensor.shape[cut[0]] < whole.shape[cut[0]]:
            rows = nearest(part.tensor, whole, cut[0])
            yield tuple(rows if dim == cut[0] else range(size) for dim, size in enumerate(whole.shape))


def _samples(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    return tensor.movedim(axis, 0).reshape(tensor.shape[axis], -1)


def _distances(found: torch.Tensor, wanted: torch.Tensor) -> Iterator[torch.Tensor]:
    """Between rows, for a few of `found` at a time."""
    found, wanted = found.nan_to_num(), wanted.nan_to_num()
    if len(wanted) > 256 and wanted.shape[1] > 64:
        generator = torch.Generator().manual_seed(0)
        sketch = torch.randn(wanted.shape[1], 64, generator=generator, dtype=wanted.dtype, device="cpu") / 8
        found, wanted = found.to(wanted.dtype) @ sketch, wanted @ sketch
    wanted = wanted.double()
    for start in range(0, len(found), 512):
        yield torch.cdist(found[start : start + 512].double(), wanted)


def nearest(found: torch.Tensor, wanted: torch.Tensor, axis: int) -> Index:
    """For each slice of `found`, the position of the most similar in `wanted`."""
    distances = _distances(_samples(found, axis), _samples(wanted, axis))
    places = tuple(at for some in distances for at in some.argmin(1).tolist())
    # A range is taken without a copy.
    step = max(places[1] - places[0], 1) if len(places) > 1 else 1
    even = range(places[0], places[-1] + 1, step) if places else range(0)
    return even if tuple(even) == places else places


def uncovered(whole: torch.Tensor, regions: Iterable[Region]) -> torch.Tensor:
    """True where no region reaches. Its size is 1 along the dimensions that no region cuts."""
    regions = set(regions)
    cut = [any(region[dim] != range(size) for region in regions) for dim, size in enumerate(whole.shape)]
    shape = [size if is_cut else 1 for size, is_cut in zip(whole.shape, cut, strict=True)]
    missing = torch.ones(shape, dtype=torch.bool, device="cpu")
    for region in regions:
        indices = [index if is_cut else range(1) for index, is_cut in zip(region, cut, strict=True)]
        ranges = [slice(i.start, i.stop, i.step) for i in indices if isinstance(i, range)]
        if len(ranges) == len(indices):
            missing[tuple(ranges)] = False
        else:
            missing[torch.meshgrid([torch.tensor(i, device="cpu") for i in indices], indexing="ij")] = False
    return missing


class GlobalBatch:
    """The reference's calls of one module in one step, joined along the dimension that counts samples."""

    def __init__(self, calls: Sequence[torch.Tensor], axis: int) -> None:
        self.axis = axis
        groups = defaultdict(list)
        for at, tensor in enumerate(calls):
            if tensor.ndim > axis:
                groups[tensor.shape[:axis] + tensor.shape[axis + 1 :]].append(at)
        self.wholes = [
            torch.cat([calls[at] for at in group], axis) if len(group) > 1 else calls[group[0]]
            for group in groups.values()
        ]
        self.calls = [[at for at in group for _ in range(calls[at].shape[axis])] for group in groups.values()]
        """For each of `wholes`, the call that each sample came from."""


class Locator:
    """Places activations. Samples may be in any order, and the other dimensions are cut in a usual way.

    It tries first what fitted before, since most of a rank's activations are cut alike.
    """

    def __init__(self) -> None:
        self._cuts: dict[tuple[object, ...], list[Index]] = defaultdict(list)
        self._orders: dict[tuple[object, ...], Index] = {}
        self.shuffled = False
        """The ranks took the samples out of order, so what they gather is out of order too."""
        self.hurried = False
        """A difference is known, and all that follows it will differ, so known cuts are enough."""

    def place(self, part: Part, batch: GlobalBatch, noise: Noise, *, is_data: bool) -> Fit | None:
        """The first fit within the noise, or else the best. None if the shapes allow none."""
        best = None
        for found in self._fits(part, batch, noise, is_data=is_data):
            if found.excess <= 1:
                self._remember(found, batch.axis, is_data=is_data)
                return found
            # Among wrong values, the place that fitted before is likelier than one that is a little nearer.
            if best is None or found.error < best.error / 2:
                best = found
        if self.hurried and best is not None and best.error < 1:
            self._remember(best, batch.axis, is_data=False)
        return best

    def missing(self, fits: Sequence[Fit], batch: GlobalBatch, noise: Noise) -> list[torch.Tensor]:
        """For each of the batch's wholes, which samples the fits do not cover in full."""
        axis, result = batch.axis, []
        for whole in batch.wholes:
            own = [found for found in fits if found.whole is whole]
            regions = [found.region for found in own]
            if own and uncovered(whole, regions).any():
                # Equal samples and equal slices are all placed at the first of them.
                for found in own:
                    for region in self._cut(found.part, whole, axis):
                        rows = _alike(found.part.tensor, take(whole, region), axis, noise)
                        if rows:
                            regions.append((*region[:axis], rows, *region[axis + 1 :]))
            result.append(_samples(uncovered(whole, regions), axis).any(1).expand(whole.shape[axis]))
        return result

    def _fits(self, part: Part, batch: GlobalBatch, noise: Noise, *, is_data: bool) -> Iterator[Fit]:
        axis = batch.axis
        for searching in (False, True):
            for whole, calls in zip(batch.wholes, batch.calls, strict=True):
                if whole.ndim != part.tensor.ndim:
                    continue
                size, total = part.tensor.shape[axis], whole.shape[axis]
                # Were any order allowed for a tensor that is not split, a wrong gather would pass.
                ordered = size == total and calls[0] == calls[-1]
                if (ordered and axis) or (size > total and not is_data):
                    continue
                known = self._orders.get((part.ranks[0], part.call, size, total))
                for region in self._cut(part, whole, axis):
                    if not searching:
                        rows = range(total) if ordered else known
                    elif ordered and not (is_data or self.shuffled):
                        break
                    else:
                        rows = nearest(part.tensor, take(whole, region), axis)
                    if rows is not None:
                        yield fit(part, whole, (*region[:axis], rows, *region[axis + 1 :]), noise)

    def _cut(self, part: Part, whole: torch.Tensor, axis: int) -> Iterator[Region]:
        options: list[Sequence[Index]] = []
        for dim, size in enumerate(whole.shape):
            usual = [range(size)] if dim == axis else choices(part, dim, size)
            known = [i for i in self._cuts[part.ranks[0], part.tensor.shape[dim], size] if i in usual]
            options.append(
                known if known and self.hurried else [*known, *(i for i in usual if i not in known)]
            )
        return itertools.product(*options)

    def _remember(self, found: Fit, axis: int, *, is_data: bool) -> None:
        rank = found.part.ranks[0]
        for dim, (index, size) in enumerate(zip(found.region, found.whole.shape, strict=True)):
            if dim == axis:
                self._orders[rank, found.part.call, len(index), size] = index
                self.shuffled |= is_data and any(b - a > 1 or b < a for a, b in itertools.pairwise(index))
            else:
                known = self._cuts[rank, len(index), size]
                known[:] = [index, *(other for other in known if other != index)]


def _alike(found: torch.Tensor, wanted: torch.Tensor, axis: int, noise: Noise) -> tuple[int, ...]:
    """The samples of `wanted` that are within the noise of one of `found`."""
    samples = _samples(wanted, axis)
    gaps = torch.cat([some.min(1).values for some in _distances(samples, _samples(found, axis))])
    typical = norm(samples) / math.sqrt(len(samples))
    # One sample's error varies more than the error of all, and `cdist` rounds too.
    allowed = (2 * noise.tolerance + 1e-6) * samples.norm(dim=1).clamp(min=typical)
    return tuple((gaps <= allowed).nonzero().flatten().tolist())


def sums(parts: Sequence[Part]) -> Iterator[list[Part]]:
    """The parts added up over each regular grouping of their ranks, as on one axis of a mesh."""
    ranks = sorted({rank for part in parts for rank in part.ranks})
    held = {(rank, part.call): part for part in parts for rank in part.ranks}
    calls = sorted({part.call for part in parts})
    if len(held) != len(ranks) * len(calls):
        return
    for size, stride in itertools.product(range(2, len(ranks) + 1), range(1, len(ranks))):
        if len(ranks) % (size * stride):
            continue
        firsts = [at for at in range(len(ranks)) if at % (size * stride) < stride]
        groups = [
            (tuple(members), call, [held[rank, call] for rank in members])
            for members in (ranks[at : at + size * stride : stride] for at in firsts)
            for call in calls
        ]
        if all(len({term.tensor.shape for term in terms}) == 1 for *_, terms in groups):
            yield [
                Part(
                    members, functools.reduce(torch.add, (t.tensor for t in terms)), terms[0].placement, call
                )
                for members, call, terms in groups
            ]
