"""What one import was seen to depend on and to do, and how a fork checks the one and repeats the other."""

from __future__ import annotations

import logging
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType
from typing import Any

from everyrank._core.model.variables import RANK_VARIABLES
from everyrank._core.system import hidden_modules
from everyrank._core.system.environment_reads import namespace
from everyrank._core.system.hidden_modules import Condition, Situation, Stale
from everyrank._core.system.import_log import Step
from everyrank._launch.launchers.forkserver import borrowings, conditions
from everyrank._rank.worker import process_state


class Observation:
    def __init__(self, name: str, environment: dict[str, str], outer: Observation | None) -> None:
        """`environment` is from before the outermost import, since libraries set variables for each other."""
        self.name = name
        self.needs = {name.rpartition(".")[0]}
        self.effects: list[Callable[[], object]] = []
        self.trusted = name.partition(".")[0] in ("torch", "everyrank")
        """What it does with files, and at exit, concerns no test."""
        self.for_torch: bool = self.trusted or (outer is not None and outer.for_torch)
        """Nearly every test needs it, so a look for patches would slow them all."""
        self.taken: borrowings.Taken = {}
        self.standard = name.partition(".")[0] in sys.stdlib_module_names
        self.codes: set[CodeType] = set()
        """Its own, and that of the functions which it called and which import."""
        self.variables: dict[str, set[str | None]] = defaultdict(set)
        """Those that it read, each with the values that make no difference."""
        self.copiers: set[str] = set()
        """The files whose code took a copy of the environment."""
        self.found: dict[str, str | None] = {}
        self.looks: set[tuple[Callable[[str], object], str]] = set()
        self.questions: set[tuple[Any, ...]] = set()
        """Further conditions, each with its own arguments."""
        self.levels: dict[logging.Logger, int] = {}
        self.handlers: list[logging.Handler] = []
        self._borrowings: list[Condition] = []
        self._environment = environment
        self._stored = _stored_environment()
        self.path, self._filters, self._seed = tuple(sys.path), list(warnings.filters), _seed()
        self.lenders: dict[str, str] = outer.lenders if outer else {}
        if outer and self.path != outer.path:
            self.lenders = dict.fromkeys(set(self.path) - set(outer.path), outer.name) | self.lenders

    def note_read(self, name: str) -> None:
        self.variables[name] |= {self._environment.get(name), _variable(name)}

    def finish(self, claimed: set[object]) -> None:
        """`claimed` has the effects of the imports that have finished, such as those inside this one."""
        name = self.name
        for effect in self._changes():
            if effect not in claimed:
                claimed.add(effect)
                self.effects.append(partial(effect[0], *effect[1:]))
        self.effects += (partial(_set_level, *one) for one in self.levels.items())
        self.effects += self._kept_streams()
        if not (self.for_torch or self.standard):
            self.taken = borrowings.attributes(self.codes, self.needs)
            self._borrowings = list(borrowings.questions(name, self.codes, self.needs))
        unread = set(conditions.IMMATERIAL)
        if self.copiers and (present := set(map(os.fsdecode, self._stored))) <= self.variables.keys():
            unread |= present
        if self.trusted:
            # A lease narrows these for each world, and torch reads them again as it starts a device.
            unread.update(
                key for key in self.variables if key.endswith(("_VISIBLE_DEVICES", "_AFFINITY_MASK"))
            )
        if name in process_state.REPAIRED_READERS:
            unread |= RANK_VARIABLES
        # A program that has imported it too passes on what it has set.
        self.variables = {
            key: alike | {_variable(key)} for key, alike in self.variables.items() if key not in unread
        }

    def objection(self, step: Step) -> str | None:
        """Why the import went otherwise in the process that logged `step`."""
        asked = {condition for condition, *_ in self.questions}
        if step.in_group and conditions.no_group in asked:
            return conditions.LOOKS_AT_GROUP.format(self.name)
        nearby = conditions.directory in asked or not all(os.path.isabs(path) for _, path in self.looks)
        if nearby and step.directory != os.readlink("/proc/self/cwd"):
            return f"{self.name} looks at the working directory as it is imported"
        then = Situation(environment=step.environment)
        return next(filter(None, (condition(then) for condition in self._about_variables())), None)

    def _about_variables(self) -> Iterator[Condition]:
        if self.variables:
            others = {name: alike for name, alike in self.variables.items() if alike != {None}}
            yield partial(conditions.variables, self.name, self.variables.keys() - others.keys(), others)
        if self.copiers:
            yield partial(conditions.copied_variables, self.name, self.copiers, self._environment)

    def conditions(self) -> Iterator[Condition]:
        """Asked for when all imports are over, so that their temporary files have gone."""
        name = self.name
        yield from self._about_variables()
        yield from self._borrowings
        if name in conditions.NATIVE:
            yield partial(conditions.native_variables, name, self._environment)
        if self.found:
            yield partial(conditions.places, dict(self.found), self.path, self.lenders)
        for ask, path in self.looks:
            yield partial(conditions.file, name, ask, path, conditions.answer(ask, path))
        for condition, *arguments in self.questions:
            yield partial(condition, name, *arguments)

    def _changes(self) -> Iterator[tuple[Any, ...]]:
        """Each is a function and its arguments."""
        if (stored := _stored_environment()) != self._stored:
            for key, value in stored.items() - self._stored.items():
                yield _set_variable, os.fsdecode(key), os.fsdecode(value)
        if tuple(sys.path) != self.path:
            yield from ((_add_folder, one, one == sys.path[0]) for one in sys.path if one not in self.path)
        if warnings.filters != self._filters:
            yield from ((_add_filter, *one) for one in warnings.filters[::-1] if one not in self._filters)
        if self._seed not in (None, _seed()):
            yield _set_generator, tuple(sys.modules["torch"].get_rng_state().tolist())
        if self.name == "torch" and "torch" in sys.modules:
            yield (
                _set_threads,
                self._environment.get("OMP_NUM_THREADS"),
                sys.modules["torch"].get_num_threads(),
            )
        if self.name in process_state.REPAIRED_READERS:
            self.effects.append(process_state.repair_frameworks)

    def _kept_streams(self) -> Iterator[Callable[[], object]]:
        """A program may have replaced sys.stdout or sys.stderr by the time that it imports."""
        owners = [] if self.trusted else [sys.modules.get(self.name)]
        for names in map(namespace, [*owners, *self.handlers]):
            for name, value in names.items():
                if value is sys.stdout or value is sys.stderr:
                    yield partial(_keep_stream, names, name, "stdout" if value is sys.stdout else "stderr")

    def printed(self, stream: str, text: str) -> None:
        self.effects.append(lambda: getattr(sys, stream).write(text))

    def warned(self, warning: warnings.WarningMessage) -> None:
        self.effects.append(partial(_warn, self.name, warning))


def _stored_environment() -> dict[bytes, bytes]:
    return dict(vars(os.environ)["_data"])


def _variable(name: str) -> str | None:
    value = vars(os.environ)["_data"].get(os.fsencode(name))
    return None if value is None else os.fsdecode(value)


def _seed() -> int | None:
    generator = vars(sys.modules.get("torch", sys)).get("default_generator")
    return generator and generator.initial_seed()


def _set_variable(name: str, value: str) -> None:
    if name not in conditions.IMMATERIAL or name not in os.environ:
        os.environ[name] = value


def _set_level(logger: logging.Logger, level: int) -> None:
    # Each call empties the caches of all loggers.
    if logger.level != level:
        logger.setLevel(level)


def _keep_stream(names: dict[str, object], name: str, stream: str) -> None:
    names[name] = getattr(sys, stream)


def _add_folder(folder: str, first: bool) -> None:
    if folder not in sys.path:
        sys.path.insert(0 if first else len(sys.path), folder)


def _add_filter(action: Any, message: Any, category: type[Warning], module: Any, line: int) -> None:
    message, module = (getattr(pattern, "pattern", pattern) or "" for pattern in (message, module))
    warnings.filterwarnings(action, message, category, module, line)


def _set_generator(state: tuple[int, ...]) -> None:
    torch = sys.modules["torch"]
    torch.set_rng_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))


def _set_threads(then: str | None, count: int) -> None:
    if os.environ.get("OMP_NUM_THREADS") != then:
        process_state.set_threads()
    elif (torch := sys.modules["torch"]).get_num_threads() != count:
        # A layer in between has had another number.
        torch.set_num_threads(count)


def _warn(module: str, warning: warnings.WarningMessage) -> None:
    try:
        warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno, module)
    except warning.category:
        hidden_modules.on_stale(Stale(module, f"{module} warns as it is imported, and that is made an error"))
