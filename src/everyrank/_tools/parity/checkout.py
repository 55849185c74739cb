"""The job that runs a script in another checkout of its project."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from everyrank._core.model.errors import UsageError
from everyrank._core.system import frames

if TYPE_CHECKING:
    from everyrank._rank.worker.job import Job
    from everyrank._rank.worker.link import Link
    from everyrank._rank.worker.snapshot import Snapshot
    from everyrank._rank.worker.world import World


@dataclass(frozen=True)
class InCheckout:
    job: Job
    home: Path
    """The current folder, for which `folder` stands."""
    folder: Path

    def counterpart(self, path: str) -> str:
        """Of a path in the project. An environment inside the project serves both checkouts."""
        real = Path(os.path.realpath(path))
        is_code = real.is_relative_to(self.home) and frames.kinds[os.path.join(real, "")] == frames.USER
        # One checkout may lie inside the other, as a work tree often does.
        is_there = real.is_relative_to(self.folder) and self.folder.is_relative_to(self.home)
        if not is_code or is_there or frames.PACKAGE.startswith(os.path.join(real, "everyrank")):
            return path
        return str(self.folder / real.relative_to(self.home))

    def load(self) -> None:
        # An editable install or PYTHONPATH leads to this checkout's code.
        sys.path[:] = [*map(self.counterpart, sys.path), str(self.folder), str(self.folder / "src")]
        os.chdir(self.folder)
        self.job.load()

    def run(self, world: World, link: Link, snapshot: Snapshot | None) -> None:
        self.job.run(world, link, snapshot)
        with link.reporting():
            for module in list(sys.modules.values()) if link.healthy else ():
                file = getattr(module, "__dict__", {}).get("__file__")
                if (
                    isinstance(file, str)
                    and self.counterpart(file) != file
                    and os.path.isfile(self.counterpart(file))
                ):
                    raise UsageError(
                        f"The reference imported {file}, and not its own in {self.folder}, so that file "
                        "would be compared with itself. Put its folder on PYTHONPATH."
                    )

    def retire(self, link: Link) -> None:
        self.job.retire(link)
