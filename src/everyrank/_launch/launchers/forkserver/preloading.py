"""Makes a fork server ready to fork."""

from __future__ import annotations

import ctypes
import gc
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from itertools import chain

from everyrank._core.compat import torch_compiler
from everyrank._core.system.environment_reads import file_of
from everyrank._launch.launchers.forkserver.hazards import Hazard, HazardDetector
from everyrank._rank import platform
from everyrank._rank.worker.process_state import ImportEffects

_ALWAYS = (
    "torch",
    "torch.distributed",
    "everyrank._rank.worker.lifecycle",
    "everyrank._rank.worker.rendezvous",
    "pdb",
)

# What torch imports only when DDP, an optimizer or a DTensor is first built: seconds in every fresh rank.
LAZY = (
    "numpy.random",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "torch.distributed.tensor.parallel",
    "torch.profiler._cupti_monitor",
    "everyrank._rank.worker.snapshot",
)

# A fork server that has not imported the tests loads these if its caller has.
_FRAMEWORKS = (
    "accelerate",
    "lightning",
    "pandas",
    "pytest",
    "pytorch_lightning",
    "torchmetrics",
    "transformers",
)

# It draws from `random`, which would keep libraries that use it, such as Lightning, from being preloaded.
_DRAW_ON_IMPORT = ("rich.style",)

_OMP_PAUSE_SOFT = 1


def warm(load: Callable[[], object], allowed_readers: Sequence[str] | None) -> list[Hazard]:
    """Calls `load`, and returns what it did that makes forking wrong."""
    # Makes `torch.cuda.is_available()` leave the driver alone. Ranks get an environment of their own.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    hazard_detector = HazardDetector()
    try:
        load()
    finally:
        hazard_detector.close()
    return hazard_detector.hazards(allowed_readers) + stop_openmp()


def preload(optional: Iterable[str], required: Iterable[str] = (), sources: Iterable[str] = ()) -> None:
    """`sources` are the files whose tests the server will serve."""
    # Imports make no garbage worth looking for, and looking takes a fifth of their time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            filters = list(warnings.filters)
            for name in (*_ALWAYS, *required):
                import_module(name)
            for name in chain(_DRAW_ON_IMPORT, optional):
                with suppress(Exception):
                    import_module(name)
            if torch_compiler.wanted(sources):
                torch_compiler.warm()
            torch_compiler.clear_trace_rules()
            added = [entry for entry in warnings.filters if entry not in filters]
        warnings.filters[:0] = added  # type: ignore[index]
        import_module("everyrank._rank.tap").install()
        if platform.virtual_gpus.installed():
            import_module("everyrank._rank.tap.gpu_events")
            # Each rank would otherwise read every installed package's metadata for these.
            platform.device_of("cuda")
            platform.backend_of("nccl")
    finally:
        if collecting:
            gc.enable()


def preload_checked(
    steps: Sequence[str], *, allowed_readers: Sequence[str] | None, may_seed: bool
) -> tuple[list[Hazard], ImportEffects]:
    """Imports libraries that nobody has named, and refuses one that does what each process must do itself."""
    import torch

    hazards: list[Hazard] = []
    environment: dict[str, str] = {}
    path, seed = list(sys.path), torch.default_generator.seed()

    def load() -> None:
        environment.update(os.environ)
        preload(_checked_steps(steps, hazards, may_seed))

    hazards += warm(load, allowed_readers)
    return hazards, ImportEffects(
        dict(os.environ.items() - environment.items()),
        [folder for folder in sys.path if folder not in path],
        torch.initial_seed() != seed,
    )


def _checked_steps(steps: Sequence[str], hazards: list[Hazard], may_seed: bool) -> Iterator[str]:
    """Yields each module to import, and looks at what that did."""
    import torch

    planned, seed = set(steps), torch.initial_seed()
    for step in (step for step in steps if step not in sys.modules):
        modules, drawn, drawn_by_torch = set(sys.modules), _generators(), torch.get_rng_state()
        yield step
        new = [name for name in sys.modules.keys() - modules if file_of(sys.modules[name])]
        # By file, because a module may be there under a second name.
        files = {file_of(sys.modules.get(name)) for name in planned | modules} if new else set()
        excused = may_seed and torch.initial_seed() != seed
        if step not in sys.modules:
            why = "cannot be imported by itself"
        elif any(file_of(sys.modules[name]) not in files for name in new):
            why = "imports modules that cannot be preloaded"
        elif _generators() != drawn or not (excused or torch.get_rng_state().equal(drawn_by_torch)):
            why = "uses a random generator as it is imported"
        else:
            continue
        hazards.append(Hazard(f"{step} {why}", module=step))
        return


def _generators() -> object:
    numpy = sys.modules.get("numpy.random")
    _, key, position, *_ = numpy.get_state() if numpy else (None, b"", 0)
    return random.getstate(), bytes(key), position


def stop_openmp() -> list[Hazard]:
    """Ends OpenMP's threads, for which a forked child would wait for ever. They come back when needed."""
    with open("/proc/self/maps") as maps:
        paths = {line.split(maxsplit=5)[-1].strip() for line in maps if "libgomp" in line}
    hazards = []
    for path in paths:
        try:
            ctypes.CDLL(path).omp_pause_resource_all(_OMP_PAUSE_SOFT)
        except (AttributeError, OSError):
            # Ranks that keep to one thread never touch the pool.
            if os.environ.get("OMP_NUM_THREADS", "1") != "1":
                hazards.append(
                    Hazard(f"OMP_NUM_THREADS is set, and {os.path.basename(path)} cannot be paused")
                )
    return hazards


@dataclass(frozen=True)
class Libraries:
    """The warm-up of a fork server that holds no code of the user's: its ranks import that themselves."""

    frameworks: tuple[str, ...]
    extra: tuple[str, ...] = ()
    allowed: Sequence[str] | None = ()
    sources: tuple[str, ...] = ()

    @classmethod
    def like_this_process(cls, extra: Iterable[str] = (), allowed: Sequence[str] | None = ()) -> Libraries:
        loaded = (name for name in list(sys.modules) if name.partition(".")[0] in _FRAMEWORKS)
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        return cls(tuple(loaded), tuple(extra), allowed, (script,) if script else ())

    def __call__(self) -> list[Hazard]:
        return warm(lambda: preload((*LAZY, *self.frameworks), self.extra, self.sources), self.allowed)
