"""What a rank captured: its part of each tensor, with the values in files."""

from __future__ import annotations

import ctypes
import enum
import io
import math
import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from xxhash import xxh3_128_hexdigest

from everyrank._core.compat.torch_modules import ShardPlacement
from everyrank._core.model.errors import UsageError


class Phase(enum.Enum):
    START = "starting weights"
    FORWARD = "forward"
    RECORD = "record"
    BACKWARD = "backward"
    """The gradient of an activation."""
    RESCALED = "rescaled"
    """A weight's gradient as it was before each rescaling, the last first."""
    GRADIENT = "gradient"
    """Captured at the optimizer's step. As a result, it is from before any clipping."""
    CLIPPED = "clipped"
    """Only as a result: the gradient at the step, where clipping has changed it."""
    TERM = "raw gradient"
    """A weight's gradient that no optimizer was seen to take, summed over a step's backward passes."""
    UPDATE = "update"


OF_GRADIENTS = (Phase.RESCALED, Phase.GRADIENT, Phase.CLIPPED, Phase.TERM)
"""The phases that hold a weight's gradient."""
AUTOGRAD = "autograd.result"
"""Stands for a tensor whose gradient `autograd.grad` gave, unless it is a weight."""
LOOSE = "optimizer"
"""Stands for the module of a parameter that no module has."""
Key = tuple[int, Phase, str]
"""A step, a phase and a tensor's name."""


@dataclass(frozen=True)
class Values:
    """A tensor on disk. Equal tensors share a file, so replicas take no room and are compared once."""

    path: str
    """Empty for a gradient that is None, which counts as zeros."""
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def save(cls, tensor: torch.Tensor, folder: str) -> Values:
        data = tensor.cpu().contiguous()
        content = (ctypes.c_char * data.nbytes).from_address(data.data_ptr())
        path = os.path.join(folder, xxh3_128_hexdigest(memoryview(content)))
        try:
            # Not `open`, whose calls the advice on files takes for the program's.
            with suppress(FileExistsError), io.BufferedWriter(io.FileIO(path, "x")) as file:
                file.write(content)
        except OSError as error:
            raise UsageError(
                f"The captured tensors cannot be written to {folder}: {error.strerror}. "
                "Train for fewer steps, or point TMPDIR to a disk with room."
            ) from None
        return cls(path, data.dtype, tuple(data.shape))

    def content(self) -> bytes:
        with io.FileIO(self.path) as file:
            return file.readall()

    def load(self) -> torch.Tensor:
        """In a dtype that holds the difference of two such values."""
        single = self.dtype in (torch.float32, torch.float16, torch.bfloat16)
        dtype = torch.float32 if single else torch.float64
        if not self.path:
            return torch.zeros(self.shape, dtype=dtype, device="cpu")
        stored = torch.from_file(self.path, False, math.prod(self.shape), dtype=self.dtype, device="cpu")
        return stored.view(self.shape).to(dtype)


@dataclass(frozen=True)
class Rescaling:
    factor: float | None
    """None for a clamp."""
    line: str = ""
    """Empty if it was not seen, and the factor was measured afterwards."""
    by_torchs_clipping: bool = False


@dataclass(frozen=True)
class Piece:
    step: int
    phase: Phase
    module: str
    part: str
    """Such as ``weight``, ``input``, ``input2`` or ``output``."""
    values: Values
    placement: ShardPlacement | None = None
    line: str = ""
    """Where the module was called, or the value recorded."""
    is_data: bool = False
    """An input that no module has computed."""
    is_buffer: bool = False
    after_draw: bool = False
    """Random numbers were drawn since the piece before."""
    requires_grad: bool = False
    in_training: bool = False
    """The model was called with gradients enabled."""
    is_leaf: bool = False
    """A gradient that the program itself gets, in `.grad` or from `autograd.grad`."""
    is_late: bool = False
    """Starting weights that were first seen once training had begun, and so may derive from it."""
    may_be_absent: bool = False
    """A copy of a weight in no module, which is known only by having once been equal to it."""
    span: range | None = None
    """The elements of this rank's flattened weight whose gradient this is, where it has only some."""
    rescaling: Rescaling | None = None
    """What was done to this gradient next."""
    reduced_by: str = ""
    """``AVG`` or ``SUM``, if the optimizer's step went on to reduce something large over the ranks."""

    @property
    def name(self) -> str:
        return f"{self.module}.{self.part}" if self.module else self.part

    @property
    def is_output(self) -> bool:
        return self.phase in (Phase.FORWARD, Phase.BACKWARD) and self.part.startswith("output")

    @property
    def label(self) -> str:
        """The name, by which a gradient is told from its parameter."""
        return f"{self.name}.grad" if self.phase in (Phase.BACKWARD, *OF_GRADIENTS) else self.name


@dataclass(frozen=True)
class Perturbation:
    """How a further run of the reference is disturbed, so that its distance from the first is the noise."""

    size: float = 0.0
    """Each parameter is changed at random by this fraction before its first use."""
    clipping: Mapping[int, float] = field(default_factory=dict)
    """By step: a factor for the clipped gradients, as another rounding of their norm gives."""


class Communication(NamedTuple):
    step: int
    op: str
    source: str
    """The file and the text of its line, which stay the same when other lines are added."""
    place: str
    nbytes: int


@dataclass
class Capture:
    """One rank's run."""

    pieces: list[Piece] = field(default_factory=list)
    """In the order of execution."""
    classes: dict[str, str] = field(default_factory=dict)
    """By the module's name."""
    steps: int = 0
    """How many times the optimizers stepped."""
    skipped: list[int] = field(default_factory=list)
    """The step's number, each time that a GradScaler skipped it."""
    ran_backward: bool = False
    calls: list[Communication] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    """The tracebacks of our own failures. Each cost the tensors that were being captured."""

    def by_tensor(self) -> dict[Key, list[Piece]]:
        """A module that is called several times in a step has a piece for each call."""
        found = defaultdict(list)
        for piece in self.pieces:
            found[piece.step, piece.phase, piece.name].append(piece)
        return dict(found)
