"""Notices a rank that has a GPU of its own and also puts memory on another rank's."""

from __future__ import annotations

import os
from typing import Any

import torch

from everyrank._core.system import frames
from everyrank._core.system.patching import wrap
from everyrank._virtual_gpu import reporting

_selected: dict[int, str] = {}
_first_memory: dict[int, str] = {}
_told: set[int] = set()
_given: dict[int, str] = {}
"""The device that ``torch.accelerator`` selected, as it does for a marked test, until another is selected."""


def install() -> None:
    def around(plain: Any) -> Any:
        def set_device_index(index: int) -> None:
            plain(index)
            _given.clear()
            _given[index] = frames.user_line() or "the start of the test"

        return set_device_index

    wrap(torch._C, "_accelerator_setDeviceIndex", around)


def reset() -> None:
    for record in (_given, _selected, _first_memory, _told):
        record.clear()


def note_selection(index: int, visible: int) -> None:
    _given.clear()
    if index not in _selected:
        _selected[index] = reporting.user_line()
        _judge(visible)


def selected_at(index: int) -> str:
    """The line that first selected this device, if one has."""
    return _selected.get(index) or _given.get(index, "")


def note_memory(index: int, visible: int) -> None:
    _first_memory[index] = reporting.user_line()
    _judge(visible)


def _judge(visible: int) -> None:
    place = os.environ.get("LOCAL_RANK", ""), os.environ.get("LOCAL_WORLD_SIZE", "")
    if not all(map(str.isdecimal, place)):
        return
    own, neighbours = map(int, place)
    claimed = _selected.get(own) or _given.get(own) or _first_memory.get(own)
    # With two GPUs for each rank, those above its own may well be its own too.
    taken = own if visible >= 2 * neighbours else neighbours
    for index, line in list(_first_memory.items()):
        if claimed and index != own and index < taken and index not in _told:
            _told.add(index)
            details = (
                f"cuda:{index} first gets memory at {line}",
                f"cuda:{own} is taken as its own at {claimed}",
                "On real GPUs that costs the other rank a CUDA context as well as the tensors. Call "
                "torch.cuda.set_device first, give torch.load a map_location, and move tensors to the CPU "
                "before gathering them as objects.",
            )
            summary = f"memory is put on cuda:{index}, which is another rank's GPU."
            reporting.report("foreign-device", summary, details)
