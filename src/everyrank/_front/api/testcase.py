"""`everyrank.DistributedTestCase`. Under pytest the plugin runs it like a marked class."""

from __future__ import annotations

import unittest
from typing import Any

from everyrank._core.model import options
from everyrank._core.model.errors import UsageError
from everyrank._front.api import unittest_runner
from everyrank._rank.worker import world
from everyrank._rank.worker.world import World

__unittest = True


class DistributedTestCase(unittest.TestCase):
    """Each test, with its `setUp`, `tearDown` and `setUpClass`, runs on every rank.

    The three attributes take a value or a list. In a rank each holds the value of the world that is running.
    """

    world_size: Any = 2
    """The number of ranks, or ``"all"`` for one on each device."""
    backend: Any = None
    """The backend's name. None leaves it to the flags and the device."""
    device: Any = None
    """The device's name. None leaves it to the flags and the backend."""

    @property
    def world(self) -> World:
        """This rank's place in the world."""
        return world.current_world()

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for name in ("setUpClass", "tearDownClass"):
            setattr(cls, name, _only_in_ranks(cls, name))

    def _everyrank_choices(self) -> dict[str, Any]:
        """Only what a subclass says, so that a module's marker and the flags can say the rest."""
        ours = DistributedTestCase
        named = {
            name: getattr(self, name)
            for name in ("world_size", "backend", "device")
            if any(name in vars(base) for base in type(self).__mro__ if base is not ours)
        }
        sizes = named.pop("world_size", ())
        try:
            return options.checked(sizes if isinstance(sizes, list | tuple) else [sizes], named)
        except UsageError as error:
            raise UsageError(f"{type(self).__name__}: {error}") from None

    def run(self, result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        """Runs the test in each of its worlds, and adds one result for all of them to `result`."""
        if world.joined is not None:
            here = world.joined
            vars(self).update(world_size=here.size, backend=here.backend, device=here.device)
            return super().run(result)
        method = getattr(self, self._testMethodName)
        if any(getattr(owner, "__unittest_skip__", False) for owner in (self, method)):
            return super().run(result)
        result = self.defaultTestResult() if result is None else result
        result.startTest(self)
        try:
            unittest_runner.run(self, self._everyrank_choices, result)
        finally:
            result.stopTest(self)
        return result

    def debug(self) -> None:
        """Raises `UsageError`, since unittest would run the test without ranks."""
        raise UsageError(
            "debug() would run the test in this process alone. Use breakpoint(), or pytest --pdb."
        )


def _only_in_ranks(owner: type, name: str) -> Any:
    """unittest's runner calls these in its own process, where there is no world."""
    own = vars(owner).get(name)

    def call(cls: Any) -> None:
        if world.joined is not None:
            (getattr(super(owner, cls), name) if own is None else own.__get__(None, cls))()

    return classmethod(call)
