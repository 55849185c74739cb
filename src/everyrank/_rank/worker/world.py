"""The world as one rank sees it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from everyrank._core.model.errors import UsageError

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class World:
    """This rank's place among the others: the `world` fixture, and the first argument in `run`."""

    rank: int
    """This rank's number, from 0."""
    size: int
    """The number of ranks."""
    device: torch.device
    """This rank's device, which is already the current one."""
    backend: str
    """The backend's name, such as ``gloo``."""

    @property
    def group(self) -> ProcessGroup | None:
        """The default process group as it is now: None while there is none."""
        import torch.distributed as dist

        return dist.group.WORLD


joined: World | None = None


def current_world() -> World:
    """The `world` fixture's value, for helper code. Raises `UsageError` outside a rank."""
    if joined is None:
        raise UsageError(
            "There is no world here, because this code is not running in a rank. "
            "Mark the test with @pytest.mark.ranks(2), or call the code through everyrank.run()."
        )
    return joined
