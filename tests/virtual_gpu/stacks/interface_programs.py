"""Whether torch's CUDA layer is still the one that we replace. A new torch may need a decision."""

import pickle
import re
import subprocess
import sys
from pathlib import Path
from types import BuiltinFunctionType

import pytest
import torch

ROOT = Path(torch.__file__).parent
# The first lists torch's functions for Dynamo, and keeps some that are long gone.
SOURCES = "\n".join(
    path.read_text(encoding="utf-8")
    for path in [*ROOT.rglob("*.py"), *ROOT.rglob("*.pyi")]
    if path.name != "trace_rules.py" and "testing" not in path.relative_to(ROOT).parts
)

# Nothing but a refusal stands for these.
REFUSED = re.compile(
    r"""_cuda_(
        tunableop_\w+ | record_untuned_\w+ | \w+Cublas(Lt)?WorkspaceSize | \w+_benchmark_\w+
        # The allocator's history, checkpoints and raw blocks, and the figures of pinned memory.
        | allocationTraceback | isHistoryEnabled | record_memory_history_legacy | \w*[mM]emoryMetadata\w*
        | annotateMemory | (un)?lock_mutex
        | \w+Checkpoint\w+ | checkPoolLiveAllocations | (begin|end)Allocate\w*ToPool | releasePool
        | (get|changeCurrent|cudaHost)Allocator | cudaCachingAllocator_raw_delete | reset\w+HostMemoryStats
    )""",
    re.VERBOSE,
)
# Other versions of torch call the first two, and only other projects the rest.
FOR_OTHERS = {
    *("_accelerator_deviceCount", "_cuda_cudaCachingAllocator_set_allocator_settings"),
    *("_cuda_hasPrimaryContext", "_dump_nccl_trace", "_dump_nccl_trace_json"),
}

CHANGES = """
import os, pickle, sys
del os.environ["EVERYRANK_VIRTUAL_GPUS"]
import torch
from everyrank import _virtual_gpu
modules = torch, torch._C, torch._C._distributed_c10d, torch.cuda, torch.distributed.distributed_c10d
before = [dict(vars(module)) for module in modules]
_virtual_gpu.install(1)
pairs = zip(map(vars, modules), before)
new = [name for now, old in pairs for name in now if now[name] is not old.get(name)]
sys.stdout.buffer.write(pickle.dumps(new))
"""


def is_refused(name):
    if hasattr(torch._C, name):
        assert not isinstance(getattr(torch._C, name), BuiltinFunctionType), name
        return False
    with pytest.raises(NotImplementedError, match=f"{name} cannot run on a virtual GPU"):
        getattr(torch._C, name)()
    return True


def test_each_cuda_function_is_served_or_known_to_be_refused():
    declared = re.findall(r"^def (_cuda_\w+)", (ROOT / "_C/__init__.pyi").read_text(), re.MULTILINE)
    names = {*declared, *re.findall(r"\b_C\.(_cuda_\w+)\(", SOURCES)}
    assert len(names) > 50
    assert sorted(name for name in names if is_refused(name) and not REFUSED.fullmatch(name)) == []


@pytest.mark.skipif(torch.__version__ < "2.13", reason="we also serve what came later")
def test_each_name_that_we_set_is_one_that_torch_uses():
    changed = set(pickle.loads(subprocess.check_output([sys.executable, "-c", CHANGES])))
    assert len(changed) > 50
    assert changed - set(re.findall(r"\w+", SOURCES)) - FOR_OTHERS == set()
