"""Captures many programs in one world, since starting a world costs more than a small model's training."""

import gc
import types
from functools import partial

import torch

import everyrank
from everyrank._tools.parity.assembly import Hints
from everyrank._tools.parity.capturing import Capturer
from everyrank._tools.parity.comparison import Reference, compare_runs
from everyrank._tools.parity.noise import perturbation_for

ALONE = types.SimpleNamespace(rank=0, size=1)


def captured(program, world, folder, perturbation=0.0):
    capturer = Capturer(str(folder), perturbation)
    with torch.random.fork_rng([]), capturer.watching():
        program(world)
    return capturer.finish()


def _references(world, programs, folder):
    pairs = {}
    for name, program in programs.items():
        wanted = captured(program, world, folder)
        pairs[name] = wanted, captured(program, world, folder, perturbation_for(wanted))
    return pairs


def _captures(world, programs, folder):
    # The search for a module's parents then skips all that was imported.
    gc.freeze()
    return {name: captured(program, world, folder) for name, program in programs.items()}


def _frozen_references(world, programs, folder):
    gc.freeze()
    return _references(world, programs, folder)


def references(programs, folder, **keywords):
    [pairs] = everyrank.run(_frozen_references, 1, args=(programs, str(folder)), **keywords)
    return {name: Reference(*pair) for name, pair in pairs.items()}


def on_ranks(programs, size, folder, **keywords):
    ranks = everyrank.run(_captures, size, args=(programs, str(folder)), **keywords)
    return {name: [captures[name] for captures in ranks] for name in programs}


def without_ranks(program, size, folder, reference=None, **hints):
    """For programs that make no collective: each rank's part runs here, one after another."""
    worlds = [types.SimpleNamespace(rank=rank, size=size) for rank in range(size)]
    captures = [captured(program, world, folder) for world in worlds]
    alone = partial(captured, reference or program, ALONE, folder)
    return next(compare_runs(alone, [captures], Hints(**hints), str(folder)))
