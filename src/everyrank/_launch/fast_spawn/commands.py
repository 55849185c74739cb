"""The command of a new interpreter: whether it is a launcher or a rank, and whether a fork can run it."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from everyrank._core.model.variables import RANK_VARIABLES
from everyrank._core.system.import_log import Step, opening_imports
from everyrank._launch.fast_spawn import proxy

_LAUNCHERS = frozenset(
    (
        *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
        *("accelerate-launch", "accelerate.commands.launch"),
    )
)
_LAUNCHERS_WITH_SUBCOMMANDS = ("accelerate", "accelerate.commands.accelerate_cli")
_PYTEST = ("pytest", "pytest.__main__", "py.test")

_LIGHTNING = re.compile(r"^(?:from|import) +(?:lightning|lightning_fabric|pytorch_lightning)\b", re.MULTILINE)


def names_launcher(words: Iterable[str]) -> bool:
    names = [os.path.basename(word) for word in words]
    with_subcommand = "launch" in names and any(name in _LAUNCHERS_WITH_SUBCOMMANDS for name in names)
    return with_subcommand or not _LAUNCHERS.isdisjoint(names)


def rank_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Empty unless the environment gives a rank."""
    if "RANK" not in environment and "LOCAL_RANK" not in environment:
        return {}
    return {name: environment[name] for name in RANK_VARIABLES if name in environment}


@dataclass(frozen=True)
class PythonCommand:
    """``python SCRIPT ...`` or ``python -m MODULE ...``, as `proxy` describes it."""

    argv: list[str]
    original_argv: list[str]
    executable: str
    path: list[str]
    """Python has not yet put the script's folder in front."""
    directory: str
    environment: dict[str, str]
    unbuffered: bool
    interpreter: dict[str, object]
    parent: int
    leads_group: bool
    inherits_files: bool

    @property
    def module(self) -> str | None:
        if self.argv[0] != "-m":
            return None
        # The name may be joined to the options, as in -umtorch.distributed.run.
        return re.sub(r"^-[a-zA-Z]*?m", "", self.original_argv[-len(self.argv)])

    @property
    def script(self) -> str:
        return os.path.join(self.directory, self.argv[0])

    @property
    def name(self) -> str:
        return self.module or os.path.basename(self.argv[0])

    @property
    def import_path(self) -> list[str]:
        if getattr(sys.flags, "safe_path", False):
            return self.path
        return [self.directory if self.module else os.path.dirname(os.path.realpath(self.script)), *self.path]

    @property
    def identity(self) -> Hashable:
        """The program that it runs."""
        return self.source or (self.module, self.directory)

    @cached_property
    def source(self) -> str:
        """Empty for a module, and for a script that is not a plain file."""
        if self.module or not os.path.isfile(self.script) or self.script.startswith(("/dev/", "/proc/")):
            return ""
        with open(self.script, encoding="latin-1") as file:
            return file.read()

    @property
    def is_launcher(self) -> bool:
        subcommand = self.argv[1:2] if self.name in _LAUNCHERS_WITH_SUBCOMMANDS else []
        return names_launcher([self.name, *subcommand])

    @property
    def kind(self) -> Hashable:
        """Commands of one kind are likely to import the same libraries. One may keep the rank that it saw."""
        return self.module, self.environment.get("RANK"), self.environment.get("LOCAL_RANK")

    def opening(self, environment: dict[str, str]) -> tuple[Step, ...]:
        path = self.import_path
        names = opening_imports(self.source.encode("latin-1"), path)
        return tuple(Step(name, environment, path, self.directory, self.argv, False) for name in names)

    def is_worth_forking(self, parent: PythonCommand | None) -> bool:
        """Whether it is a launcher or a rank. `parent` is the command that started it, if that was forked."""
        if self.is_launcher or (parent and parent.is_launcher) or _LIGHTNING.search(self.source):
            return True
        # What a rank starts in its turn inherits the rank's variables.
        inherited = rank_variables(parent.environment if parent else os.environ)
        return rank_variables(self.environment) not in ({}, inherited)

    def obstacle(self) -> str | None:
        """Why no fork can run it."""
        if self.interpreter["interpreter"] != proxy.interpreter()["interpreter"]:
            return "it runs in another Python"
        if self.inherits_files:
            return "it inherits other open files than the three standard ones"
        if self.name in _PYTEST:
            return "pytest has to import its plugins itself"
        if not self.module and (not self.source or "\0" in self.source):
            return "it is not a file of Python source"
        return None
