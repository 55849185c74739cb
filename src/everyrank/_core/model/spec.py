"""The world that a job asks for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path

from everyrank._core.model.faults import Fault
from everyrank._core.model.options import default_of
from everyrank._core.model.shared_hardware import Hardware, SharedHardware
from everyrank._core.model.virtual_hardware import VirtualHardware


@dataclass(frozen=True)
class WorldSpec:
    """One world, with every choice made. Most fields are rows of `options.py`."""

    size: int = 2
    device: str = "cpu"
    backend: str = "gloo"
    engine: str | None = None
    """None is `fork` where that is safe, and `spawn` elsewhere."""
    timeout: float = default_of("timeout")
    check: str = default_of("check")
    ignore: tuple[str, ...] = ()
    """Codes of findings to leave out. That of advice may have a pattern, and ``advice`` is all of it."""
    init: bool = default_of("init")
    env: Mapping[str, str] = field(default_factory=dict)
    nodes: int = default_of("nodes")
    same_seed: bool = default_of("same_seed")
    share_devices: bool = default_of("share_devices")
    faults: tuple[Fault, ...] = ()
    seed: int = default_of("seed")
    hash_seeds: int = default_of("hash_seeds")
    require: bool = default_of("require")
    schedule: int | None = None
    """The seed of an exploring run's order of events; None is the plain order."""
    trace: Path | None = None
    virtual: VirtualHardware | None = None
    """The virtual GPUs of each node, which hide any real ones."""
    shared: SharedHardware | None = None
    """Or else its shared GPUs, which are all one real card."""
    script: bool = False
    """The ranks run a script. On virtual or shared GPUs it selects its own device, as under torchrun."""
    numbers: tuple[int, ...] = ()
    """Where the ranks stand for a larger world: their numbers in it, up to its last."""

    def number(self, rank: int) -> int:
        return self.numbers[rank] if self.numbers else rank

    @property
    def hardware(self) -> Hardware | None:
        return self.virtual or self.shared

    @property
    def advises(self) -> bool:
        """Whether the ranks' training and files are observed."""
        return self.check != "off" and "advice" not in self.ignore

    @property
    def local_size(self) -> int:
        return self.size // self.nodes


def derive_seed(*parts: object) -> int:
    """The same in every run and interpreter. It fits 32 bits, as numpy and PYTHONHASHSEED need."""
    return int.from_bytes(blake2b(ascii(parts).encode(), digest_size=4).digest(), "big")
