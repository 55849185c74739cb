"""Prints how `cuda`, real or virtual, treats the operators of torch's OpInfo table: operators.py [NAME ...]

Each line is [operator, dtype, sample, aspect, answer]. A sample is named by a checksum of its shapes, so that
the lines of two versions of torch can be matched.
"""

import contextlib
import itertools
import json
import sys
import warnings
import zlib

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.int64
LEFT_OUT = "jiterator", "sparse.", "to_sparse"


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def answer(question):
    try:
        found = question()
        torch.cuda.synchronize()
    except Exception as error:
        return f"raises {type(error).__name__}: {str(error).partition(chr(10))[0][:90]}"
    return "ok" if found is None else found


@contextlib.contextmanager
def switched(setter, value):
    setter(value)
    try:
        yield
    finally:
        setter(type(value)())


class Trial:
    def __init__(self, operator, sample):
        self.operator, self.sample = operator, sample
        self.inputs = tensors_in(sample.input)
        self.differentiable = operator.supports_autograd and bool(self.inputs)
        self.on_gpu = [each for each in tensors_in(sample.input, sample.args, sample.kwargs) if each.is_cuda]

    @property
    def name(self):
        def outline(value):
            if isinstance(value, torch.Tensor):
                return list(value.shape)
            return value if isinstance(value, int) else type(value).__name__

        sample = self.sample
        outlines = tree_map(outline, [sample.input, list(sample.args), sample.kwargs])
        return format(zlib.crc32(repr(outlines).encode()), "08x")

    def run(self, change=lambda tensor: tensor):
        given = self.sample.input, self.sample.args, self.sample.kwargs
        first, others, keywords = tree_map_only(torch.Tensor, change, given)
        return tensors_in(self.operator(first, *others, **keywords))

    def result(self):
        return [[name_of(each.dtype), each.device.type, list(each.shape)] for each in self.run()]

    def backward(self):
        def leaf(tensor):
            return tensor.detach().requires_grad_(tensor is self.inputs[0] and tensor.is_floating_point())

        outputs = [each for each in self.run(leaf) if each.requires_grad]
        torch.autograd.backward(outputs, list(map(torch.ones_like, outputs)))

    def autocast(self):
        with torch.autocast("cuda", torch.bfloat16):
            return [name_of(each.dtype) for each in self.run()]

    def contiguous(self):
        return [each.is_contiguous() for each in self.run() if each.layout == torch.strided]

    def deterministic(self):
        with switched(torch.use_deterministic_algorithms, True):
            self.backward() if self.differentiable else self.run()

    def blocks(self):
        with switched(torch.cuda.set_sync_debug_mode, 2):
            try:
                self.run()
            except RuntimeError as error:
                return "synchronizing" in str(error)
        return False

    def last_on_host(self):
        self.run(lambda tensor: tensor.cpu() if tensor is self.on_gpu[-1] else tensor)

    def answers(self, dtype):
        yield "result", (result := answer(self.result))
        if isinstance(result, str):
            return
        usual = dtype == torch.float32
        movable = len(self.on_gpu) > 1 and self.on_gpu[-1].dim() > 0 and self.on_gpu[-1].numel() > 0
        for aspect, question, applies in (
            ("backward", self.backward, self.differentiable and dtype.is_floating_point),
            ("autocast", self.autocast, usual or dtype == torch.bfloat16),
            ("contiguous", self.contiguous, usual),
            ("deterministic", self.deterministic, usual),
            ("blocks the host", self.blocks, usual),
            ("last tensor on the host", self.last_on_host, usual and movable),
        ):
            if applies:
                yield aspect, answer(question)


def trials(operator, dtype):
    """The first and the last of twelve samples, and where possible ones that have elements."""
    torch.manual_seed(0)
    try:
        samples = list(itertools.islice(operator.sample_inputs("cuda", dtype), 12))
    except Exception:
        return []
    filled = [s for s in samples if all(each.numel() for each in tensors_in(s.input, s.args, s.kwargs))]
    samples = filled or samples
    return [Trial(operator, sample) for sample in samples[:: max(1, len(samples) - 1)]]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for operator, dtype in itertools.product(op_db, DTYPES):
        wanted = operator.full_name in sys.argv[1:] or not sys.argv[1:]
        for trial in trials(operator, dtype) if wanted and not operator.name.startswith(LEFT_OUT) else ():
            row = [operator.full_name, name_of(dtype), trial.name]
            for aspect, found in trial.answers(dtype):
                print(json.dumps([*row, aspect, found]))
