"""pytest on the `thread` engine: one session serves all ranks, and each has its own state of the test."""

from __future__ import annotations

import copy
import functools
import logging
import os
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import pytest

from everyrank._core.compat import pytest_private
from everyrank._core.model.errors import UsageError
from everyrank._core.model.outcomes import Stage
from everyrank._core.system import patching
from everyrank._launch.engines.thread.job import separate_names
from everyrank._rank.worker import exceptions
from everyrank._rank.worker.rank_locals import RankLocals, here

_MOST_RENDERED = 8
"""pytest takes tens of milliseconds to render a failure, and a report shows equal ones once."""
_rendered: Counter[str] = Counter()


def separate(plugin: object, item: pytest.Function) -> None:
    """Call it in a rank's thread, before the item runs there."""
    own = here.locals
    assert own is not None
    _install()
    for shared in (plugin, *pytest_private.per_test_objects(item)):
        own.instance(shared, containers=True)
    pytest_private.unshare(item)
    pytest_private.set_parameters(
        item, {name: _unshared(value) for name, value in pytest_private.parameters(item).items()}
    )
    pytest_private.render_failures_with(item, _render)
    separate_names(item.module, item.cls)
    for owner, name in pytest_private.per_test_attributes(item.config):
        own.attribute(owner, name)
    for owner, name in pytest_private.log_handler_attributes(item.config):
        own.set(owner, name, _own_handler(getattr(owner, name), own))


def _own_handler(shared: logging.Handler, own: RankLocals) -> logging.Handler:
    handler = type(shared)()
    handler.setFormatter(shared.formatter)
    # pytest also adds it to loggers that do not propagate, and those are every rank's.
    handler.addFilter(lambda _: here.locals in (own, None))
    return handler


def _unshared(value: Any) -> Any:
    """A copy of a parameter that a test is likely to change. Others may be compared by identity."""
    import torch

    if type(value) in (list, tuple):
        parts = [_unshared(part) for part in value]
        same = type(value) is tuple and all(new is old for new, old in zip(parts, value, strict=True))
        return value if same else type(value)(parts)
    if type(value) is dict:
        return {key: _unshared(part) for key, part in value.items()}
    if isinstance(value, torch.Tensor) and not value.is_leaf:
        return value.clone()
    arrays = getattr(sys.modules.get("numpy"), "ndarray", set)
    return copy.deepcopy(value) if isinstance(value, (torch.Tensor, torch.nn.Module, set, arrays)) else value


def _render(
    render: Callable[..., object], excinfo: pytest.ExceptionInfo[BaseException], **how: Any
) -> object:
    origin = exceptions.describe(excinfo.value, 0, Stage.CALL, "").origin
    _rendered[origin] += 1
    return render(excinfo, **how) if _rendered[origin] <= _MOST_RENDERED else exceptions.render(excinfo.value)


@functools.cache
def _install() -> None:
    _before(pytest_private.fixture_class, "execute", _claim_fixture)
    _before(pytest.MonkeyPatch, "setattr", _claim_attribute)
    _before(pytest.MonkeyPatch, "delattr", _claim_attribute)
    _before(pytest.MonkeyPatch, "setitem", _claim_entry)
    _before(pytest.MonkeyPatch, "delitem", _claim_entry)
    _before(pytest.MonkeyPatch, "syspath_prepend", lambda own, *_, **__: _claim_import_path(own))
    _before(pytest.LogCaptureFixture, "set_level", _claim_level)
    _before(pytest.LogCaptureFixture, "at_level", _claim_level)


def _before(owner: type, name: str, claim: Callable[..., None]) -> None:
    def around(original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(self: object, *arguments: Any, **named: Any) -> Any:
            __tracebackhide__ = True
            if here.locals is not None:
                claim(here.locals, self, *arguments, **named)
            return original(self, *arguments, **named)

        return wrapper

    patching.wrap(owner, name, around)


def _claim_fixture(own: RankLocals, definition: Any, *_: object, **__: object) -> None:
    __tracebackhide__ = True
    if definition.argname in ("capfd", "capfdbinary") and pytest_private.is_builtin_fixture(definition):
        raise UsageError(
            f"{definition.argname} cannot work on the thread engine, whose ranks share their descriptors. "
            "Use capsys, or another engine."
        )
    own.instance(definition, containers=True)


def _claim_attribute(
    own: RankLocals, _: object, target: object, name: Any = None, *rest: Any, **named: Any
) -> None:
    if isinstance(target, str) and "." in target:
        name, target = pytest_private.resolve_dotted(target)
    if isinstance(name, str):
        own.attribute(target, name)


def _claim_entry(own: RankLocals, _: object, dic: Any, name: Any, *rest: Any, **named: Any) -> None:
    if dic is not os.environ:
        own.entry(dic, name)


def _claim_import_path(own: RankLocals) -> None:
    own.set(sys, "path", list(sys.path))


def _claim_level(own: RankLocals, _: object, level: object, logger: str | None = None) -> None:
    changed = logging.getLogger(logger)
    own.claim((id(changed), "level"), lambda: changed.level, changed.setLevel)
