"""Captures many programs in one world, since starting a world costs more than a small model's training."""

import gc
import types
from functools import partial

import torch

import everyrank
from everyrank._rank.assertions import recording
from everyrank._tools.parity.assembly import Hints
from everyrank._tools.parity.capturing import Capturer
from everyrank._tools.parity.comparison import compare_runs
from everyrank._tools.parity.noise import perturbation_for
from everyrank._tools.parity.pieces import Perturbation

QUIET = {"timeout": 600, "ignore": "advice"}
ALONE = types.SimpleNamespace(rank=0, size=1)


def captured(program, world, folder, perturbation=None):
    # The search for a module's parents then skips all that was imported.
    gc.freeze()
    capturer = Capturer(str(folder), perturbation)
    with torch.random.fork_rng([]), recording.handing_to(capturer), capturer.watching():
        program(world)
    capture = capturer.finish()
    assert not capture.faults, capture.faults[0]
    return capture


def _captures(world, programs, folder, perturbation=None):
    return {name: captured(program, world, folder, perturbation) for name, program in programs.items()}


def _references(world, programs, folder):
    wanted = _captures(world, programs, folder)
    sizes = {name: Perturbation(perturbation_for(capture)) for name, capture in wanted.items()}
    return {name: [wanted[name], captured(programs[name], world, folder, sizes[name])] for name in programs}


class Runs:
    def __init__(self, references, programs, size, folder):
        self._folder, self._programs = str(folder), references
        [self._references] = everyrank.run(_references, 1, args=(references, self._folder), **QUIET)
        self._ranks = everyrank.run(_captures, size, args=(programs, self._folder), **QUIET)

    def compare(self, reference, program):
        ready = list(self._references[reference])

        def alone(perturbation):
            if ready:
                return ready.pop(0)
            args = {"": self._programs[reference]}, self._folder, perturbation
            return everyrank.run(_captures, 1, args=args, **QUIET)[0][""]

        return _compared(alone, [captures[program] for captures in self._ranks], Hints(), self._folder)


def _compared(alone, captures, hints, folder):
    [comparison] = compare_runs(alone, [captures], hints, folder)
    assert not comparison.faults, comparison.faults[0]
    return comparison


def without_ranks(program, size, folder, reference=None, **hints):
    """For programs that make no collective: each rank's part runs here, one after another."""
    worlds = [types.SimpleNamespace(rank=rank, size=size) for rank in range(size)]
    captures = [captured(program, world, folder) for world in worlds]
    alone = partial(captured, reference or program, ALONE, folder)
    return _compared(alone, captures, Hints(**hints), str(folder))
