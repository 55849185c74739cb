"""Makes a fork server ready to fork."""

from __future__ import annotations

import ctypes
import gc
import locale
import logging
import os
import random
import signal
import socket
import sys
import warnings
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import accumulate
from pathlib import Path

from everyrank._core.compat import name_lookups, torch_compiler
from everyrank._core.system import frames, hidden_modules
from everyrank._core.system.environment_reads import file_of, is_projects, namespace, unwatched_copy
from everyrank._core.system.import_log import Step
from everyrank._launch.launchers.forkserver import conditions
from everyrank._launch.launchers.forkserver.borrowings import TORCH_SETTINGS
from everyrank._launch.launchers.forkserver.hazards import Hazard, HazardDetector
from everyrank._launch.launchers.forkserver.observer import ImportObserver
from everyrank._rank import platform
from everyrank._rank.worker import process_state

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
_DRAWS_IDLY = "rich.style"
_DRAWS_FROM_TORCH = "uses torch's random generator"

_OMP_PAUSE_SOFT = 1


def warm(
    hidden: Iterable[str],
    visible: Iterable[str],
    allowed_readers: Sequence[str] | None,
    sources: Iterable[str] = (),
    *,
    required: Iterable[str] = (),
) -> list[Hazard]:
    """Imports what a server begins with, and returns what that did which makes forking wrong.

    Of the hidden modules, only the `required` need exist. `sources` are the files of the tests.
    """
    # Makes `torch.cuda.is_available()` leave the driver alone. Ranks get an environment of their own.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    with closing(HazardDetector()) as detector, _without_collector():
        _import_quietly(visible)
        _install_tap()
        with ImportObserver().hiding():
            for name in required:
                import_module(name)
            _install_tap()
            for name in hidden:
                _try_import(name)
            if torch_compiler.wanted(sources):
                torch_compiler.warm()
            torch_compiler.clear_trace_rules()
            return detector.hazards(allowed_readers) + stop_openmp()


def warm_for_ranks(
    hidden: Iterable[str], named: Iterable[str], allowed_readers: Sequence[str] | None, sources: Iterable[str]
) -> list[Hazard]:
    """Our own ranks begin with torch and the tap however they are started, and with `ranks_preload`."""
    return warm(hidden, (*_ALWAYS, *named), allowed_readers, sources)


def _import_quietly(names: Iterable[str]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        filters = list(warnings.filters)
        for name in names:
            import_module(name)
        added = [entry for entry in warnings.filters if entry not in filters]
    warnings.filters[:0] = added  # type: ignore[index]


def _install_tap() -> None:
    if "torch" in sys.modules:
        import_module("everyrank._rank.tap").install()
        name_lookups.stop()
        # Each rank would otherwise search the import path for torch and pytest.
        frames.is_users_file(os.__file__)
    if platform.virtual_gpus.installed():
        import_module("everyrank._rank.tap.gpu_events")
        # Each rank would otherwise read every installed package's metadata for these.
        platform.device_of("cuda")
        platform.backend_of("nccl")


def _try_import(name: str) -> None:
    """The process that needs it will try again, and report why it fails."""
    if name not in hidden_modules.bundles:
        with suppress(Exception):
            import_module(name)


@contextmanager
def _without_collector() -> Iterator[None]:
    """Imports make no garbage worth looking for, and looking takes a fifth of their time."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def without(refused: Container[str], steps: Iterable[Step]) -> list[Step]:
    """Leaves out the `refused` modules, and what is inside those."""
    lineages = ((step, accumulate(step.name.split("."), "{}.{}".format)) for step in steps)
    return [step for step, lineage in lineages if not any(name in refused for name in lineage)]


def hold(
    steps: Sequence[Step], refused: Mapping[str, str], environment: Mapping[str, str] | None = None
) -> list[Hazard]:
    """Makes the imports that a process has logged, and hides them. A hazard's `path` names the step to blame.

    With the `environment` of the next process, it refuses an import that read another value in
    the last. Otherwise each step has the variables that it had, and only the rank must not be read.
    """
    steps = [
        step for step in steps if step.name not in hidden_modules.bundles and step.name not in sys.modules
    ]
    if not steps:
        return []
    observer, hazards = ImportObserver(read_only=True), []
    with closing(HazardDetector()) as detector, _without_collector(), observer.hiding(environment):
        given: Mapping[str, str] = unwatched_copy()
        _try_import(_DRAWS_IDLY)
        process_state.unseed_generators()
        for step in steps:
            # Only the difference, since what one import has set stays for the next.
            process_state.change_environment(given, given := environment or step.environment)
            if hidden_modules.holds("torch"):
                # It sets its number of threads, for which the step is not to blame.
                import_module("torch")
            sys.path[:], sys.argv[:] = step.path, step.argv
            if hazard := _take(step, observer):
                hazards.append(hazard._replace(path=step.name))
            detector.look(step.name)
        hazards += detector.hazards(() if environment is None else None) + stop_openmp()
    return _with_dependents(hazards, steps, refused)


def _with_dependents(
    hazards: list[Hazard], steps: Sequence[Step], refused: Mapping[str, str]
) -> list[Hazard]:
    """A step that needs a spoiled module would spoil the next attempt. The rest of what it needs is sound."""
    bundles = hidden_modules.bundles
    reasons = {**refused, **{hazard.module or hazard.path or "": hazard.reason for hazard in hazards}}
    spoiled = {bundles[name]: reason for name, reason in reasons.items() if name in bundles}
    blamed = {hazard.path: hazard for hazard in hazards}
    for step in (step for step in steps if step.name in bundles):
        needed = sorted(hidden_modules.with_needs(bundles[step.name]), key=lambda bundle: bundle.order)
        for bundle in needed:
            if causes := bundle.needs & spoiled.keys():
                spoiled.setdefault(bundle, spoiled[causes.pop()])
        if reason := spoiled.get(bundles[step.name]):
            wanted = {
                other for bundle in needed if bundle in spoiled for other in bundle.needs
            } - spoiled.keys()
            sound = tuple(bundle.name for bundle in needed if bundle in wanted and bundle.modules)
            blamed[step.name] = blamed.get(step.name, Hazard(reason, "read", step.name))._replace(
                instead=sound
            )
    return list(blamed.values())


def replan(steps: Sequence[Step], hazards: Sequence[Hazard]) -> tuple[list[Step], dict[str, Hazard]]:
    """The steps for the next attempt, and those that are refused."""
    blamed = {step.name: one for step in steps for one in hazards if one.path in (step.name, None)}
    names = ((step, blamed[step.name].instead if step.name in blamed else [step.name]) for step in steps)
    return [replace(step, name=name) for step, some in names for name in some], blamed


def _take(step: Step, observer: ImportObserver) -> Hazard | None:
    """Refuses an import that does what each process must do itself, or that went otherwise in the process."""
    known, settings = len(observer.finished), _settings()
    with suppress(Exception):
        import_module(step.name)
    if observer.take_back_writes():
        return Hazard(f"{step.name} writes a file as it is imported")
    if step.name not in sys.modules and step.name not in LAZY:
        return Hazard(f"{step.name} cannot be imported by itself")
    for seen in observer.finished[known:]:
        file = file_of(sys.modules.get(seen.name))
        # torch writes a module into a folder that it adds to the path.
        if file and is_projects(file) and os.path.dirname(file) not in set(sys.path) - set(step.path):
            return Hazard(
                f"{step.name} imports {seen.name}, which is not an installed library", module=seen.name
            )
        if reason := seen.objection(step):
            return Hazard(reason, "read", module=seen.name)
    now = _settings()
    # A fork can repeat the seeding of torch.
    if now.get("seed") != settings.get("seed"):
        settings = {key: value for key, value in settings.items() if key not in ("seed", _DRAWS_FROM_TORCH)}
    deeds = (deed for deed, value in settings.items() if now[deed] != value)
    return next((Hazard(f"{step.name} {deed} as it is imported") for deed in deeds), None)


def _settings() -> dict[str, object]:
    """What an import may change in the whole process, by the words for that."""
    umask = os.umask(0o077)
    os.umask(umask)
    context = namespace(hidden_modules.peek("multiprocessing.context")).get("_default_context")
    found: dict[str, object] = {
        "uses a random generator": random.getstate(),
        "sets a signal's handler": list(map(signal.getsignal, signal.valid_signals())),
        "configures logging": (logging.root.level, list(logging.root.handlers), logging.root.manager.disable),
        "changes the working directory": os.readlink("/proc/self/cwd"),
        "changes the process's limits": (Path("/proc/self/limits").read_text(), umask),
        "changes Python's settings": (
            *(sys.getrecursionlimit(), locale.setlocale(locale.LC_ALL), socket.getdefaulttimeout()),
            context and context.get_start_method(allow_none=True),
        ),
        # Forks would share its position, or its other end.
        "leaves a file or a socket open": _open_files(),
    }
    if numpy := hidden_modules.peek("numpy"):
        found["changes numpy's settings"] = numpy.geterr(), numpy.get_printoptions()
    if numpy := hidden_modules.peek("numpy.random"):
        _, key, position, *_ = numpy.get_state()
        found["uses numpy's random generator"] = bytes(key), position
    if torch := hidden_modules.peek("torch"):
        found["seed"] = torch.initial_seed()
        found[_DRAWS_FROM_TORCH] = torch.get_rng_state().tolist()
        found["changes torch's settings"] = [getattr(torch, name)() for name in TORCH_SETTINGS]
    return found


def _open_files() -> set[str]:
    links = (conditions.answer(os.readlink, entry.path) for entry in os.scandir("/proc/self/fd"))
    return {link for link in links if isinstance(link, str) and not link.startswith(("/dev/", "/proc/"))}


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
        return warm_for_ranks((*LAZY, *self.frameworks), self.extra, self.allowed, self.sources)
