"""A backend that passes every case, and the flaws that can be put into it.

Real gloo moves the bytes. Importing this module registers `flawed`, and the variable FLAW names its flaw.
"""

from __future__ import annotations

import functools
import os
import pickle
import signal
import threading
import time
from collections import deque
from concurrent import futures
from datetime import timedelta

import torch
import torch.distributed as dist

Op = dist.ReduceOp
COMBINE = [
    (Op.SUM, torch.add),
    (Op.AVG, torch.add),
    (Op.PRODUCT, torch.mul),
    (Op.MIN, torch.minimum),
    (Op.MAX, torch.maximum),
    (Op.BAND, torch.bitwise_and),
    (Op.BOR, torch.bitwise_or),
    (Op.BXOR, torch.bitwise_xor),
]
# In torch 2.6, C++ that holds a work does not keep its Python half alive.
RECENT_WORK = deque(maxlen=100)


def flaw(name):
    return os.environ.get("FLAW") == name


class Done(dist.Work):
    """Work whose last step, if any, is taken by whoever first asks for its end."""

    def __init__(self, result=None, finish=None, source=None, pending=None):
        super().__init__()
        RECENT_WORK.append(self)
        self._result, self._finish, self._source, self._pending = result, finish, source, pending

    def wait(self, timeout=None):
        if timeout and self._pending and not futures.wait([self._pending], timeout.total_seconds()).done:
            raise TimeoutError
        if not flaw("early-wait"):
            self._complete()
        return True

    def get_future(self):
        if not flaw("early-future"):
            self._complete()
        future = torch.futures.Future()
        future.set_result(self._result)
        return future

    def _source_rank(self):
        return self._source

    def _complete(self):
        finish, self._finish = self._finish, None
        if finish:
            finish()


def require(condition, what):
    if not condition and not flaw("no-validation"):
        raise ValueError(f"invalid {what}")


def write(tensor, value):
    with torch.no_grad():
        if flaw("ignored-strides") or flaw("ignored-offset"):
            offset = 0 if flaw("ignored-offset") else tensor.storage_offset()
            tensor = tensor.as_strided((tensor.numel(),), (1,), offset)
        if flaw("one-too-many") and tensor.storage_offset():
            tensor.as_strided((1,), (1,), tensor.storage_offset() + tensor.numel()).zero_()
        if flaw("dropped-tail") and tensor.numel() > 2**18:
            tensor, value = tensor[: 2**18], value[: 2**18]
        if flaw("accumulates"):
            value = value.reshape(tensor.shape) + tensor
        tensor.copy_(value if tensor.is_sparse else value.reshape(tensor.shape))


def raw(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)


class Flawed(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        if flaw("no-start"):
            raise RuntimeError("no licence")
        if flaw("slow-to-connect") and rank == 1:
            time.sleep(0.6)
        self._gloo = dist.ProcessGroupGloo(
            store, rank, size, timedelta(hours=1) if flaw("no-timeout") else timeout
        )
        self._name = ""
        self._closed = self._deaf = False
        self._thread = futures.ThreadPoolExecutor(1)

    def getBackendName(self):
        return "flawed"

    def _set_group_name(self, name):
        self._name = name

    @property
    def group_name(self):
        return self._name

    def _get_backend(self, device):
        return self

    def shutdown(self):
        if flaw("crashes-at-the-end"):
            os.abort()

    def _everyones(self, value):
        """Every collective is this, and then some arithmetic."""
        return self._start(value).result()

    def _start(self, value):
        if self._closed:
            raise RuntimeError("the group is closed")
        return self._thread.submit(self._exchange, pickle.dumps(_portable(value)))

    def _exchange(self, message):
        data = torch.frombuffer(bytearray(message), dtype=torch.uint8)
        sizes = [torch.zeros(1, dtype=torch.int64) for _ in range(self.size())]
        self._gloo.allgather([sizes], [torch.tensor([len(data)])]).wait()
        parts = [torch.empty(int(max(sizes)), dtype=torch.uint8) for _ in sizes]
        self._gloo.allgather([parts], [torch.cat([data, parts[0][len(data) :]])]).wait()
        return [_restored(pickle.loads(part.numpy().tobytes())) for part in parts]

    def _combine(self, values, op):
        if flaw("ignored-op"):
            op = Op.SUM
        if flaw("forgotten-rank"):
            values = values[:-1]
        dtype = values[0].dtype
        if flaw("narrow-arithmetic") and dtype == torch.float64:
            values = [value.float() for value in values]
        total = functools.reduce(next(how for known, how in COMBINE if op == known), values)
        if op == Op.AVG:
            total = total / (dist.get_world_size() if flaw("average-over-world") else len(values))
        return total.to(dtype)

    def _root(self, options):
        require(0 <= options.rootRank < self.size(), "root")
        return 0 if flaw("ignored-root") else options.rootRank % self.size()

    def allreduce(self, tensors, options=None):
        op, first = options.reduceOp if options else Op.SUM, tensors[0]
        if flaw("crashes") and first.dtype == torch.int8 and self.rank() == 1:
            os.kill(os.getpid(), signal.SIGSEGV)
        if flaw("hangs") and first.dtype == torch.int8:
            threading.Event().wait()
        if flaw("refusal-closes-group") and first.dtype == torch.int8:
            self._closed = True
        if first.dtype == torch.int8 and (self._closed or (flaw("one-rank-refuses") and self.rank() == 1)):
            raise RuntimeError("no int8")
        if flaw("no-all-reduce"):
            raise NotImplementedError("allreduce")
        if flaw("typo") and first.dtype == torch.int8:
            raise KeyError(first.dtype)
        if flaw("first-tensor-only"):
            tensors = tensors[:1]
        pending = self._latest = self._start(tensors)

        def finish():
            arrived = (self._latest if flaw("shared-buffer") else pending).result()
            total = self._combine([each for own in arrived for each in own], op)
            if not (flaw("sparse-unreduced") and first.is_sparse):
                for tensor in tensors:
                    write(tensor, total)

        return Done([torch.zeros_like(first)] if flaw("empty-future") else tensors, finish, pending=pending)

    def allreduce_coalesced(self, tensors, options):
        for tensor in tensors:
            self.allreduce([tensor], options).wait()
        return Done(tensors)

    def broadcast(self, tensors, options):
        value = self._everyones(tensors)[self._root(options)][options.rootTensor]
        for tensor in tensors:
            write(tensor, value)
        return Done(tensors)

    def reduce(self, tensors, options):
        if self._root(options) != self.rank():
            tensors = [tensors[0].clone()]
        return self.allreduce(tensors, options)

    def allgather(self, outputs, inputs, options=None):
        require(len(outputs[0]) == self.size() * len(inputs), "list")
        require(outputs[0][0].dtype == inputs[0].dtype, "dtype")
        values = [each for own in self._everyones(inputs) for each in own]
        if flaw("swapped-ranks"):
            values[:2] = values[1::-1]
        for output in outputs:
            for tensor, value in zip(output, values, strict=False):
                write(tensor, value)
        if flaw("clobbered-input"):
            inputs[0].zero_()
        return Done(outputs[0])

    def allgather_coalesced(self, outputs, inputs, options=None):
        for index, tensor in enumerate(inputs):
            self.allgather([[own[index] for own in outputs]], [tensor])
        return Done()

    def all_gather_single(self, output, tensor, options=None):
        require(output.dtype == tensor.dtype, "dtype")
        write(output, torch.stack(self._everyones(tensor)))
        return Done([output])

    def all_gather_single_coalesced(self, outputs, inputs, options=None):
        for output, tensor in zip(outputs, inputs, strict=True):
            self.all_gather_single(output, tensor)
        return Done(outputs)

    def gather(self, outputs, inputs, options):
        self._root(options)
        return self.allgather(outputs or [[torch.empty_like(inputs[0])] * self.size()], inputs)

    def scatter(self, outputs, inputs, options):
        root = self._root(options)
        write(outputs[0], self._everyones(inputs)[root][0][self.rank()])
        return Done(outputs)

    def reduce_scatter(self, outputs, inputs, options):
        require(len(inputs[0]) == self.size(), "list")
        own = 0 if flaw("first-shard-for-all") else self.rank()
        write(
            outputs[0], self._combine([parts[own] for parts in self._everyones(inputs[0])], options.reduceOp)
        )
        return Done(outputs)

    def reduce_scatter_single(self, output, tensor, options):
        return self.reduce_scatter([output], [list(tensor.reshape(self.size(), *output.shape))], options)

    def reduce_scatter_single_coalesced(self, outputs, inputs, options):
        for output, tensor in zip(outputs, inputs, strict=True):
            self.reduce_scatter_single(output, tensor, options)
        return Done(outputs)

    def alltoall(self, outputs, inputs, options=None):
        require(len(inputs) == self.size(), "list")
        if flaw("refusal-deafens") and inputs[0].dtype in (torch.float16, torch.int16, torch.int8):
            self._deaf = self._deaf or inputs[0].dtype == torch.int16
            raise RuntimeError("no such dtype")
        if self._deaf:
            return Done(outputs)
        for output, parts in zip(outputs, self._everyones(inputs), strict=False):
            write(output, parts[self.rank()])
        return Done(outputs)

    def all_to_all_single(self, output, tensor, output_splits, input_splits, options=None):
        require(
            len(input_splits) == self.size() if input_splits else len(tensor) % self.size() == 0, "splits"
        )
        parts = tensor.split(input_splits) if input_splits else tensor.tensor_split(self.size())
        received = [own[self.rank()] for own in self._everyones(list(parts))]
        write(output, torch.cat(received[::-1] if flaw("reversed-exchange") else received))
        return Done([output])

    # Their names before torch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts=None):
        if flaw("open-barrier"):
            return Done()
        self._everyones(None)
        return Done()

    def send(self, tensors, peer, tag):
        return Done(tensors, self._gloo.send([raw(tensors[0])], peer, 0 if flaw("ignored-tag") else tag).wait)

    def recv(self, tensors, peer, tag):
        buffer = raw(tensors[0])
        work = self._gloo.recv([buffer], peer, 0 if flaw("ignored-tag") else tag)
        return Done(tensors, lambda: (work.wait(), write(tensors[0], buffer.view(tensors[0].dtype))))

    def recv_anysource(self, tensors, tag):
        work = self._gloo.recv_anysource(tensors, tag)
        work.wait()
        return Done(
            tensors, source=(self.rank() + 1) % self.size() if flaw("wrong-sender") else work._source_rank()
        )


def _portable(value):
    """pickle cannot take every dtype, and would take all of a view's storage."""
    if isinstance(value, list):
        return [_portable(each) for each in value]
    return (
        value
        if value is None
        else (raw(value.to_dense()).numpy(), value.dtype, value.shape, value.sparse_dim())
    )


def _restored(value):
    if not isinstance(value, tuple):
        return value and [_restored(each) for each in value]
    data, dtype, shape, sparse = value
    tensor = torch.tensor(data).view(dtype).reshape(shape) if data.size else torch.empty(shape, dtype=dtype)
    return tensor.to_sparse(sparse) if sparse else tensor


dist.Backend.register_backend("flawed", Flawed, devices=["cpu"])
