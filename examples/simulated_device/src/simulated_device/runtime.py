"""``torch.sim``: the module that torch expects of every device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from simulated_device import _C

device_count = _C.count
current_device = _C.current
is_initialized = _C.started
_is_in_bad_fork = _C.in_bad_fork

Stream = torch.Stream
Event = torch.Event
current_stream = torch.accelerator.current_stream
set_device = torch.accelerator.set_device_index
synchronize = torch.accelerator.synchronize


def is_available() -> bool:
    return device_count() > 0


def physical_index() -> int:
    """The current device's number on the machine, whatever SIM_VISIBLE_DEVICES hides."""
    return _C.number(current_device())


def _index(given: torch.device | str | int | None) -> int:
    index = given if given is None or isinstance(given, int) else torch.device(given).index
    return current_device() if index is None or index < 0 else index


@contextmanager
def device(given: torch.device | str | int | None) -> Iterator[None]:
    previous = current_device()
    set_device(_index(given))
    try:
        yield
    finally:
        set_device(previous)


@contextmanager
def stream(given: torch.Stream | None) -> Iterator[None]:
    """There is only one stream."""
    yield


# The kernels are the CPU's, and so is the generator that they draw from.
def manual_seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


def get_rng_state(device: object = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(state: torch.Tensor, device: object = None) -> None:
    torch.set_rng_state(state)
