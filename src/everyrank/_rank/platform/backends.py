"""The backend table."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module

from everyrank._core.model.errors import UsageError
from everyrank._core.model.names import unknown
from everyrank._rank.platform import abilities, tls, vendors
from everyrank._rank.platform.definitions import Backend
from everyrank._rank.platform.devices import device_of

GLOO = Backend("gloo", devices=("cpu", "cuda"), ops=abilities.gloo_ops, dtypes=abilities.gloo_dtypes)


def _describe_nccl() -> str:
    import torch

    version = ".".join(map(str, import_module("torch.cuda.nccl").version()))
    return f"{'RCCL' if torch.version.hip else 'NCCL'} {version}"


_BUILT_IN = {
    row.name: row
    for row in (
        GLOO,
        Backend(
            "gloo-tls",
            devices=GLOO.devices,
            torch_name="gloo",
            load=tls.require_transport,
            probe=tls.probe,
            environment=tls.environment,
            ops=GLOO.ops,
            dtypes=GLOO.dtypes,
        ),
        Backend(
            "nccl",
            devices=("cuda",),
            describe=_describe_nccl,
            binds_device=True,
            shares_devices=False,
            ops=abilities.GPU_OPS,
            dtypes=abilities.COMMON_DTYPES,
        ),
        Backend("xccl", devices=("xpu",), shares_devices=False, ops=abilities.GPU_OPS),
        Backend(
            "hccl",
            devices=("hpu",),
            load=lambda: import_module("habana_frameworks.torch.distributed.hccl"),
            shares_devices=False,
        ),
        Backend("ucc", devices=("cpu", "cuda"), describe=lambda: "torch's own backend"),
        Backend(
            "mpi",
            devices=("cpu", "cuda"),
            launcher="mpirun",
            ops=abilities.mpi_ops,
            dtypes=abilities.MPI_DTYPES,
        ),
    )
}


def listed_backend(name: str) -> Backend | None:
    """The row of a vendor, which may replace one of ours, or else ours."""
    if name == GLOO.name:
        return GLOO
    return vendors.row(Backend, name) or _BUILT_IN.get(name)


def _registered() -> dict[str, tuple[str, ...]]:
    """The backends that this process has registered with torch, and their devices."""
    known = getattr(sys.modules.get("torch.distributed"), "Backend", None)
    if known is None:
        return {}
    # torch lists "fake", which moves no data, whether or not anything has registered it.
    return {name: tuple(devices) for name, devices in known.backend_capability.items() if name != "fake"}


def backend_names() -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN, *vendors.names(Backend), *_registered()]))


def backend_of(name: str) -> Backend:
    """The row for one backend, or for a pairing such as ``cpu:gloo,cuda:nccl``."""
    if ":" in name or "," in name:
        return _combine(name, paired(name))
    if found := listed_backend(name):
        return found
    # Importing torch also loads the extensions that register a backend by themselves.
    import_module("torch.distributed")
    if devices := _registered().get(name):
        return Backend(name, devices=devices)
    raise UsageError(
        unknown("backend", name, backend_names())
        + " For a backend of your own, register it with torch when conftest.py is imported."
    )


def paired(name: str) -> dict[str, Backend]:
    """The backend for each device of a pairing. Empty for the name of one backend."""
    if ":" not in name and "," not in name:
        return {}
    parts: dict[str, Backend] = {}
    for part in name.split(","):
        words = [word.strip() for word in part.split(":")]
        if len(words) != 2 or not all(words):
            raise UsageError(
                f"Backend {name!r} is neither one name nor a pairing such as 'cpu:gloo,cuda:nccl'. "
                "To test several backends in turn, give a list."
            )
        device, backend = device_of(words[0]), backend_of(words[1])
        if device.torch_type in (device_of(other).torch_type for other in parts):
            raise UsageError(f"Backend {name!r} names {device.torch_type} twice. Give a device one backend.")
        if device.torch_type not in backend.devices:
            raise UsageError(
                f"Backend {name!r} pairs {device.name} with {backend.name}, "
                f"which runs on {', '.join(backend.devices)}."
            )
        if backend.launcher:
            raise UsageError(f"torch cannot use {backend.name} in a pairing. Write {backend.name!r} alone.")
        parts[device.name] = backend
    return parts


def members(name: str) -> list[Backend]:
    """The single backends behind a name."""
    return list({row.name: row for row in paired(name).values()}.values()) or [backend_of(name)]


def listing(backend: Backend, field: str, device_type: str) -> Collection[str] | None:
    """A backend's `ops` or `dtypes` on one type of device; None where it does not say."""
    value = getattr(backend, field)
    listed: Collection[str] | None = value(device_type) if callable(value) else value
    return listed


def _combine(name: str, parts: Mapping[str, Backend]) -> Backend:
    by_type = {device_of(device).torch_type: backend for device, backend in parts.items()}

    @contextmanager
    def environment() -> Iterator[Mapping[str, str]]:
        with ExitStack() as stack:
            env: dict[str, str] = {}
            for member in members(name):
                if member.environment:
                    env.update(stack.enter_context(member.environment()))
            yield env

    return Backend(
        name,
        devices=tuple(sorted(by_type, key=lambda kind: kind == "cpu")),
        torch_name=",".join(f"{kind}:{backend.torch_name}" for kind, backend in by_type.items()),
        environment=environment,
        binds_device=any(backend.binds_device for backend in by_type.values()),
        shares_devices=all(backend.shares_devices for backend in by_type.values()),
        ops=lambda kind: listing(by_type[kind], "ops", kind) if kind in by_type else (),
        dtypes=lambda kind: listing(by_type[kind], "dtypes", kind) if kind in by_type else (),
    )
