"""Every option, once. The marker, `run()`, pytest's flags and keys, the commands and the manual read this."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from enum import Flag, auto
from typing import Any, NamedTuple

from everyrank._core.model import option_kinds as kinds
from everyrank._core.model.cards import CARDS
from everyrank._core.model.engines import ENGINES
from everyrank._core.model.errors import UsageError
from everyrank._core.model.names import unknown


class At(Flag):
    """The places where an option can be given."""

    MARKER = auto()
    CALL = auto()
    """A keyword of `run()` and its kin."""
    FLAG = auto()
    KEY = auto()
    RUN = auto()
    COMPARE = auto()
    RESUME = auto()
    FIT = auto()
    EXEC = auto()
    CONFORM = auto()
    DOCTOR = auto()

    PYTEST = FLAG | KEY
    TESTS = MARKER | CALL | KEY
    SCRIPTS = RUN | COMPARE | RESUME | FIT
    """The commands that start a script's ranks themselves."""
    COMMANDS = SCRIPTS | EXEC
    EVERYWHERE = TESTS | FLAG | COMMANDS


class Option(NamedTuple):
    """A keyword fills the field of its name in `WorldSpec`, or of its last word in `VirtualHardware`."""

    name: str
    kind: kinds.Kind
    at: At
    help: str
    default: object = None
    other_defaults: Mapping[At, object] = {}
    whole_process: bool = False
    """Under pytest it concerns the process as a whole, and so is no sign that ranks will be needed."""

    @property
    def flag(self) -> str:
        """As a command spells it."""
        return f"--{self.name.replace('_', '-')}"

    @property
    def pytest_flag(self) -> str:
        return f"--ranks-{self.name.replace('_', '-')}"

    @property
    def key(self) -> str:
        return f"ranks_{self.name}"

    def default_at(self, place: At) -> Any:
        return next((value for at, value in self.other_defaults.items() if place in at), self.default)

    def shown_default(self, place: At) -> str:
        default = self.default_at(place)
        if default is None or self.kind is kinds.SWITCH:
            return ""
        return "none" if default == math.inf else str(default)

    def argument(self, place: At) -> dict[str, Any]:
        """Its keywords for `argparse`. What was not given is None, whatever the default."""
        shown = self.shown_default(place)
        common = {"default": None, "help": f"{self.help} ({shown})" if shown else self.help}
        if self.kind.written is bool:
            return {**common, "action": "store_true"}
        if self.kind.written is list:
            return {**common, "action": "append", "metavar": self.kind.placeholder}
        return {**common, "type": self.kind.written, "metavar": self.kind.placeholder}


_TABLE = (
    # The world.
    Option(
        "sizes",
        kinds.SIZES,
        At.KEY,
        "the sizes of a `ranks` marker that names none; `all` is a rank for each device, and at least 2",
        default=2,
    ),
    Option(
        "device",
        kinds.NAMES,
        At.TESTS | At.FLAG | At.SCRIPTS | At.CONFORM,
        "what each rank is given; `auto` is the accelerator (for a script, if it has enough), else the CPU",
        default="cpu",
        other_defaults={At.SCRIPTS: "auto"},
    ),
    Option(
        "backend",
        kinds.NAMES,
        At.TESTS | At.FLAG | At.CONFORM,
        "the backend, if not the device's own; named alone, it implies its device",
    ),
    Option(
        "engine",
        kinds.one_of("engine", ENGINES),
        At.TESTS | At.FLAG | At.SCRIPTS | At.CONFORM,
        f"where ranks live: {', '.join(ENGINES)} (scripts: fork, spawn); by default fork, where that is safe",
    ),
    Option(
        "timeout",
        kinds.SECONDS,
        At.EVERYWHERE | At.CONFORM | At.DOCTOR,
        "the time limit of each test, run or case",
        default=300,
        other_defaults={At.COMMANDS: math.inf, At.CONFORM: 20, At.DOCTOR: 120},
    ),
    Option("init", kinds.SWITCH, At.TESTS, "false leaves init_process_group to the test", default=True),
    Option("env", kinds.VARIABLES, At.TESTS, "variables for the ranks, set before the group is made"),
    Option(
        "nodes",
        kinds.COUNT,
        At.TESTS | At.SCRIPTS,
        "number the local ranks as if on this many machines",
        default=1,
    ),
    Option("share_devices", kinds.SWITCH, At.TESTS | At.CONFORM, "let several ranks use one device", False),
    Option("faults", kinds.FAULTS, At.MARKER | At.CALL, "failures to inject into the ranks"),
    # Checking.
    Option(
        "check",
        kinds.one_of("level of checking", ("off", "default", "strict", "all"), "LEVEL"),
        At.EVERYWHERE,
        "what fails a run: off, default (errors), strict (warnings too) or all (advice too)",
        default="default",
    ),
    Option(
        "ignore",
        kinds.FINDING_CODES,
        At.TESTS | At.COMMANDS,
        "findings to leave out, by their codes; `advice` is all advice",
    ),
    Option(
        "require",
        kinds.SWITCH,
        At.CALL | At.PYTEST | At.SCRIPTS,
        "fail what would skip for a missing device or backend, or on some ranks only, "
        "or whose collectives could not be checked",
        default=False,
    ),
    Option(
        "trace",
        kinds.FOLDER,
        At.CALL | At.PYTEST | At.COMMANDS,
        "write each run's collectives there as a Chrome trace, and a page for each failure",
    ),
    # Randomness.
    Option(
        "seed",
        kinds.NUMBER,
        At.CALL | At.PYTEST | At.SCRIPTS,
        "what the ranks' random seeds derive from; `everyrank run` draws a new one",
        default=0,
        other_defaults={At.RUN: None},
    ),
    Option("same_seed", kinds.SWITCH, At.TESTS, "seed all ranks alike", default=False),
    Option(
        "hash_seeds",
        kinds.COUNT,
        At.CALL | At.PYTEST | At.SCRIPTS,
        "how many string-hash seeds the ranks have among them",
        default=1,
    ),
    Option(
        "explore",
        kinds.NUMBER,
        At.PYTEST,
        "run each test under N schedules, which hold different ranks back, to find races",
    ),
    Option(
        "schedule",
        kinds.COUNT,
        At.CALL | At.PYTEST,
        "run under schedule N alone, to repeat what exploring found",
    ),
    # Virtual GPUs.
    Option(
        "virtual_gpus",
        kinds.GPU_COUNT,
        At.EVERYWHERE,
        "give each node N CUDA devices, served by the CPU, in place of any real ones",
        whole_process=True,
    ),
    Option(
        "virtual_gpu_memory",
        kinds.BYTES,
        At.EVERYWHERE,
        "the memory of each virtual GPU, such as 2GiB or 500MB, if not its model's",
        whole_process=True,
    ),
    Option(
        "virtual_gpu_model",
        kinds.one_of("model of GPU", CARDS),
        At.EVERYWHERE,
        f"the card that a virtual GPU stands for: {', '.join(CARDS)}",
        default="a100",
        whole_process=True,
    ),
    Option(
        "virtual_gpu_compiler",
        kinds.one_of("compiler", ("aot_eager", "inductor")),
        At.EVERYWHERE,
        "what torch.compile uses on a virtual GPU: aot_eager, or the slower inductor",
        default="aot_eager",
        whole_process=True,
    ),
    # Shared GPUs.
    Option(
        "shared_gpus",
        kinds.GPU_COUNT,
        At.EVERYWHERE | At.CONFORM,
        "give each node N CUDA devices on one real card, with real NCCL between them",
        whole_process=True,
    ),
    # Forking.
    Option(
        "fast_spawn",
        kinds.SWITCH,
        At.PYTEST,
        "fork the processes that existing tests spawn from a fork server",
        whole_process=True,
    ),
    Option("preload", kinds.MODULES, At.KEY, "further modules for the fork server to import"),
    Option(
        "allow_import_reads",
        kinds.MODULES,
        At.KEY,
        "modules that may read RANK and the like as they are imported",
    ),
    # CI.
    Option(
        "shard",
        kinds.text("I/N"),
        At.FLAG,
        "run shard I of N (I from 1), balanced by recorded durations",
        whole_process=True,
    ),
    Option(
        "job",
        kinds.text("NAME"),
        At.FLAG,
        "run the tests that `everyrank ci plan` gives to this job",
        whole_process=True,
    ),
    Option("store_durations", kinds.SWITCH, At.FLAG, "record each test's duration", whole_process=True),
    Option(
        "durations",
        kinds.text("FILE"),
        At.KEY,
        "the file of recorded durations",
        default=".ranks-durations.json",
        whole_process=True,
    ),
    Option("debug", kinds.SWITCH, At.FLAG, "log what everyrank does to stderr", whole_process=True),
)
OPTIONS = {option.name: option for option in _TABLE}


def options_at(place: At) -> list[Option]:
    """Those that can be given there, or at any of several places."""
    return [option for option in _TABLE if option.at & place]


def default_of(name: str, place: At = At.CALL) -> Any:
    """As its check would return it."""
    option = OPTIONS[name]
    default = option.default_at(place)
    return None if default is None else option.kind.check(name, default)


def checked(sizes: Iterable[object], keywords: Mapping[str, object], place: At = At.MARKER) -> dict[str, Any]:
    """The choices that one marker or call makes. None is no choice; the sizes are under `sizes`."""
    choices: dict[str, Any] = {}
    for name, value in keywords.items():
        if name not in OPTIONS or place not in OPTIONS[name].at:
            sized = " The number of ranks needs no keyword: ranks(2)." if "size" in name else ""
            raise UsageError(unknown("keyword", name, (option.name for option in options_at(place))) + sized)
        if value is not None:
            choices[name] = OPTIONS[name].kind.check(name, value)
    if given := kinds.SIZES.check("sizes", sizes):
        choices["sizes"] = given
    return choices
