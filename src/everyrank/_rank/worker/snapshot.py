"""What a pooled rank puts back between two jobs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from everyrank._core.compat import torch_compiler, torch_groups, torch_tensors
from everyrank._rank.worker.process_state import change_environment


@dataclass
class _ProcessSettings:
    environment: dict[Any, Any]
    """In the form in which `os.environ` stores it, which is quick to copy and compare."""
    directory: str
    dtype: torch.dtype
    device: torch.device | None
    compiler: dict[Any, Any]

    @classmethod
    def now(cls) -> _ProcessSettings:
        environ: Any = os.environ
        return cls(
            environ._data.copy(),
            os.getcwd(),
            torch.get_default_dtype(),
            torch_tensors.default_device(),
            torch_compiler.settings(),
        )


def _decoded(environment: set[tuple[Any, Any]]) -> dict[str, str]:
    return {os.fsdecode(name): os.fsdecode(value) for name, value in environment}


class Snapshot:
    """The state before a job, plus whatever was set up during it to last."""

    def __init__(self) -> None:
        self._settings: _ProcessSettings | None = _ProcessSettings.now()
        self._groups = torch_groups.group_names()
        self._default = dist.group.WORLD

    @contextmanager
    def lasting(self) -> Iterator[None]:
        """What changes inside this block, as a fixture of a wider scope is set up, is not put back."""
        before, groups = _ProcessSettings.now(), torch_groups.group_names()
        try:
            yield
        finally:
            self._groups.update(torch_groups.group_names().items() - groups.items())
            if self._default is None and not groups:
                self._default = dist.group.WORLD
            if self._settings is not None:
                _carry_over(before, _ProcessSettings.now(), self._settings)

    def restore_settings(self) -> None:
        """Only the first call acts, so that a wider fixture's teardown after it is not undone."""
        wanted, self._settings = self._settings, None
        if wanted is None:
            return
        os.chdir(wanted.directory)
        found = _ProcessSettings.now()
        old, new = found.environment.items(), wanted.environment.items()
        change_environment(_decoded(old - new), _decoded(new - old))
        torch_compiler.restore(wanted.compiler)
        torch.set_default_dtype(wanted.dtype)
        if found.device != wanted.device:
            torch.set_default_device(wanted.device)

    def condition(self) -> object:
        """None if the groups cannot be put back; else a value on which all ranks must agree."""
        if dist.group.WORLD is not self._default:
            return None
        groups = torch_groups.group_names()
        # A name that is not a serial number would be given again, and meet its old keys in the store.
        if any(group not in self._groups and not name.isdigit() for group, name in groups.items()):
            return None
        return torch_groups.groups_made()

    def restore_groups(self) -> None:
        made = [group for group in torch_groups.group_names() if group not in self._groups]
        for group in made:
            dist.destroy_process_group(group)
        if made:
            # DTensor's cache would hand an equal mesh the names of the groups that are gone.
            torch_tensors.forget_sharding_plans()


def _carry_over(before: _ProcessSettings, after: _ProcessSettings, onto: _ProcessSettings) -> None:
    for name in before.environment.keys() - after.environment.keys():
        onto.environment.pop(name, None)
    onto.environment.update(after.environment.items() - before.environment.items())
    onto.compiler.update(
        {k: v for k, v in after.compiler.items() if k not in before.compiler or before.compiler[k] is not v}
    )
    for field in ("directory", "dtype", "device"):
        if getattr(before, field) != getattr(after, field):
            setattr(onto, field, getattr(after, field))
