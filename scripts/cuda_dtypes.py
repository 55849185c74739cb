"""Writes the table of the dtypes in which CUDA's kernels and the CPU's differ, from torch's OpInfo.

OpInfo knows public functions, and the table needs the kernels below them. So each function runs on the CPU in
each dtype on which the two devices differ, and its kernels are noted.
"""

import collections
import itertools
import json
import warnings
from pathlib import Path

import torch
from torch.testing._internal.common_dtype import integral_types
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from everyrank import _virtual_gpu

TABLE = Path(_virtual_gpu.__file__).parent / "cuda_rules" / "dtypes.json"
# They only make and move data, in any dtype.
PLUMBING = {"empty", "empty_strided", "fill", "zero", "_local_scalar_dense"}
# The CPU has a wider dtype for each, which can stand in for it.
DTYPES = {torch.half, torch.bfloat16, torch.chalf, torch.bool, *integral_types()}


class Kernels(TorchDispatchMode):
    """Notes the CPU's kernels whose first tensor has a dtype, and the one that raised."""

    def __init__(self):
        super().__init__()
        self.ran, self.raised = set(), None

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        first = next((leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)), None)
        self.raised = first is not None and (operator._schema.name[6:].removesuffix("_"), first.dtype)
        result = operator(*arguments, **(keywords or {}))
        own = operator.has_kernel_for_dispatch_key("CPU") or operator is torch.ops.aten.convolution.default
        if self.raised and own and not operator.is_view and self.raised[0] not in PLUMBING:
            self.ran.add(self.raised)
        self.raised = None
        return result


def main():
    # OpInfo asks the device for its capability.
    _virtual_gpu.install(1, None, "h200")
    from torch.testing._internal.common_methods_invocations import op_db

    on_cuda = {
        (each.name.replace(".", "_"), dtype) for each in op_db for dtype in each.supported_dtypes("cuda")
    }
    found = {"lacks": set(), "adds": set()}
    for function in op_db:
        cpu, cuda = function.supported_dtypes("cpu"), function.supported_dtypes("cuda")
        for dtype in (cpu ^ cuda) & DTYPES if cpu and cuda else ():
            for sample in itertools.islice(function.sample_inputs("cpu", dtype), 6):
                try:
                    with Kernels() as kernels:
                        function(sample.input, *sample.args, **sample.kwargs)
                except (RuntimeError, ValueError):
                    if dtype in cuda and kernels.raised:
                        found["adds"].add(kernels.raised)
                else:
                    # OpInfo leaves complex32 out where it was never tried.
                    if dtype not in cuda and dtype != torch.chalf:
                        found["lacks"] |= {each for each in kernels.ran - on_cuda if each[1] == dtype}
    table = {kind: collections.defaultdict(list) for kind in found}
    for kind, pairs in found.items():
        for name, dtype in sorted(pairs, key=str):
            table[kind][name].append(str(dtype).removeprefix("torch."))
    text = json.dumps(
        {kind: {name: " ".join(each) for name, each in table[kind].items()} for kind in table}, indent=1
    )
    TABLE.write_text(f"{text}\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
