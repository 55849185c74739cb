"""What a world needs of the machine, set against what the machine has."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from everyrank._core.model.spec import WorldSpec
from everyrank._rank.platform import torch_build
from everyrank._rank.platform.backends import GLOO, backend_of, listing, members, paired
from everyrank._rank.platform.devices import CPU, device_of
from everyrank._rank.platform.probes import survey_backend, survey_device, visibility


def all_ranks(device: str) -> int:
    """The size of ``ranks("all")``: one rank for each device, and at least 2."""
    return max(2, survey_device(device).count)


def missing(spec: WorldSpec) -> str | None:
    """Why this machine cannot run the world, or None if it can."""
    if spec.device == CPU.name and spec.backend == GLOO.name:
        return None
    for name in dict.fromkeys([spec.device, *paired(spec.backend)]):
        if name == "cuda" and spec.hardware is not None:
            if reason := too_few_given(spec):
                return reason
        elif name != CPU.name and (reason := _too_few(spec, name)):
            return reason
    for backend in members(spec.backend):
        if backend.name == "nccl" and spec.hardware is not None:
            continue
        if not (survey := survey_backend(backend.name)).count:
            return f"needs the {backend.name} backend, found none: {survey.why_none}"
    return None


def device_count(spec: WorldSpec) -> int:
    """How many of the world's kind of device this machine offers it."""
    if spec.device != "cuda" or spec.hardware is None:
        return survey_device(spec.device, spec.env).count
    if (listed := spec.env.get("CUDA_VISIBLE_DEVICES")) is None:
        return spec.hardware.gpus
    return len(set(listed.replace(" ", "").split(",")) & set(map(str, range(spec.hardware.gpus))))


def too_few_given(spec: WorldSpec) -> str | None:
    """Each simulated node has virtual or shared GPUs of its own."""
    shared = spec.share_devices and (spec.script or backend_of(spec.backend).shares_devices)
    needed = 1 if shared else spec.local_size
    if spec.device != "cuda" or spec.hardware is None or (count := device_count(spec)) >= needed:
        return None
    return f"needs {_devices(needed, 'cuda')}, found {count} {spec.hardware.kind}"


def _devices(count: int, name: str) -> str:
    return f"1 {name} device" if count == 1 else f"{count} {name} devices"


def wants_one_card(spec: WorldSpec) -> bool:
    """Whether its ranks have too few devices and may share them, which with NCCL takes shared GPUs."""
    on_nccl = spec.device == "cuda" and any(backend.name == "nccl" for backend in members(spec.backend))
    if not (spec.share_devices and on_nccl) or spec.virtual or torch_build.fact("hip"):
        return False
    if "CUDA_VISIBLE_DEVICES" in spec.env:
        return False  # It chose among other devices than those would be.
    return 0 < device_count(spec) < (spec.local_size if spec.shared else spec.size)


def _too_few(spec: WorldSpec, name: str) -> str | None:
    can_share = backend_of(spec.backend).shares_devices
    shared = name != spec.device or (spec.share_devices and can_share)
    needed = 1 if shared else spec.size
    survey = survey_device(name, spec.env)
    if survey.count >= needed:
        return None
    reason = f"needs {_devices(needed, name)}, found {survey.count}"
    if survey.why_none:
        return f"{reason}: {survey.why_none}"
    reason += "".join(
        f" with {key}={value!r}" for key, value in visibility(device_of(name), spec.env).items()
    )
    if (
        survey.count
        and not spec.share_devices
        and (can_share or wants_one_card(replace(spec, share_devices=True)))
    ):
        return f"{reason} (share_devices=True lets ranks share one)"
    if survey.count and spec.share_devices:
        return f"{reason} ({spec.backend} cannot share a device between ranks)"
    return reason


def lacks(spec: WorldSpec, ops: Iterable[str], dtypes: Iterable[str]) -> str | None:
    """Which of these the backend is known not to offer on the world's device."""
    backend, kind = backend_of(spec.backend), device_of(spec.device).torch_type
    absent: list[str] = []
    for field, wanted in (("ops", ops), ("dtypes", dtypes)):
        if (listed := listing(backend, field, kind)) is not None:
            offered = {str(name).removeprefix("torch.") for name in listed}
            absent += [name for name in dict.fromkeys(wanted) if name not in offered]
    return f"needs {', '.join(absent)}, which {spec.backend} lacks on {spec.device}" if absent else None
