"""The ``nvidia-smi`` of virtual GPUs. Each process has a memory of its own, so to this one they are idle."""

from __future__ import annotations

import argparse
import os
import sys

from everyrank._core.model.virtual_hardware import VirtualHardware
from everyrank._virtual_gpu.management import CUDA_VERSION, DRIVER_VERSION, bus_id, identity

_INVALID_ARGUMENT, _NOT_FOUND = 2, 6
_UNITS = {"memory": "MiB", "utilization": "%", "power": "W", "fan": "%", "clocks": "MHz"}
_NO_SENSOR = ("temperature.", "power.", "fan.", "clocks.", "pcie.", "pstate", "serial")
_ABSENT = "[N/A]"


def main() -> int:
    parser = argparse.ArgumentParser("nvidia-smi", description="Lists everyrank's virtual GPUs.")
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-i", "--id")
    parser.add_argument("--query-gpu")
    parser.add_argument("--query-compute-apps")
    parser.add_argument("--format", default="csv")
    options, unknown = parser.parse_known_args()
    if unknown:
        parser.error(f"{' '.join(unknown)} cannot run on a virtual GPU.")
    hardware = VirtualHardware.inherited(os.environ)
    gpus = [_facts(hardware, index) for index in range(hardware.gpus)] if hardware else []
    if options.id is not None:
        names = options.id.split(",")
        gpus = [
            gpu for name in names for gpu in gpus if name in (gpu["index"], gpu["uuid"], gpu["pci.bus_id"])
        ]
    if not gpus:
        print("No devices were found")
        return _NOT_FOUND
    if options.list_gpus:
        for gpu in gpus:
            print(f"GPU {gpu['index']}: {gpu['name']} (UUID: {gpu['uuid']})")
        return 0
    if options.query_compute_apps:
        return _print_table([], options.query_compute_apps, options.format)
    if options.query_gpu is None:
        print(f"Driver Version: {DRIVER_VERSION}   CUDA Version: {CUDA_VERSION[0]}.{CUDA_VERSION[1]}")
    return _print_table(gpus, options.query_gpu or "index,name,memory.used,memory.total", options.format)


def _facts(hardware: VirtualHardware, index: int) -> dict[str, str]:
    return {
        "index": str(index),
        "count": str(hardware.gpus),
        "name": hardware.card.name,
        "uuid": f"GPU-{identity(index)}",
        **dict.fromkeys(("pci.bus_id", "bus_id"), bus_id(index)),
        "driver_version": DRIVER_VERSION,
        "compute_cap": "{}.{}".format(*hardware.card.capability),
        "compute_mode": "Default",
        "mig.mode.current": "Disabled",
        **dict.fromkeys(("memory.total", "memory.free"), str(hardware.capacity >> 20)),
        **dict.fromkeys(("memory.used", "memory.reserved", "utilization.gpu", "utilization.memory"), "0"),
        **dict.fromkeys(("temperature.gpu", "power.draw", "clocks.sm"), "0"),
    }


def _print_table(gpus: list[dict[str, str]], query: str, style: str) -> int:
    fields = [field.strip().removeprefix("gpu_") for field in query.split(",")]
    units = [_UNITS.get(field.partition(".")[0]) for field in fields]
    for field in fields:
        if gpus and field not in gpus[0] and not field.startswith(_NO_SENSOR):
            print(f'Field "{field}" is not a valid field to query on a virtual GPU.')
            return _INVALID_ARGUMENT
    if "noheader" not in style:
        print(
            ", ".join(
                f"{field} [{unit}]" if unit else field for field, unit in zip(fields, units, strict=True)
            )
        )
    for gpu in gpus:
        cells = (
            f"{gpu[field]} {unit}"
            if unit and field in gpu and "nounits" not in style
            else gpu.get(field, _ABSENT)
            for field, unit in zip(fields, units, strict=True)
        )
        print(", ".join(cells))
    return 0


if __name__ == "__main__":
    sys.exit(main())
