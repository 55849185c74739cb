"""Turns the observed imports into the bundles that a fork reveals."""

from __future__ import annotations

import itertools
import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from everyrank._core.system import hidden_modules
from everyrank._core.system.environment_reads import file_of, namespace
from everyrank._core.system.hidden_modules import Bundle
from everyrank._launch.launchers.forkserver import borrowings
from everyrank._launch.launchers.forkserver.observation import Observation
from everyrank._launch.launchers.forkserver.patches import PatchFinder

_order = itertools.count()


def bundle(finished: Sequence[Observation], new: Sequence[str], patches: PatchFinder) -> list[Bundle]:
    """`new` has the names that sys.modules has gained, in its own order."""
    gained = set(new)
    # Of two attempts at one module, the later counts.
    observed = {seen.name: seen for seen in finished if seen.name in gained or seen.name not in sys.modules}
    names = {name: [name] for name in observed}
    # A module may put others into sys.modules, where it takes its own place only as it ends.
    author = None
    for name in reversed(new):
        author = name if name in observed else author
        if author not in (None, name):
            names[author].append(name)
    authors = {name: author for author, own in names.items() for name in own}
    needs = {
        name: {authors[other] for other in seen.needs & authors.keys()} for name, seen in observed.items()
    }

    made = []
    by_name: dict[str, Bundle] = {}
    for group in _cycles(needs):
        own = [name for author in group for name in names[author]]
        made.append(one := Bundle(min(group, key=len), next(_order)))
        # Copies lie side by side in memory, where the originals would cost a fork a page each.
        one.modules = {name.encode().decode(): sys.modules[name] for name in own if name in sys.modules}
        one.vendored_in = _folder_with(one.modules.values(), observed[one.name].lenders)
        one.failed = [name for name in own if name not in sys.modules]
        one.conditions = [condition for name in group for condition in observed[name].conditions()]
        one.conditions += borrowings.unpatched(one, (observed[name].taken for name in group))
        one.effects = [effect for name in group for effect in observed[name].effects]
        by_name |= dict.fromkeys(own, one)
    known = hidden_modules.bundles
    known |= by_name
    patches.assign(by_name)
    for name, seen in observed.items():
        known[name].needs |= {known[other] for other in seen.needs if other in known} - {known[name]}
    return made


def _folder_with(modules: Collection[object], folders: Iterable[str]) -> str | None:
    """The one of `folders` in which they all have their top-level package."""
    for folder in folders:
        inside = [
            file.startswith(os.path.join(folder, namespace(module).get("__name__", "").partition(".")[0]))
            for module in modules
            if (file := file_of(module))
        ]
        if inside and all(inside):
            return folder
    return None


def _cycles(needs: Mapping[str, set[str]]) -> Iterable[list[str]]:
    """Groups the names that all reach the same others. A group comes after those that it needs."""
    reach = {name: 1 << at for at, name in enumerate(needs)}
    before = None
    while before != reach:
        before = dict(reach)
        for name, others in needs.items():
            for other in others:
                reach[name] |= reach[other]
    groups = defaultdict(list)
    for name, bits in reach.items():
        groups[bits].append(name)
    # What reaches more is the greater number.
    return [groups[bits] for bits in sorted(groups)]
