"""Which devices and backends a test runs on."""

from __future__ import annotations

from collections.abc import Sequence

from everyrank._core.model.errors import UsageError, warn_without_raising
from everyrank._rank.platform.backends import backend_of
from everyrank._rank.platform.devices import CPU, device_names, device_of
from everyrank._rank.platform.probes import survey_device


def pairs(devices: Sequence[str] | None, backends: Sequence[str] | None) -> list[tuple[str, str]]:
    """The (device, backend) names that go together. None stands for a side that was not named."""
    for kind, given in (("device", devices), ("backend", backends)):
        if given is not None and not given:
            raise UsageError(
                f"The list of {kind}s is empty, so nothing would run. Name one, or leave it out."
            )
    if backends is None:
        chosen = [accelerator() if name == "auto" else name for name in devices or [CPU.name]]
        found = [(name, device_of(name).backend) for name in chosen]
    elif devices is None:
        found = [(backend_of(name).devices[0], name) for name in backends]
    else:
        every = [
            (_best_for(backend) if device == "auto" else device, backend)
            for device in devices
            for backend in backends
        ]
        found = [pair for pair in every if go_together(*pair)]
        if not found:
            raise UsageError(_no_pair(devices, backends))
    return list(dict.fromkeys(found))


def go_together(device: str, backend: str) -> bool:
    row = device_of(device)
    return row.torch_type in backend_of(backend).devices or row.backend == backend


def accelerator() -> str:
    """This machine's accelerator, else the CPU."""
    for name in device_names():
        if name != CPU.name and device_of(name).automatic:
            survey = survey_device(name)
            if survey.count:
                return name
            if survey.broken:
                warn_without_raising(
                    f'device="auto" passes over {name}, which could not be counted: {survey.why_none}. '
                    "`everyrank doctor` tells more."
                )
    return CPU.name


def _best_for(backend: str) -> str:
    # The backend's own device comes last: where the machine lacks it, the test skips and says so.
    usable = (name for name in (accelerator(), CPU.name) if go_together(name, backend))
    return next(usable, backend_of(backend).devices[0])


def _no_pair(devices: Sequence[str], backends: Sequence[str]) -> str:
    runs_on = "; ".join(f"{name} runs on {', '.join(backend_of(name).devices)}" for name in backends)
    return (
        f"Device {', '.join(devices)} does not go with backend {', '.join(backends)}: {runs_on}. "
        f"Name only one of the two, or use backend {device_of(devices[0]).backend!r} with {devices[0]}."
    )
