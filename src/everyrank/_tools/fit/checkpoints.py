"""Saves and loads checkpoints without their large tensors, so that the host need not hold them."""

from __future__ import annotations

import dataclasses
import math
import mmap
import sys
from functools import partial
from typing import Any

import torch

from everyrank._core.compat import torch_memory, torch_training
from everyrank._core.system import patching
from everyrank._tools.fit.overlay import Overlay
from everyrank._virtual_gpu import hollow
from everyrank._virtual_gpu.hollow import Values

__tracebackhide__ = True

_MAP_NORESERVE = 0x4000


def install(overlay: Overlay) -> None:
    def diverting(at: int, plain: Any) -> Any:
        """These open their files in C++."""
        return lambda *given, **named: plain(
            *given[:at], overlay.for_writing(given[at]), *given[at + 1 :], **named
        )

    def mapping(plain: Any) -> Any:
        def from_file(filename: str, shared: bool = False, nbytes: int = 0) -> Any:
            if shared or not nbytes:
                return plain(overlay.for_writing(filename) if shared else filename, shared, nbytes)
            # Otherwise Linux refuses to map a file that is larger than its memory.
            with open(filename, "rb") as file:
                mapped = mmap.mmap(file.fileno(), nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE)
            return torch.frombuffer(mapped, dtype=torch.uint8).untyped_storage()

        return from_file

    def patch_safetensors(module: Any) -> None:
        def serialize_file(tensors: dict[str, Any], filename: Any, **named: Any) -> None:
            plain({}, overlay.for_writing(filename), **named)

        plain = module.serialize_file
        patching.replace(module, "serialize_file", serialize_file)

    save, load = torch_memory.archive_seams()
    patching.wrap(*save, lambda plain: lambda value, file, *more: plain(value, _Writer(file), *more))
    patching.wrap(*load, lambda plain: lambda file, *more, **named: plain(_Reader(file), *more, **named))
    patching.wrap(*torch_training.save_to_path(), partial(diverting, 1))
    for owner in torch_memory.script_classes():
        patching.wrap(owner, "save", partial(diverting, 1))
    patching.replace(torch.UntypedStorage, "from_file", staticmethod(mapping(torch.UntypedStorage.from_file)))
    patching.when_imported("safetensors.torch", patch_safetensors)
    for name in ("safetensors", "safetensors.torch"):
        patching.when_imported(name, lambda module: _open_on_host(module, overlay))
    module, name = torch_memory.distributed_save_seam()
    patching.when_imported(module, lambda saver: _patch_distributed(saver, name, overlay))


def _open_on_host(module: Any, overlay: Overlay) -> None:
    """safetensors maps a file for the host, and reads all of it for a GPU."""

    def safe_open(filename: Any, framework: str, device: Any = "cpu", **_: object) -> Any:
        file = plain(overlay.for_reading(filename), framework)
        return file if str(device) == "cpu" else _Moving(file, device)

    plain = module.safe_open
    patching.replace(module, "safe_open", safe_open)


def _patch_distributed(saver: Any, name: str, overlay: Overlay) -> None:
    """A sharded checkpoint takes all ranks to write, so none is written."""
    from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
    from torch.distributed.checkpoint.metadata import Metadata

    def save(*_: object, **__: object) -> Metadata:
        overlay.has_diverted = True
        return Metadata({})

    def finish_plan(planner: Any, plan: Any) -> Any:
        large = [item for item in plan.items if math.prod(item.lengths) > hollow.MOST_FLOATS]
        skipped = {id(item) for item in large if planner.resolve_tensor(item).is_floating_point()}
        for item in large:
            if id(item) in skipped:
                hollow.mark(planner.resolve_tensor(item), Values.ABSENT)
        return dataclasses.replace(plan, items=[item for item in plan.items if id(item) not in skipped])

    patching.replace(saver, name, save)
    patching.replace(DefaultLoadPlanner, "finish_plan", finish_plan)


class _Archive:
    def __init__(self, archive: Any) -> None:
        self._archive = archive

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)


class _Moving(_Archive):
    """An open file of safetensors, or a slice of one, whose tensors go to a device."""

    def __init__(self, archive: Any, device: Any) -> None:
        super().__init__(archive)
        self._device = device

    def __enter__(self) -> _Moving:
        return self

    def __exit__(self, *error: object) -> None:
        self._archive.__exit__(*error)

    def __getitem__(self, index: object) -> Any:
        return self._archive[index].to(self._device)

    def get_slice(self, name: str) -> _Moving:
        return _Moving(self._archive.get_slice(name), self._device)

    def get_tensor(self, name: str) -> Any:
        return self._archive.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._archive.offset_keys()}


class _Writer(_Archive):
    def write_record(self, name: str, data: Any, size: int) -> None:
        if isinstance(data, torch.UntypedStorage) and size > 8 * hollow.MOST_FLOATS:
            viewed = torch.empty(0, dtype=torch.uint8, device="cpu").set_(data)
            if hollow.values_of(viewed) == Values.ABSENT:
                data, size = b"", 0
        self._archive.write_record(name, data, size)


class _Reader(_Archive):
    def get_storage_from_record(self, name: str, size: int, kind: object) -> Any:
        dtype = torch_memory.dtype_being_loaded(sys._getframe(1))
        most = hollow.MOST_HOST_FLOATS if dtype.is_floating_point else hollow.MOST_INTEGERS
        # Wider integers are a data set, and bytes are quantized weights.
        is_large = size > most * dtype.itemsize and (dtype.is_floating_point or dtype.itemsize == 1)
        if not is_large and (size <= 8 * hollow.MOST_FLOATS or self._archive.get_record_size(name)):
            return self._archive.get_storage_from_record(name, size, kind)
        tensor = torch.empty(size, dtype=torch.uint8, device="cpu")
        hollow.mark(tensor, Values.ABSENT)
        return tensor
