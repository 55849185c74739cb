"""Real ranks: each correct way to train in parallel agrees, and each mistake is placed in its module."""

from functools import partial

import pytest
import torch
from tools.parity import many_runs
from tools.parity.trainers import by_hand, by_torch

from everyrank._tools.parity.explanation import explain, suspect
from everyrank._tools.parity.pieces import Phase
from everyrank._tools.parity.results import Agreement

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
CORRECT = [
    ("float32", "tp4"),
    ("float32", "dp2 pp2"),
    ("float32", "cp2 tp2"),
    ("bfloat16", "cp4"),
    ("bfloat16", "pp2 tp2"),
    ("float16", "dp2 tp2"),
]
# The layout, the module, the phase, and what the report says.
BUGS = {
    "no forward sum": ("dp2 tp2", "blocks.0.mix", "forward", "right only as a sum over ranks 0-1"),
    "summed twice": ("pp2 tp2", "blocks.0.down", "forward", "off by"),
    "bias on every rank": ("tp4", "blocks.0.down", "forward", "Is a bias added on each rank"),
    "qkv cut in one piece": ("tp4", "blocks.0.mix", "forward", "before blocks.0.mix"),
    "gather reversed": ("dp2 tp2", "head", "forward", "in another order"),
    "mask not offset": ("cp4", "blocks.0.mix", "forward", "ranks 1-3: off by"),
    "no backward sum": ("tp4", "blocks.1.up", "backward", "The sum over ranks 0-3 is right"),
    "gather without a sum": (
        "cp2 tp2",
        "blocks.1.qkv",
        "backward",
        "agree before it was blocks.1.mix.input",
    ),
    "one gradient not reduced": ("dp4", "blocks.0.norm2", "gradient", "The mean over ranks 0-3 is right"),
    "sum for mean": ("dp4", "head", "gradient", "4 times the reference's throughout"),
    "micro-batches not averaged": ("dp2 pp2", "head", "gradient", "a sum where a mean belongs"),
    "slightly scaled": ("dp2 tp2", "blocks.0.up", "gradient", "times the reference's throughout"),
    "slightly noisy": ("dp2 tp2", "blocks.0.up", "gradient", "off by"),
    "one rank's own rate": ("dp4", "embed", "update", "rank 1: off by"),
    "a seed for each rank": ("dp2 tp2", "embed", "starting weights", "started from different weights"),
    "data not divided": ("dp4", "embed", "forward", "saw different data"),
}
# What shows in bfloat16 is far beyond the noise of float32, so only the smallest errors are planted in both.
PLANTED = [
    *(("bfloat16", bug) for bug in BUGS),
    ("float32", "slightly scaled"),
    ("float32", "slightly noisy"),
]
WRAPPERS = ["ddp", "zero", "checkpoint", "compile", "fsdp", "fsdp and tp", "flat", "flat views", "pipeline"]
if not hasattr(torch.cpu.Stream, "record_event"):
    # This torch cannot run `fully_shard` on the CPU.
    WRAPPERS = [wrapper for wrapper in WRAPPERS if not wrapper.startswith("fsdp")]


def comparer(folder, references, programs):
    runs = many_runs.Runs(references, programs, 4, folder)
    return lambda *key: runs.compare(key[0], key)


@pytest.fixture(scope="module")
def handwritten(tmp_path_factory):
    references = {name: partial(by_hand, dtype=dtype) for name, dtype in DTYPES.items()}
    programs = {(name, layout): partial(references[name], layout=layout) for name, layout in CORRECT}
    for name, bug in PLANTED:
        short = references[f"{name}, one step"] = partial(references[name], steps=1)
        programs[f"{name}, one step", bug] = partial(short, layout=BUGS[bug][0], bug=bug)
    return comparer(tmp_path_factory.mktemp("captures"), references, programs)


@pytest.fixture(scope="module")
def wrapped(tmp_path_factory):
    programs = {("", w, bug): partial(by_torch, wrapper=w, bug=bug) for w in WRAPPERS for bug in ("", "bug")}
    return comparer(tmp_path_factory.mktemp("captures"), {"": by_torch}, programs)


def unmatched(comparison):
    return {result.piece.label for result in comparison.having(Agreement.UNMATCHED)}


@pytest.mark.parametrize(("dtype", "layout"), CORRECT)
def test_correct_training_agrees_in_every_tensor(handwritten, layout, dtype):
    comparison = handwritten(dtype, layout)
    assert not comparison.differs and not unmatched(comparison), explain(comparison)


@pytest.mark.parametrize(("dtype", "bug"), PLANTED)
def test_a_mistake_is_placed_in_its_module(handwritten, bug, dtype):
    _, module, phase, words = BUGS[bug]
    comparison = handwritten(f"{dtype}, one step", bug)
    report = explain(comparison)
    assert comparison.differs, report
    piece = suspect(comparison).piece
    assert (piece.step, piece.module, piece.phase.value) == (0, module, phase), report
    assert words in report.partition("\n\n")[0]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_it_looks_through_torchs_wrappers(wrapped, wrapper):
    comparison = wrapped("", wrapper, "")
    inside = {f"1.{module}.{part}" for module in ("norm", "up", "down") for part in ("input", "output")}
    expected = {"compile": inside, "pipeline": {"input", "output"}}.get(wrapper, set())
    assert not comparison.differs and unmatched(comparison) == expected, explain(comparison)

    comparison = wrapped("", wrapper, "bug")
    first = suspect(comparison)
    assert (first.piece.module, first.piece.phase) == ("3", Phase.GRADIENT), explain(comparison)
    assert first.factor == pytest.approx(1.01, abs=1e-4)
