"""What ``torch.cuda.get_device_properties`` says of a virtual GPU."""

from __future__ import annotations

import uuid
from dataclasses import dataclass

from everyrank._core.model.virtual_hardware import VirtualHardware


@dataclass(frozen=True)
class Uuid:
    """Unlike Python's, torch's gives its bytes as a list."""

    _value: uuid.UUID

    @property
    def bytes(self) -> list[int]:
        return list(self._value.bytes)

    def __str__(self) -> str:
        return str(self._value)


class DeviceProperties:
    max_threads_per_multi_processor = 2048
    max_threads_per_block = 1024
    regs_per_multiprocessor = 65536
    shared_memory_per_block = 48 << 10
    warp_size = 32
    is_integrated = is_multi_gpu_board = pci_device_id = pci_domain_id = 0

    def __init__(self, hardware: VirtualHardware, physical_index: int, identity: uuid.UUID):
        card = hardware.card
        self.name = self.gcnArchName = card.name
        self.major, self.minor = card.capability
        self.total_memory = hardware.capacity
        self.multi_processor_count = card.multiprocessors
        self.shared_memory_per_multiprocessor = card.shared_memory
        # CUDA keeps a KiB of each block's for itself.
        self.shared_memory_per_block_optin = card.shared_memory - 1024
        self.L2_cache_size = card.l2_cache
        self.clock_rate = card.clock_khz
        self.memory_clock_rate = card.memory_clock_khz
        self.memory_bus_width = card.memory_bus_bits
        self.pci_bus_id = physical_index
        self.uuid = Uuid(identity)

    def __repr__(self) -> str:
        return (
            f"_CudaDeviceProperties(name={self.name!r}, major={self.major}, minor={self.minor}, "
            f"total_memory={self.total_memory >> 20}MB, multi_processor_count={self.multi_processor_count}, "
            f"uuid={self.uuid})"
        )
