"""On two real ranks: correct programs that look odd agree, and mistakes that are easily hidden are found."""

from functools import partial

import pytest
import torch
from tools.parity import many_runs, twins

from everyrank._tools.parity.explanation import explain

HIDDEN = "which hides it from the optimizer"
# What the report of the mistake says before its table.
MISTAKES = {
    **{
        f"clipped by {name}": (partial(twins.reduced_by_hand_and_clipped, clip=clip), "2 times the", HIDDEN)
        for name, clip in twins.CLIPPINGS.items()
    },
    "clipped unseen": (twins.clipped_unseen, "2 times the", HIDDEN),
    "norm": (
        twins.norm_of_replicas,
        "agreed after the backward pass, and were then scaled by 0.707",
        "twins.py",
    ),
    "tokens": (twins.divided_by_tokens, "0.5 times the reference's throughout"),
    "reduced in the step": (twins.reduced_in_the_step, "gradient: 2.bias", "1.5 times the"),
    "autograd.grad": (twins.autograd_grad, "raw gradient: 2.bias", "2 times the"),
    "stepped by hand": (twins.stepped_by_hand, "step 0, raw gradient: 2.bias", "2 times the"),
    "clipped and stepped by hand": (
        twins.clipped_before_the_reduction_and_stepped_by_hand,
        "step 0, ",
        "2.bias",
    ),
    "padded to the longest": (twins.padded_to_each_ranks_longest, "step 0, gradient: 2.bias"),
    "input": (twins.input_gradient, "backward: input", "An all_reduce is missing"),
    "backward": (twins.backward_without_parameters, "in the backward pass of 1 (Damping)", "0.5 times the"),
    "saliency": (twins.saliency, "in the backward pass of 1 (Damping)"),
    "average": (twins.average_of_weights, "in copy.0", "an average or a copy"),
    "list": (twins.average_in_a_list, "in copy.", "an average or a copy"),
    "default device": (twins.with_a_default_device, "raw gradient", "2 times the"),
    "bfloat16": (
        partial(twins.reduced_by_hand_and_clipped, clip=twins.CLIPPINGS["in place"], dtype=torch.bfloat16),
        "step 0",
        HIDDEN,
    ),
    "evaluated average": (twins.evaluated_average, "in model2.0", "an average or a copy"),
    "record": (twins.record_of_another_rank, "rank 1: it holds NaN"),
    "evaluation": (twins.evaluation, "forward: 1.output"),
}
CORRECT = {
    **{name: program for name, (program, *_) in MISTAKES.items()},
    "by hand and unseen": twins.reduced_by_hand_and_clipped_unseen,
    "penalty": twins.gradient_penalty,
    "PackedSequence": twins.packed_sequence,
    "statistics": twins.logged_statistics,
    "TorchScript": twins.torchscript,
    "torch.func": twins.torch_func,
    "masked": twins.masked_partial_sum,
    "pipeline": twins.pipeline_with_the_head_in_its_loss,
}
# Older versions of torch cannot run `fully_shard` on the CPU.
if hasattr(torch.cpu.Stream, "record_event"):
    CORRECT["large norm"] = twins.norm_of_millions
    CORRECT["sharded pipeline"] = partial(twins.pipeline_with_the_head_in_its_loss, sharded=True)
WITH_A_WARNING = {
    "padded": (twins.padded_validation, "padded the validation set, and a metric must not count those rows"),
    "unseen": (
        partial(twins.reduced_by_hand_and_clipped_unseen, wrong=True),
        "clipping was not seen, and may hide a factor",
    ),
}


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    right = CORRECT | {name: program for name, (program, _) in WITH_A_WARNING.items()}
    programs = {(name, False): program for name, program in right.items()}
    programs |= {(name, True): partial(program, wrong=True) for name, (program, *_) in MISTAKES.items()}
    runs = many_runs.Runs(right, programs, 2, tmp_path_factory.mktemp("captures"))
    return lambda name, wrong=False: runs.compare(name, (name, wrong))


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_program_agrees_without_a_warning(compared, name):
    comparison = compared(name)
    assert not comparison.differs and not comparison.is_incomplete, explain(comparison)


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named(compared, name):
    report = explain(comparison := compared(name, wrong=True))
    assert comparison.differs, report
    for words in MISTAKES[name][1:]:
        assert words in report.partition("\n\n")[0], report


@pytest.mark.parametrize("name", WITH_A_WARNING)
def test_what_a_pass_cannot_vouch_for_is_said(compared, name):
    report = explain(comparison := compared(name))
    assert not comparison.differs and comparison.is_incomplete and WITH_A_WARNING[name][1] in report, report
