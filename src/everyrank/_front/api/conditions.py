"""What `ranks_skip`, `ranks_xfail` and `ranks_need` mean for one world. Knows nothing of pytest."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Protocol

from everyrank._core.model.errors import UsageError
from everyrank._core.model.names import unknown
from everyrank._core.model.spec import WorldSpec
from everyrank._rank.platform.abilities import COMMON_DTYPES, OPS
from everyrank._rank.platform.backends import backend_names, members, paired
from everyrank._rank.platform.devices import aliases, device_names
from everyrank._rank.platform.needs import lacks

KEYWORDS = {
    "ranks_skip": ("reason", "device", "backend"),
    "ranks_xfail": ("reason", "device", "backend", "raises", "strict", "run"),
    "ranks_need": ("ops", "dtypes"),
}
# Real devices and backends whose names could be taken for misspellings of ours.
_LOOKALIKES = {"npu", "tpu", "ipu", "gcu", "supa", "ccl", "cncl", "eccl", "mccl", "oneccl", "simccl", "ncclx"}
_SAME_OP = {"all_gather_single": "all_gather_into_tensor", "reduce_scatter_single": "reduce_scatter_tensor"}


class MarkLike(Protocol):
    """What is needed of a ``pytest.Mark``, as found in ``pytestmark`` attributes."""

    @property
    def name(self) -> str: ...
    @property
    def args(self) -> Sequence[Any]: ...
    @property
    def kwargs(self) -> Mapping[str, Any]: ...


@dataclass(frozen=True)
class Conditions:
    skip: str | None = None
    """The reason of the closest `ranks_skip` that matches."""
    xfail: Mapping[str, Any] | None = None
    """The closest `ranks_xfail` that matches, as keywords of ``pytest.mark.xfail``, with a ``reason``."""
    lacks: str | None = None
    """What `ranks_need` asks for and the backend does not offer."""


def evaluate(marks: Iterable[MarkLike], spec: WorldSpec) -> Conditions:
    """Judge `marks`, closest first. Other marks are ignored; a misused one raises on every machine."""
    skips: list[str] = []
    xfails: list[dict[str, Any]] = []
    ops: list[str] = []
    dtypes: list[str] = []
    for mark in marks:
        if mark.name not in KEYWORDS:
            continue
        _check_keywords(mark)
        if mark.name == "ranks_need":
            ops += [_op_name(op) for op in _listed(mark, "ops")]
            dtypes += [_dtype_name(dtype) for dtype in _listed(mark, "dtypes")]
        elif not _matches(mark, spec):
            continue
        elif mark.name == "ranks_skip":
            skips.append(mark.kwargs["reason"])
        else:
            xfails.append({key: mark.kwargs[key] for key in mark.kwargs.keys() - {"device", "backend"}})
    return Conditions(
        skip=next(iter(skips), None),
        xfail=next(iter(xfails), None),
        lacks=lacks(spec, ops, dtypes) if ops or dtypes else None,
    )


def _check_keywords(mark: MarkLike) -> None:
    known = KEYWORDS[mark.name]
    if mark.args:
        raise UsageError(f"{mark.name} takes keywords only: {', '.join(f'{key}=' for key in known)}.")
    for key in mark.kwargs:
        if key not in known:
            raise UsageError(f"{mark.name}: {unknown('keyword', key, known)}")
    if mark.name == "ranks_need":
        if all(mark.kwargs.get(key) is None for key in known):
            raise UsageError("ranks_need names nothing. Give it ops=, dtypes= or both.")
        return
    reason = mark.kwargs.get("reason")
    if not isinstance(reason, str) or not reason.strip():
        raise UsageError(f'{mark.name} needs a reason, as in {mark.name}(reason="why", device="cuda").')
    if all(mark.kwargs.get(key) is None for key in ("device", "backend")):
        plain = mark.name.replace("ranks_", "pytest.mark.")
        raise UsageError(f"{mark.name} names no device= or backend=. For every world, use {plain}.")


def _listed(mark: MarkLike, key: str) -> list[Any]:
    value = mark.kwargs.get(key)
    if value is None:
        return []
    if not isinstance(value, list | tuple | set | frozenset):
        return [value]
    if not value:
        raise UsageError(f"{mark.name} has an empty {key}=. Name one, or leave the keyword out.")
    return list(value)


def _matches(mark: MarkLike, spec: WorldSpec) -> bool:
    devices, backends = _listed(mark, "device"), _listed(mark, "backend")
    for name in devices:
        _check_name(mark, "device", name, device_names())
    for name in backends:
        _check_name(mark, "backend", name, backend_names())
    return (not devices or not aliases(spec.device).isdisjoint(devices)) and (
        not backends or not _backend_aliases(spec).isdisjoint(backends)
    )


def _check_name(mark: MarkLike, key: str, name: object, known: list[str]) -> None:
    """A test may mention a vendor whose package is not installed here, so only a near miss is refused."""
    if not isinstance(name, str) or name in ("", "auto") or (key == "device" and ":" in name):
        raise UsageError(f"{mark.name} takes the name of a {key}, or a list of names, not {name!r}.")
    if "," in name and ":" not in name:
        raise UsageError(f"{mark.name} takes several {key}s as a list, not as {name!r}.")
    if ":" in name:
        for device, _, backend in (part.partition(":") for part in name.split(",")):
            _check_name(mark, "device", device.strip(), device_names())
            _check_name(mark, "backend", backend.strip(), known)
    elif name not in known and name not in _LOOKALIKES and get_close_matches(name.lower(), known, n=1):
        raise UsageError(f"{mark.name}: {unknown(key, name, known)}")


def _backend_aliases(spec: WorldSpec) -> set[str]:
    """The name as given, and those of the backend that carries the tensors of the world's device."""
    serving = [row for device, row in paired(spec.backend).items() if aliases(device) & aliases(spec.device)]
    rows = serving or members(spec.backend)
    return {spec.backend, *(row.name for row in rows), *(row.torch_name for row in rows)}


def _op_name(op: object) -> str:
    name = str(getattr(op, "__name__", op))
    name = _SAME_OP.get(name, name)
    if name not in OPS:
        raise UsageError(f"ranks_need: {unknown('operation', name, OPS)}")
    return name


def _dtype_name(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    if name in COMMON_DTYPES:
        return name
    import torch

    known = {key: value for key, value in vars(torch).items() if isinstance(value, torch.dtype)}
    if name not in known:
        raise UsageError(f"ranks_need: {unknown('dtype', name, known)}")
    return str(known[name]).removeprefix("torch.")
