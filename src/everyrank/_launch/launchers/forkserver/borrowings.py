"""What an import took from other modules, which a program may have patched by the time that it asks.

Python tells nobody of an attribute's use, so these come from the names in the code that made the imports.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from types import CodeType, ModuleType

from everyrank._core.system import hidden_modules
from everyrank._core.system.environment_reads import namespace
from everyrank._core.system.hidden_modules import Bundle, Condition, Situation
from everyrank._launch.launchers.forkserver import conditions

_CONSTANTS = (bool, int, float, str, type(None))
# Python's other constants are caches, or differ between any two processes.
_STANDARD_CONSTANTS = ("platform", "name")
_IN_A_NEW_TENSOR = ("get_default_dtype", "get_default_device")
TORCH_SETTINGS = (
    *_IN_A_NEW_TENSOR,
    *("get_num_threads", "is_grad_enabled", "are_deterministic_algorithms_enabled"),
    "get_float32_matmul_precision",
)

Taken = dict[str, dict[str, object]]
"""Attributes, by their module and their name."""


def questions(module: str, codes: Collection[CodeType], imported: Collection[str]) -> Iterator[Condition]:
    """For an import that has just ended, whose `codes` have asked for the modules `imported`."""
    if sought := {name for code in codes for name in _sought(code)}.difference(imported):
        yield partial(_same_company, module, {name: name in sys.modules for name in sought})
    if torch := namespace(sys.modules.get("torch")):
        asked = {name for code in codes for name in code.co_names}.intersection(TORCH_SETTINGS)
        holders = tuple(filter(None, (torch.get("Tensor"), namespace(torch.get("nn")).get("Module"))))
        if any(issubclass(type(value), holders) for value in namespace(sys.modules.get(module)).values()):
            asked.update(_IN_A_NEW_TENSOR)
        if asked:
            yield partial(_same_settings, module, {name: torch[name]() for name in asked})


def attributes(codes: Collection[CodeType], imported: Iterable[str]) -> Taken:
    """What the names in `codes` can reach from the modules `imported`."""
    # Classes and functions, which the import may have called. Methods are left out for the time they take.
    inner = (one for code in codes for one in code.co_consts if type(one) is CodeType)
    names = {name for code in (*codes, *inner) for name in code.co_names}
    found: Taken = {}
    homes = [part for name in imported for part in (name, name.partition(".")[0]) if part in sys.modules]
    for home in homes:
        if home in found or home == "__main__":
            continue
        own, found[home] = namespace(sys.modules[home]), {}
        standard = home.partition(".")[0] in sys.stdlib_module_names
        for name in own.keys() & names:
            value = own[name]
            if issubclass(type(value), ModuleType):
                if (inner := namespace(value).get("__name__")) in sys.modules:
                    homes.append(inner)
            elif type(value) not in _CONSTANTS:
                if callable(value) and not name.startswith("__"):
                    found[home][name] = value
            elif name in _STANDARD_CONSTANTS if standard else not name.startswith("_"):
                found[home][name] = value
    return {home: values for home, values in found.items() if values}


def unpatched(bundle: Bundle, parts: Iterable[Taken]) -> Iterator[Condition]:
    """One condition for all of its modules, since a fork copies each page that it looks at."""
    taken: Taken = {}
    for part in parts:
        for home in part.keys() - bundle.modules.keys():
            taken.setdefault(home, {}).update(part[home])
    if taken:
        yield partial(_unpatched, bundle.name, taken)


def _unpatched(module: str, taken: Taken, now: Situation) -> str | None:
    for home in filter(now.had, taken):
        own = namespace(sys.modules.get(home))
        for name, then in taken[home].items():
            if (value := own.get(name, then)) is not then and _is_patch(then, value):
                return conditions.reason(module, f"{home}.{name}")
    return None


def _is_patch(then: object, now: object) -> bool:
    """Libraries replace each other's functions too, and fill in what they had left as None."""
    if type(now) in _CONSTANTS:
        return type(then) not in _CONSTANTS or (then is not None and then != now)
    return then is not None and hidden_modules.is_programs(now)


def _sought(code: CodeType) -> Iterator[str]:
    """The names in ``"torch" in sys.modules`` and ``sys.modules.get("torch")``."""
    words = [one.argval for one in dis.get_instructions(code)] if "modules" in code.co_names else []
    for at in (at for at, word in enumerate(words) if word == "modules" and words[at - 1] == "sys"):
        if (
            isinstance(name := words[at + 2 if words[at + 1] == "get" else at - 2], str)
            and name in code.co_consts
        ):
            yield name


def _same_company(module: str, present: dict[str, bool], now: Situation) -> str | None:
    for name, was in present.items():
        if was != now.had(name) and not (was and now.brings(name)):
            return f"{module} looks for {name} in sys.modules as it is imported"
    return None


def _same_settings(module: str, then: dict[str, object], _: Situation) -> str | None:
    torch = hidden_modules.peek("torch")
    wrong = (name for name, value in then.items() if getattr(torch, name)() != value)
    return next((conditions.reason(module, f"torch.{name}()") for name in wrong), None)
