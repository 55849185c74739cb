"""Devices and backends: which exist, which this machine has, and how a rank takes them up.

Importing this package does not import torch.
"""

from everyrank._rank.platform import virtual_gpus
from everyrank._rank.platform.backends import backend_names, backend_of
from everyrank._rank.platform.capacity import all_ranks, missing
from everyrank._rank.platform.definitions import Backend, Device
from everyrank._rank.platform.devices import device_names, device_of
from everyrank._rank.platform.joining import enter, init_group, synchronize
from everyrank._rank.platform.leases import awaited
from everyrank._rank.platform.pairing import pairs
from everyrank._rank.platform.reservation import Reservation, reserve
from everyrank._rank.platform.runtimes import initialised

__all__ = [
    "Backend",
    "Device",
    "Reservation",
    "all_ranks",
    "awaited",
    "backend_names",
    "backend_of",
    "device_names",
    "device_of",
    "enter",
    "init_group",
    "initialised",
    "missing",
    "pairs",
    "reserve",
    "synchronize",
    "virtual_gpus",
]
