"""Whether two leaves are close, and if they are not, by how much."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from everyrank._core.model.errors import UsageError
from everyrank._rank.assertions.leaves import NUMBER, Leaf, computable, pieces

# The table of `torch.testing.assert_close`: rtol and atol.
_DEFAULTS = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
    torch.complex64: (1.3e-6, 1e-5),
    torch.complex128: (1e-7, 1e-7),
}
_LONGEST_TEXT = 70


@dataclass(frozen=True)
class Tolerance:
    """None for both is the default of each dtype."""

    rtol: float | None
    atol: float | None
    equal_nan: bool

    def __post_init__(self) -> None:
        for name, bound in (("rtol", self.rtol), ("atol", self.atol)):
            if bound is not None and (
                isinstance(bound, bool) or not isinstance(bound, int | float) or not 0 <= bound < math.inf
            ):
                raise UsageError(f"{name} must be a finite number of at least 0, not {bound!r}.")
        if (self.rtol is None) != (self.atol is None):
            raise UsageError("Give both rtol and atol or neither, as with torch.testing.assert_close.")

    def bounds(self, leaf: Leaf) -> tuple[float, float]:
        if self.rtol is not None and self.atol is not None:
            return self.rtol, self.atol
        if isinstance(leaf.value, torch.Tensor):
            return _DEFAULTS.get(leaf.value.dtype, (0, 0))
        # A Python float is nearly always the `item()` of a float32, with that one's rounding.
        return (0, 0) if isinstance(leaf.value, int) else _DEFAULTS[torch.float32]


def is_numeric(leaf: Leaf) -> bool:
    return leaf.kind == NUMBER or isinstance(leaf.value, torch.Tensor)


def widened(leaf: Leaf) -> torch.Tensor:
    """Its numbers in double precision, on the CPU."""
    value = leaf.value
    if isinstance(value, torch.Tensor):
        return value.cpu().to(torch.complex128 if value.is_complex() else torch.float64)
    if isinstance(value, complex):
        return torch.tensor(value, dtype=torch.complex128, device="cpu")
    return torch.tensor(
        float(max(-1e308, min(value, 1e308)) if isinstance(value, int) else value),
        dtype=torch.float64,
        device="cpu",
    )


def show(leaf: Leaf | None) -> str:
    if leaf is None:
        return "missing"
    if leaf.value is None or isinstance(leaf.value, torch.Tensor):
        return "None" if leaf.kind == "NoneType" else leaf.kind
    text = str(leaf.value)
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}... ({len(text)} characters)"


def difference(found: Leaf | None, wanted: Leaf | None, tolerance: Tolerance) -> str | None:
    """None if they are close enough. Otherwise a phrase in which `found` comes first."""
    if found is None or wanted is None or found.kind != wanted.kind:
        return f"{show(found)} against {show(wanted)}"
    if not is_numeric(wanted):
        return None if found.value == wanted.value else _other_text(found, wanted)
    rtol, atol = tolerance.bounds(found if isinstance(wanted.value, int) else wanted)
    # A double cannot tell large integers apart.
    exact = not rtol and not atol and _is_whole(found) and _is_whole(wanted)
    count, total, widest, worst, values = 0, 0, -1.0, 0, (found.value, wanted.value)
    for one, other in zip(_in_pieces(found), _in_pieces(wanted), strict=True):
        ours, theirs = widened(one).flatten(), widened(other).flatten()
        if ours.dtype != theirs.dtype:
            ours, theirs = ours.to(torch.complex128), theirs.to(torch.complex128)
        if exact:
            wrong = torch.as_tensor(one.value != other.value, device="cpu").flatten()
        else:
            wrong = ~torch.isclose(ours, theirs, rtol, atol, tolerance.equal_nan)
        if wrong.any():
            count += int(wrong.sum())
            gaps = (ours - theirs).abs().nan_to_num(math.inf, math.inf).where(wrong, -1.0)
            if gaps[at := int(gaps.argmax())] > widest:
                widest, worst = float(gaps[at]), total + at
                if wanted.kind != NUMBER:
                    values = one.value[at].item(), other.value[at].item()
        total += len(wrong)
    if not count:
        return None
    allowed = f" (rtol {rtol:g}, atol {atol:g})" if rtol or atol else ""
    if all(value != value for value in values):
        allowed = " (NaN is never close, unless equal_nan=True)"
    if total == 1:
        return f"{_pair(*values)}{allowed}"
    place = [int(at) for at in torch.unravel_index(torch.tensor(worst, device="cpu"), wanted.value.shape)]
    return f"{count} of {total} elements differ, most at {place}: {_pair(*values)}{allowed}"


def _in_pieces(leaf: Leaf) -> Iterator[Leaf]:
    """A number as it is, or a tensor as flat pieces on the CPU."""
    if leaf.kind == NUMBER:
        yield leaf
    else:
        for piece in pieces(leaf.value):
            yield Leaf(leaf.path, leaf.kind, computable(piece).cpu().flatten())


def _is_whole(leaf: Leaf) -> bool:
    value = leaf.value
    if isinstance(value, torch.Tensor):
        return not value.is_floating_point() and not value.is_complex()
    return isinstance(value, int)


def _pair(found: complex, wanted: complex) -> str:
    if isinstance(found, int) and isinstance(wanted, int):
        return f"{found} against {wanted}"
    digits = next((n for n in range(6, 18) if f"{found:.{n}g}" != f"{wanted:.{n}g}"), 6)
    gap = abs(found - wanted)
    pair = f"{found:.{digits}g} against {wanted:.{digits}g}"
    return f"{pair}, off by {gap:.3g}" if math.isfinite(gap) else pair


def _other_text(found: Leaf, wanted: Leaf) -> str:
    if show(found) != show(wanted):
        return f"{show(found)} against {show(wanted)}"
    at = next(at for at, (a, b) in enumerate(zip(found.value, wanted.value, strict=True)) if a != b)
    return (
        f"...{found.value[at : at + 30]}... against ...{wanted.value[at : at + 30]}..., from character {at}"
    )


def ratio(found: Leaf, wanted: Leaf) -> float | None:
    """The one factor that turns `wanted` into `found`, if there is one."""
    if found.kind != wanted.kind or not is_numeric(wanted):
        return None
    ours, theirs = widened(found).flatten(), widened(wanted).flatten()
    if ours.is_complex() or theirs.is_complex():
        return None
    if (factor := nearest_factor(ours, theirs)) is None:
        return None
    coarse = isinstance(wanted.value, torch.Tensor) and wanted.value.element_size() == 2
    fits = (ours - factor * theirs).norm() <= (2e-2 if coarse else 1e-3) * ours.norm()
    return factor if fits else None


def nearest_factor(found: torch.Tensor, wanted: torch.Tensor) -> float | None:
    """The multiple of `wanted` that is nearest to `found`. None if that is zero, or there is none."""
    ours, theirs = found.flatten().double(), wanted.flatten().double()
    factor = float(ours.dot(theirs) / theirs.dot(theirs))
    return factor if factor and math.isfinite(factor) else None


def differences(
    found: Mapping[str, Leaf], wanted: Mapping[str, Leaf], tolerance: Tolerance
) -> Iterator[tuple[str, str]]:
    """Each path at which they differ, and the phrase about it."""
    for path in {**wanted, **found}:
        if (phrase := difference(found.get(path), wanted.get(path), tolerance)) is not None:
            yield path, phrase


def first_difference(
    found: Mapping[str, Leaf], wanted: Mapping[str, Leaf], tolerance: Tolerance
) -> tuple[str, str] | None:
    return next(differences(found, wanted, tolerance), None)


def hidden_by_atol(
    found: Mapping[str, Leaf], wanted: Mapping[str, Leaf], tolerance: Tolerance
) -> Iterator[tuple[str, float]]:
    """Of leaves that are close: those that differ by a tenth of their size or more, and that size."""
    inexact = {path: leaf for path, leaf in wanted.items() if is_numeric(leaf) and not _is_whole(leaf)}
    sizes = {path: max(_largest(widened(a)), _largest(widened(found[path]))) for path, a in inexact.items()}
    scale = max(sizes.values(), default=0.0)
    for path, leaf in inexact.items():
        gap = _largest(widened(found[path]) - widened(leaf))
        if gap > max(0.1, tolerance.bounds(leaf)[0]) * sizes[path]:
            # A value that should be zero, such as a bias's gradient before a norm, is only rounding error.
            dtype = leaf.value.dtype if isinstance(leaf.value, torch.Tensor) else torch.float32
            if sizes[path] > torch.finfo(dtype).eps * scale or ratio(found[path], leaf) is not None:
                yield path, sizes[path]


def _largest(values: torch.Tensor) -> float:
    return float(values.abs().nan_to_num(0.0, 0.0).max()) if values.numel() else 0.0
