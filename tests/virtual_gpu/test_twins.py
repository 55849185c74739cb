"""Runs the programs of ``twins`` on virtual GPUs, and on real ones as far as those give a sure result."""

import functools
import inspect

import pytest
import torch
import torch.distributed as dist
from virtual_gpu.twins import accesses, collectives, graphs, streams, training

import everyrank
from everyrank import _virtual_gpu
from everyrank._core.model.codes import CODES

SIZES = {streams: 1, accesses: 1, graphs: 2, collectives: 3, training: 2}


def _cases(hardware):
    for module in SIZES:
        for name, program in list(vars(module).items()):
            if inspect.isfunction(program) and program.__module__ == module.__name__ and name[0] != "_":
                yield module, program, True
                if hasattr(program, "kind") or (hasattr(program, "code") and hardware == "virtual"):
                    yield module, program, False


def _run_all(world, module_name, hardware):
    findings, outcomes = [], {}
    if hardware == "virtual":
        _virtual_gpu.set_reporter(findings.append)
    torch.cuda.set_device(world.rank)
    dist.init_process_group("nccl")
    for module, program, right in _cases(hardware):
        if module.__name__ == module_name:
            error = None
            try:
                program(*[right][: program.__code__.co_argcount])
            except Exception as raised:
                if right and world.size > 1:
                    raise  # The ranks may be out of step from here on.
                error = (type(raised).__mro__, str(raised))
            torch.cuda.synchronize()
            outcomes[program.__name__, right] = error, findings[:]
            findings.clear()
    dist.destroy_process_group()
    return outcomes


@functools.cache
def _outcomes(module, hardware):
    keywords = {"virtual_gpus": max(SIZES.values())} if hardware == "virtual" else {}
    # The other modules have wrong programs, about which the checker may warn as well.
    keywords["check"] = "strict" if module is training else "default"
    try:
        return everyrank.run(
            _run_all, SIZES[module], args=(module.__name__, hardware), init=False, timeout=600, **keywords
        )
    except everyrank.WorldError as error:
        return error


def _guilty_lines(program):
    lines, first = inspect.getsourcelines(program)
    return [first + at for at, line in enumerate(lines) if line.rstrip().endswith("# <-")]


@pytest.mark.parametrize(
    ("hardware", "module", "program", "right"),
    [
        pytest.param(
            hardware,
            module,
            program,
            right,
            id=f"{hardware}-{program.__name__}-{'right' if right else 'wrong'}",
        )
        for hardware in ("virtual", "real")
        for module, program, right in _cases(hardware)
    ],
)
def test_program(hardware, module, program, right):
    if hardware == "real" and (_virtual_gpu.installed() or torch.cuda.device_count() < SIZES[module]):
        pytest.skip(f"needs {SIZES[module]} real GPUs")
    outcomes = _outcomes(module, hardware)
    if isinstance(outcomes, Exception):
        pytest.fail(str(outcomes), pytrace=False)
    for rank, outcome in enumerate(outcomes):
        error, findings = outcome[program.__name__, right]
        text = "\n".join(map(str, findings))
        if right:
            assert not error and not findings, error or text
        elif hasattr(program, "kind"):
            assert error and program.kind in error[0] and program.words in error[1], error
        else:
            assert {(found.code, found.grade, found.ranks) for found in findings} == {
                (program.code, CODES[program.code], (rank,))
            }, text
            for line in _guilty_lines(program):
                assert f".py:{line}  " in text, text
