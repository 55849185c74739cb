"""Saves and loads checkpoints without their large tensors, so that the host need not hold them."""

from __future__ import annotations

import ctypes
import dataclasses
import itertools
import json
import math
import mmap
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from everyrank._core.compat import torch_memory
from everyrank._core.system import patching
from everyrank._tools.fit.overlay import Overlay
from everyrank._virtual_gpu import hollow
from everyrank._virtual_gpu.hollow import Values

__tracebackhide__ = True

_MAP_NORESERVE = 0x4000
_MARK = b"Nothing was saved, since this was only a prediction."


def install(overlay: Overlay) -> None:
    def diverting(divert: Callable[[Any], Any], plain: Any) -> Any:
        def method(owner: object, *given: Any, **named: Any) -> Any:
            if "filename" in named:
                given = (named.pop("filename"),)
            return plain(owner, divert(given[0]), *given[1:], **named)

        return method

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
        def serialize_file(tensors: dict[str, Any], filename: Any, metadata: Any = None) -> None:
            # Older versions give dicts, and have copied the data by now.
            if any(isinstance(spec, dict) for spec in tensors.values()):
                plain(tensors, overlay.for_writing(filename), metadata=metadata)
            else:
                _write_with_holes(tensors, overlay.for_writing(filename), metadata)

        plain = module.serialize_file
        patching.replace(module, "serialize_file", serialize_file)

    save, load = torch_memory.archive_seams()
    patching.wrap(*save, lambda plain: lambda value, file, *more: plain(value, _Writer(file), *more))
    # A mapping of the whole file, as `mmap=True` asks for, would lack what `_Writer` has left out.
    patching.wrap(
        *load,
        lambda plain: lambda file, *more, overall_storage=None, **named: plain(_Reader(file), *more, **named),
    )
    for writer in torch_memory.native_writers():
        patching.wrap(*writer, partial(diverting, overlay.for_writing))
    patching.wrap(*torch_memory.native_reader(), partial(diverting, overlay.for_reading))
    patching.replace(torch.UntypedStorage, "from_file", staticmethod(mapping(torch.UntypedStorage.from_file)))
    patching.when_imported("safetensors.torch", patch_safetensors)
    for name in ("safetensors", "safetensors.torch"):
        patching.when_imported(name, lambda module: _open_on_host(module, overlay))
    patching.when_imported("torch.distributed.checkpoint", _patch_sharded)


def _write_with_holes(specs: dict[str, Any], path: str, metadata: dict[str, str] | None) -> None:
    """A file of safetensors whose large tensors take no room."""
    # The widest elements come first, so that all are aligned.
    names = sorted(specs, key=lambda name: -specs[name].data_len // max(1, math.prod(specs[name].shape)))
    spans = itertools.pairwise(itertools.accumulate((specs[name].data_len for name in names), initial=0))
    header: dict[str, Any] = {
        name: {"dtype": specs[name].dtype, "shape": specs[name].shape, "data_offsets": span}
        for name, span in zip(names, spans, strict=True)
    }
    text = json.dumps(header | ({"__metadata__": metadata} if metadata else {})).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for spec in (specs[name] for name in names):
            if math.prod(spec.shape) > (
                hollow.MOST_HOST_FLOATS if "F" in spec.dtype else hollow.MOST_INTEGERS
            ):
                file.seek(spec.data_len, os.SEEK_CUR)
            else:
                file.write(ctypes.string_at(spec.data_ptr, spec.data_len))
        file.truncate()


def _open_on_host(module: Any, overlay: Overlay) -> None:
    """safetensors maps a file for the host, and reads all of it for a GPU."""

    def safe_open(filename: Any, framework: str, device: Any = "cpu", **_: object) -> Any:
        file = plain(overlay.for_reading(filename), framework)
        return file if str(device) == "cpu" else _Moving(file, device)

    plain = module.safe_open
    patching.replace(module, "safe_open", safe_open)


def _patch_sharded(package: Any) -> None:
    """It takes all ranks to write one. So we write only a mark, and loading that changes nothing."""

    def save(state_dict: object, storage_writer: Any, *_: object, **__: object) -> object:
        if isinstance(folder := getattr(storage_writer, "path", None), Path):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / ".metadata").write_bytes(_MARK)
        return package.Metadata({})

    def loading(plain: Any) -> Any:
        def load(state_dict: object, storage_reader: Any, *more: object, **named: object) -> None:
            folder = getattr(storage_reader, "path", None)
            mark = folder / ".metadata" if isinstance(folder, Path) else None
            if mark is None or not mark.exists() or mark.read_bytes() != _MARK:
                plain(state_dict, storage_reader, *more, **named)

        return load

    def finish_plan(planner: Any, plan: Any) -> Any:
        large = [item for item in plan.items if math.prod(item.lengths) > hollow.MOST_FLOATS]
        skipped = {id(item) for item in large if planner.resolve_tensor(item).is_floating_point()}
        for item in large:
            if id(item) in skipped:
                hollow.mark(planner.resolve_tensor(item), Values.ABSENT)
        return dataclasses.replace(plan, items=[item for item in plan.items if id(item) not in skipped])

    saver, loader = torch_memory.sharded_checkpoint_seams(package)
    patching.replace(*saver, save)
    patching.wrap(*loader, loading)
    patching.replace(package.DefaultLoadPlanner, "finish_plan", finish_plan)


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
