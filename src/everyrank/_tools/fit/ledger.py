"""Notes each block of GPU memory: when it lived, what it held, and which module it belongs to."""

from __future__ import annotations

import bisect
import functools
import sys
import traceback
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.optim import Optimizer

from everyrank._core.compat import torch_memory, torch_modules, torch_tensors
from everyrank._core.system import frames
from everyrank._rank.inspection import modules
from everyrank._tools.fit import records
from everyrank._tools.fit.records import Growth, Memory, Moment, Sample
from everyrank._tools.fit.steps import Steps
from everyrank._virtual_gpu import hollow, memory_counts, runtime

_MOST_SAMPLES = 1500


@dataclass(slots=True, eq=False)
class _Block:
    size: int
    kind: str
    module: str
    moment: Moment
    allocated: int
    """This and the next are the card's, with this block."""
    reserved: int
    freed_at: int = sys.maxsize
    """How many blocks the card had had by then."""


class Ledger:
    """It has no hook in any module, so the compiler sees the program as it is. It reads the stack instead."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._blocks: dict[int, list[_Block]] = defaultdict(list)
        self._alive: dict[int, tuple[_Block, list[_Block]]] = {}
        self._paths: dict[int, str] = {}
        self._named: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self._roots: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self._owners: tuple[int, dict[int, str]] = -1, {}
        """A step, and each parameter's module then. It may have an optimizer for every one of them."""
        self._node_numbers: list[int] = []
        self._node_modules: list[str] = []
        self._awaiting_gradients: deque[tuple[nn.Parameter, str]] = deque(maxlen=8)

    def install(self) -> None:
        self._steps.around_update = self._label_optimizer
        hollow.watch_blocks(self._taken)

    def module_now(self) -> str:
        return self._look(sys._getframe())[0].module

    def communicated(self, tensors: Iterable[torch.Tensor]) -> None:
        for block in map(self._block_of, tensors):
            if (
                block
                and block.kind in (records.OTHER, records.ACTIVATIONS)
                and block.moment.phase != "forward"
            ):
                block.kind = records.BUFFERS

    def close(self) -> list[Memory]:
        """For each GPU that this rank has used, the fullest first."""
        for root in modules.LiveModules().roots():
            self._label_model(root)
        return sorted(map(self._memory_of, self._blocks), key=lambda memory: -memory.reserved)

    def _memory_of(self, device: int) -> Memory:
        blocks = self._blocks[device]
        peak = max(range(len(blocks)), key=lambda at: blocks[at].allocated)
        by_kind, by_module = Counter[str](), Counter[str]()
        for block in blocks[: peak + 1]:
            if block.freed_at > peak:
                by_kind[block.kind] += block.size
                by_module[block.module] += block.size
        # cuBLAS's workspaces, and what the allocator rounds up.
        by_kind[records.OTHER] += blocks[peak].allocated - by_kind.total()
        by_module.pop("", None)
        levels = memory_counts.levels(device)
        return Memory(
            str(runtime.physical_index(device)),
            levels.limit,
            blocks[peak].allocated,
            max(block.reserved for block in blocks),
            levels.retries,
            blocks[peak].moment,
            {kind: by_kind[kind] for kind in records.KINDS},
            dict(by_module.most_common()),
            _timeline(blocks),
            levels.reserved,
            _growth(blocks, self._steps.done) if self._steps.was_stopped else None,
        )

    def _taken(self, address: int, size: int, device: int, freed: list[int]) -> None:
        for gone in freed:
            if (entry := self._alive.pop(gone, None)) is not None:
                entry[0].freed_at = len(entry[1])
        moment, kind = self._look(sys._getframe())
        levels, blocks = memory_counts.levels(device), self._blocks[device]
        blocks.append(_Block(size, kind, moment.module, moment, levels.allocated, levels.reserved))
        self._alive[address] = blocks[-1], blocks
        if moment.phase == "forward":
            self._node_numbers.append(torch_memory.next_node_number())
            self._node_modules.append(moment.module)

    def _look(self, frame: FrameType | None) -> tuple[Moment, str]:
        """Where the program is, and what a new block most likely holds."""
        kind = ""
        while frame is not None and (code := frame.f_code) is not torch_memory.MODULE_CALL:
            kind = kind or _kind_made_by(code.co_filename, code.co_name)
            frame = frame.f_back
        node, steps = torch_memory.running_node(), self._steps
        module = self._path_of(frame) if frame else ""
        if node is not None:
            phase, likely = "backward", records.ACTIVATIONS
            module = module or self._maker_of(node)
            self._label_gradients(node, module)
        elif frame or (steps.is_forward and torch.is_grad_enabled()):
            phase, likely = "forward", records.ACTIVATIONS
            steps.pass_begins(forward=True)
        elif steps.is_updating:
            phase, likely = "optimizer", records.TEMPORARIES
        else:
            phase, likely = "other" if steps.current else "set-up", records.OTHER
        return Moment(steps.current, phase, frames.user_line(), module), kind or likely

    def _path_of(self, call: FrameType) -> str:
        innermost = torch_memory.called_module(call)
        if id(innermost) not in self._named:
            calls = [
                each for each, _ in traceback.walk_stack(call) if each.f_code is torch_memory.MODULE_CALL
            ]
            for root in map(torch_memory.called_module, reversed(calls)):
                if id(root) not in self._named:
                    self._roots[id(root)] = root
                    for path, module in modules.named_modules(root):
                        if self._named.setdefault(id(module), module) is module:
                            self._paths[id(module)] = _shown(path, module)
                    self._label_model(root, spare=records.BUFFERS)
        return self._paths[id(innermost)]

    def _maker_of(self, node: Any) -> str:
        at = bisect.bisect_right(self._node_numbers, torch_memory.number_of(node))
        return self._node_modules[at] if at < len(self._node_modules) else ""

    def _label_gradients(self, node: Any, module: str) -> None:
        """FSDP frees whole gradients long before the optimizer could be asked about them."""
        with torch_tensors.plain_tensors():
            for parameter, owner in self._awaiting_gradients:
                self._label(parameter.grad, records.GRADIENTS, owner)
        self._awaiting_gradients.extend((each, module) for each in torch_memory.parameters_after(node))

    def _label_model(self, root: nn.Module, spare: str = "") -> dict[int, str]:
        """Returns the module of each tensor, by its id."""
        owners = {}
        with torch_tensors.plain_tensors():
            for path, module in modules.named_modules(root):
                shown = _shown(path, module)
                for tensor in (torch_modules.parameters(module) | torch_modules.buffers(module)).values():
                    owners[id(tensor)] = shown
                    self._label(tensor, records.WEIGHTS, shown, spare)
                    self._label(tensor.grad if tensor.is_leaf else None, records.GRADIENTS, shown)
        return owners

    def _label_optimizer(self, optimizer: Optimizer) -> None:
        if self._owners[0] != self._steps.current:
            self._owners = self._steps.current, {}
            for root in list(self._roots.values()):
                self._owners[1].update(self._label_model(root))
        owners = self._owners[1]
        with torch_tensors.plain_tensors():
            for parameter in (each for group in optimizer.param_groups for each in group["params"]):
                module = owners.get(id(parameter), "")
                # What it updates beside a model's own weights is their copy in float32.
                self._label(parameter, records.STATE if owners else records.WEIGHTS, module, records.WEIGHTS)
                self._label(parameter.grad, records.GRADIENTS, module)
                for value in getattr(optimizer, "state", {}).get(parameter, {}).values():
                    self._label(value, records.STATE, module)

    def _label(self, tensor: object, kind: str, module: str, spare: str = "") -> None:
        for block in map(self._block_of, torch_memory.plain_parts(tensor)):
            if block is not None and block.kind != spare:
                # A flat buffer serves many modules.
                shared = block.kind == kind and block.module and block.module != module
                block.kind, block.module = kind, _common(block.module, module) if shared else module

    def _block_of(self, tensor: torch.Tensor) -> _Block | None:
        entry = self._alive.get(tensor.data_ptr() - int(tensor.storage_offset()) * tensor.itemsize)
        return entry and entry[0]


@functools.cache
def _kind_made_by(file: str, function: str) -> str:
    if torch_memory.makes_weights(file, function):
        return records.WEIGHTS
    return records.BUFFERS if torch_memory.makes_buffers(file, function) else ""


def _shown(path: str, module: nn.Module) -> str:
    return path.removesuffix(modules.WRAPPER).removesuffix(".") or type(modules.unwrapped(module)).__name__


def _common(one: str, other: str) -> str:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(one.split("."), other.split("."), strict=False))
    return ".".join(word for word, _ in pairs) or "(several)"


def _growth(blocks: list[_Block], steps: int) -> Growth | None:
    """What some places have kept in each of the last three steps, if the last had the highest peak."""
    peaks = Counter[int]()
    kept: dict[Moment, Counter[int]] = defaultdict(Counter)
    for block in blocks:
        step = block.moment.step
        peaks[step] = max(peaks[step], block.allocated)
        if block.freed_at == sys.maxsize:
            kept[block.moment._replace(step=0)][step] += block.size
    last = range(steps - 2, steps + 1)
    leaks = [Growth(min(sizes[step] for step in last), place.line) for place, sizes in kept.items()]
    gain = peaks[steps] - max((peaks[step] for step in range(1, steps)), default=0)
    nbytes = min(gain, sum(leak.nbytes for leak in leaks))
    return Growth(nbytes, max(leaks).line) if steps >= 3 and nbytes > 0 else None


def _timeline(blocks: list[_Block]) -> list[Sample]:
    """The highest of each few blocks."""
    freed = defaultdict(list)
    for block in blocks:
        freed[block.freed_at].append(block)
    each = -(-len(blocks) // _MOST_SAMPLES)
    now, samples, highest = dict.fromkeys(records.KINDS, 0), {}, Counter[int]()
    for at, block in enumerate(blocks):
        for gone in freed.get(at, ()):
            now[gone.kind] -= gone.size
        now[block.kind] += block.size
        if block.allocated > highest[at // each]:
            highest[at // each] = block.allocated
            *known, _ = now.values()
            by_kind = (*known, block.allocated - sum(known))
            samples[at // each] = Sample(block.moment.step, block.moment.phase, block.reserved, by_kind)
    return list(samples.values())
