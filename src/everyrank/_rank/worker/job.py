"""What a rank is given to do."""

from __future__ import annotations

import functools
import inspect
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from typing import TYPE_CHECKING, Any, Protocol

from everyrank._core.model.errors import UsageError
from everyrank._core.model.outcomes import Stage
from everyrank._core.system import pickling

if TYPE_CHECKING:
    from everyrank._rank.worker.link import Link
    from everyrank._rank.worker.snapshot import Snapshot
    from everyrank._rank.worker.world import World


class Job(Protocol):
    """Made by a front end, pickled, and run in every rank."""

    def load(self) -> None:
        """Imports what the job needs, before the world is joined."""

    def run(self, world: World, link: Link, snapshot: Snapshot | None) -> bytes | None:
        """Goes from set-up to teardown, reporting to `link`, and returns a pickled result.

        `snapshot` is there when the rank may stay for another job.
        """

    def retire(self, link: Link) -> None:
        """Tears down what was left standing for a next job, since none will come."""


@dataclass
class FunctionJob:
    call: bytes
    """The function, its arguments and its keyword arguments."""
    sources: dict[str, str]
    """The files of modules that the caller has, though `import` may not find them: pytest loads tests so."""

    def load(self) -> None:
        if self.sources and _SourceFinder(self.sources) not in sys.meta_path:
            sys.meta_path.append(_SourceFinder(self.sources))
        self.loaded = pickle.loads(self.call)

    def run(self, world: World, link: Link, snapshot: Snapshot | None) -> bytes | None:
        if link.enter(Stage.CALL):
            with link.reporting(), link.interruptible():
                return _pickled(self.call_with(world))
        return None

    def call_with(self, world: World) -> object:
        function, args, kwargs = self.loaded
        result = function(world, *args, **kwargs)
        if inspect.iscoroutine(result):
            import asyncio

            result = asyncio.run(result)
        return result

    def retire(self, link: Link) -> None:
        pass


@dataclass
class _SourceFinder:
    sources: dict[str, str]

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in self.sources:
            return spec_from_file_location(name, self.sources[name])
        if any(source.startswith(f"{name}.") for source in self.sources):
            return ModuleSpec(name, None, is_package=True)
        return None


def _pickled(result: object) -> bytes:
    try:
        data = pickling.dumps(result)
    except Exception as error:
        raise UsageError(
            f"The function's result, a {type(result).__name__}, cannot be sent back from the rank: {error}. "
            "Return tensors and plain data."
        ) from None
    return data


def must_run(test: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a test fail if calling it only produced something that would have run its body."""
    # A decorator that was handed `self` in place of the function gives it back.
    owner = getattr(test, "__self__", test)

    @functools.wraps(test)
    def checked(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        result = test(*args, **kwargs)
        if inspect.iscoroutine(result):
            result.close()
            fix = "Nothing awaited it: use pytest-asyncio, or unittest.IsolatedAsyncioTestCase."
        elif inspect.isgenerator(result) or inspect.isasyncgen(result):
            fix = "Remove its `yield`."
        elif inspect.isroutine(result) or isinstance(result, functools.partial) or result is owner:
            fix = "Is one of its decorators missing its brackets?"
        else:
            return result
        raise UsageError(f"The test's body did not run: calling it returned a {type(result).__name__}. {fix}")

    return checked
