"""What virtual GPUs find reaches the verdict, with its guilty lines."""

import inspect
import re
import shutil

import pytest
from support.project import Project
from virtual_gpu import gpu_mistakes

CAUSES = {
    "two_ranks_on_one_device": "Duplicate GPU detected",
    "global_rank_as_index": "invalid device ordinal",
    "checkpoint_loaded_onto_its_savers_device": "[foreign-device]",
    "two_devices_mixed": "Expected all tensors to be on the same device",
    "cpu_tensor": "No backend type associated with device type cpu",
    "bucket_refilled": "[stream-race]",
    "not_the_last_call_is_awaited": "[stream-race]",
    "freed_in_use": "[freed-in-use]",
    "copy_read_early": "[unfinished-copy]",
    "cuda_in_a_loaders_worker": "Cannot re-initialize CUDA in forked subprocess",
    "unbatched_sends": "[deadlock]",
    "a_ring_that_never_connects": "[deadlock]",
    "only_one_end_is_batched": "batch both ends or neither",
    "item_behind_a_lone_collective": "[peer-finished]",
    "a_lone_collective_that_nobody_waits_for": "[peer-finished]",
    "a_lone_barrier": "[peer-finished]",
    "synchronize_against_a_host_barrier": "[deadlock]",
    "backward_waits_behind_a_collective": "[deadlock]",
    "groups_in_opposite_order": "[deadlock]",
    "a_graph_that_one_rank_replays": "[peer-finished]",
    "the_host_waits_only_after_the_kernels_behind_a_collective": "[deadlock]",
    "a_norm_that_was_never_reset": "the parameter 1.weight (LayerNorm) is read before",
    "a_deadlock_behind_a_step": "[deadlock]",
    "unequal_sizes": "[argument-mismatch]",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistakes")
    shutil.copy(gpu_mistakes.__file__, folder)
    run = Project(folder).pytest("gpu_mistakes.py", "--ranks-virtual-gpus=2", "--ranks-check=strict")
    run.cases = {
        re.sub(r"ranks\d-?|-ranks\d", "", name).removesuffix("[]"): case for name, case in run.cases.items()
    }
    return run


@pytest.mark.parametrize("name", CAUSES)
def test_a_mistake_is_found_with_its_lines_and_its_twin_is_clean(run, name):
    run.expect(f"test_{name}[right]", "passed")
    text = run.expect(f"test_{name}[wrong]", "failed", CAUSES[name]).text
    lines, first = inspect.getsourcelines(getattr(gpu_mistakes, f"test_{name}"))
    for number in (first + at for at, line in enumerate(lines) if line.endswith("# <-\n")):
        assert re.search(rf'gpu_mistakes\.py(:|", line ){number}\b', text), f"line {number}\n{text}"
    assert len(re.findall(r"  \[[a-z-]+\]$", text, re.MULTILINE)) <= 1, text


@pytest.mark.parametrize(
    "name",
    [
        "a_call_queued_behind_a_slow_rank_is_no_deadlock",
        "a_timeout_that_the_test_expects",
        "looking_at_a_step_causes_no_deadlock",
    ],
)
def test_a_correct_program_that_looks_stuck_passes(run, name):
    run.expect(f"test_{name}", "passed")


def test_findings_obey_ignore_and_check(run):
    for name in ("ignored", "unchecked", "a_warning_alone", "a_pool_finds_a_race_again[1]"):
        run.expect(f"test_{name}", "passed")
    assert re.search(r"FindingWarning: On rank 1, memory is put on cuda:0.*\[foreign-device\]", run.output)
    for name in ("a_race_cannot_be_caught", "a_pool_finds_a_race_again[2]"):
        run.expect(f"test_{name}", "failed", "[stream-race]")
