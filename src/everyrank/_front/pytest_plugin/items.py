"""From a marked test to one item for each size, device and backend."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, cast

import pytest

from everyrank._core.compat import pytest_private
from everyrank._core.model import options
from everyrank._core.model.errors import UsageError
from everyrank._core.model.spec import WorldSpec
from everyrank._front.api import specs
from everyrank._front.pytest_plugin import settings
from everyrank._front.pytest_plugin.flags import is_ranked

Node = TypeVar("Node")


@dataclass(frozen=True)
class Ranked:
    variant: specs.Variant | None
    """None where the marker is wrong, which the test's set-up then reports."""
    selector: str
    """What selects the test on the command line."""


RANKED = pytest.StashKey[Ranked]()


def multiplied(nodes: Iterable[Node], *, late: bool = False) -> list[Node]:
    """`late` says that the marker was added after collection, so the new ids cannot select a test."""
    result: list[Any] = []
    for node in nodes:
        if not is_ranked(node) or RANKED in (item := cast(pytest.Function, node)).stash:
            result.append(node)
            continue
        try:
            variants = _variants(item)
        except UsageError:
            item.stash[RANKED] = Ranked(None, item.nodeid)
            result.append(item)
            continue
        for variant in variants:
            copy = pytest_private.labelled_copy(item, variant.label)
            copy.stash[RANKED] = Ranked(variant, item.nodeid if late else copy.nodeid)
            result.append(copy)
    return result


def _variants(item: pytest.Function) -> list[specs.Variant]:
    return specs.variants(choices(item), settings.of(item.config).defaults)


def choices(item: pytest.Function) -> dict[str, Any]:
    """What the test's markers say, keyword by keyword, the closest winning."""
    merged: dict[str, Any] = {}
    for layer in _layers(item):
        merged |= layer
    return merged


def _layers(item: pytest.Function) -> Iterator[dict[str, Any]]:
    """The choices of each marker, from the module's to the parameter's."""
    for node in item.listchain():
        if node is item.parent and hasattr(item.cls, "_everyrank_choices"):
            yield pytest_private.test_case(item)._everyrank_choices()
        # Decorators are listed from the function outwards, and a parameter's marks after them.
        own = [mark for mark in node.own_markers if mark.name == "ranks"]
        of_parameter = [
            mark
            for mark in own
            if any(mark is m for m in getattr(getattr(node, "callspec", None), "marks", ()))
        ]
        written = [mark for mark in own if not any(mark is m for m in of_parameter)]
        for mark in (*(reversed(written) if node is item else written), *of_parameter):
            try:
                yield options.checked(mark.args, mark.kwargs)
            except UsageError as error:
                raise UsageError(f"@pytest.mark.ranks: {error}") from None


def spec_of(item: pytest.Function) -> WorldSpec:
    variant = item.stash[RANKED].variant or _variants(item)[0]
    chosen, defaults = choices(item), dict(settings.of(item.config).defaults)
    # pytest-timeout's limit counts as ours: a marker beats a flag, and between equals the shorter holds.
    if (limit := pytest_private.plugin_timeout(item)) is not None:
        level = chosen if item.get_closest_marker("timeout") else defaults
        level["timeout"] = min(limit if limit > 0 else math.inf, level.get("timeout", math.inf))
    return specs.spec_of(variant, chosen, defaults)


@dataclass(frozen=True)
class Requirements:
    """What a machine must have to run a test. An empty name is whatever the flags say."""

    size: int | Literal["all"]
    device: str
    backend: str
    share_devices: bool
    virtual: bool = False
    shared: bool = False


def needs(item: pytest.Item) -> Requirements | None:
    """None for an ordinary test. It does not depend on the flags, so that every machine agrees on it."""
    if not is_ranked(item):
        return None
    assert isinstance(item, pytest.Function)
    named = {**settings.of(item.config).from_file, **choices(item)}
    known = item.stash.get(RANKED, None)
    variant = (known and known.variant) or max(
        _variants(item), key=lambda v: v.size if isinstance(v.size, int) else 0
    )
    if "virtual_gpus" in choices(item):
        # A test that asks for virtual GPUs needs no real ones, so any machine can run it.
        return Requirements(cast(Any, variant.size), "", "", True, virtual=True)
    device = "" if "device" not in named else variant.device if variant.device in named["device"] else "auto"
    backend = variant.backend if "backend" in named else ""
    if "shared_gpus" in choices(item):
        return Requirements(cast(Any, variant.size), "cuda", backend, True, shared=True)
    return Requirements(cast(Any, variant.size), device, backend, named.get("share_devices", False))
