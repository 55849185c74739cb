"""How a device and a backend are defined, by us or by a vendor. Each is a row of its table."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass

from everyrank._core.model.errors import UsageError


@dataclass(frozen=True)
class Device:
    """A kind of device. Publish one under its name in the entry point group ``everyrank.devices``.

    The module that holds it is imported in pytest's process, so it must not touch the hardware.
    Only `absent` is called there. The other functions run in a rank or in a throwaway process.
    """

    name: str
    """What tests write as ``device=``."""
    _: KW_ONLY
    backend: str
    """The backend of a test that names none."""
    torch_type: str = ""
    """Its ``torch.device.type``, where that is not `name`."""
    absent: Callable[[], str | None] | None = None
    """Why there can be none here, where that is plain without touching the hardware."""
    load: Callable[[], object] | None = None
    """Makes torch know the device. Called once in a process, before the functions below."""
    count: Callable[[], int] | None = None
    """How many are visible. This, `select` and `synchronize` default to ``torch.accelerator``."""
    select: Callable[[int], object] | None = None
    """Makes the device with this index the current one."""
    synchronize: Callable[[int], object] | None = None
    """Waits for all the work on the device with this index."""
    describe: Callable[[], str] | None = None
    """A few words on the hardware and its runtime, for ``everyrank doctor``."""
    visible: tuple[str, ...] = ()
    """Variables that list the visible devices with commas, such as ``CUDA_VISIBLE_DEVICES``, best first."""
    automatic: bool = True
    """Whether ``device="auto"`` may choose it."""

    def __post_init__(self) -> None:
        _refuse_bare_string(self, "visible")
        if not self.torch_type:
            object.__setattr__(self, "torch_type", self.name)


@dataclass(frozen=True)
class Backend:
    """A backend. Publish one under its name in the entry point group ``everyrank.backends``.

    The module that holds it is imported in pytest's process, so it must not touch the hardware.
    `load`, `probe` and `describe` run in a rank or in a throwaway process.
    """

    name: str
    """What tests write as ``backend=``."""
    _: KW_ONLY
    devices: tuple[str, ...]
    """The device types whose tensors it takes. A test that names only the backend gets the first."""
    torch_name: str = ""
    """What ``init_process_group`` is given, where that is not `name`."""
    load: Callable[[], object] | None = None
    """Registers it with torch. Called once in a process, after the device's own `load`."""
    probe: Callable[[], str | None] | None = None
    """Why it cannot run here, or None. By default, `load` is called and torch is asked."""
    describe: Callable[[], str] | None = None
    """A few words on which implementation this is, for ``everyrank doctor`` and conformance tables."""
    environment: Callable[[], AbstractContextManager[Mapping[str, str]]] | None = None
    """Entered in the supervising process for the life of a world. Yields variables for its ranks."""
    launcher: str | None = None
    """The program that must start the ranks: ``mpirun``, or None."""
    binds_device: bool = False
    """Whether ``init_process_group`` is given the rank's device as ``device_id``."""
    shares_devices: bool = True
    """Whether two ranks may use one device."""
    ops: Collection[str] | Callable[[str], Collection[str] | None] | None = None
    """The ``torch.distributed`` functions that work, or a function from a device type to them.

    None says nothing, so that ``ranks_need`` skips nothing.
    """
    dtypes: Collection[str] | Callable[[str], Collection[str] | None] | None = None
    """The dtypes that it can move and reduce, by name (``"bfloat16"``), in the same forms as `ops`."""

    def __post_init__(self) -> None:
        for field in ("devices", "ops", "dtypes"):
            _refuse_bare_string(self, field)
        if not self.devices:
            raise UsageError(f"Backend {self.name!r} names no device. Give it one, as in devices=('cpu',).")
        if self.launcher not in (None, "mpirun"):
            raise UsageError(f"Backend {self.name!r} has launcher={self.launcher!r}. Use 'mpirun' or None.")
        if not self.torch_name:
            object.__setattr__(self, "torch_name", self.name)


def _refuse_bare_string(row: Device | Backend, field: str) -> None:
    if isinstance(value := getattr(row, field), str):
        raise UsageError(
            f"{type(row).__name__} {row.name!r} has one string for `{field}`. Write {field}=({value!r},)."
        )
