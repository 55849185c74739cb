"""Takes any value apart into named leaves, which can be compared one by one."""

from __future__ import annotations

import ctypes
import dataclasses
import enum
import inspect
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set, ValuesView
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import torch

from everyrank._core.compat import torch_modules
from everyrank._core.model.errors import UsageError
from everyrank._rank.inspection.modules import named_modules, named_tensors
from everyrank._rank.inspection.tensors import awaited, is_dtensor

NUMBER = "number"
_ATOMS = (str, bytes, type(None), torch.dtype, torch.device, torch.layout, range)
# torch can neither compute with these dtypes nor unpickle them. No two values share a stand-in.
_STAND_INS = {
    torch.uint16: torch.int64,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
    torch.complex32: torch.complex64,
}
PIECE = 1 << 17
"""How many elements are worked on at once, so that the temporaries of a large tensor stay small."""


@dataclass(frozen=True, eq=False)
class Leaf:
    path: str
    kind: str
    """What must be equal before values are worth comparing, such as ``float32[2, 3]`` or ``list of 2``."""
    value: Any = None
    """A dense tensor, a number or a text. None for a container, whose items are leaves of their own."""
    part: tuple[int, ...] | None = ()
    """Which shard of a DTensor this is. Only equal parts are comparable; None holds nothing."""

    def digest(self) -> bytes:
        """Equal for equal values, whatever their strides, their NaNs' payloads and their zeros' signs."""
        value = self.value
        hashed = blake2b(digest_size=16)
        if isinstance(value, torch.Tensor):
            for piece in map(computable, pieces(value)):
                data = torch.view_as_real(piece) if piece.is_complex() else piece
                if data.is_floating_point():
                    data = torch.where(data.isnan(), torch.nan, data + 0.0)
                data = data.cpu().contiguous()
                hashed.update((ctypes.c_char * data.nbytes).from_address(data.data_ptr()))
        elif isinstance(value, float) and value.is_integer():
            hashed.update(hex(int(value)).encode())
        else:
            hashed.update((hex(value) if isinstance(value, int) else ascii(value)).encode())
        return hashed.digest()

    def copied(self) -> Leaf:
        """One that can be pickled, and that later writes do not change."""
        if not isinstance(self.value, torch.Tensor):
            return self
        return dataclasses.replace(self, value=computable(self.value).to("cpu", copy=True))


def pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views of at most `PIECE` elements that cover the tensor in order. Its shape alone decides the cuts."""
    if tensor.numel() <= PIECE:
        if tensor.numel():
            yield tensor
    elif (row := tensor.numel() // len(tensor)) <= PIECE:
        yield from tensor.split(PIECE // row)
    else:
        for inner in tensor:
            yield from pieces(inner)


def computable(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in a dtype that torch can compute with."""
    if tensor.is_floating_point() and tensor.element_size() == 1:
        return tensor.float()
    return tensor.to(_STAND_INS.get(tensor.dtype, tensor.dtype))


def flatten(value: object, path: str, *, whole: bool) -> list[Leaf]:
    """With `whole`, DTensors are put together, which is a collective. Without it, nothing is sent."""
    with torch.no_grad():
        return list(_Walk(whole).visit(value, path))


def module_tensors(module: torch.nn.Module, path: str) -> list[tuple[str, torch.Tensor]]:
    if any(torch_modules.is_first_fsdp(inner) for _, inner in named_modules(module)):
        raise UsageError(
            f"{path} holds flat shards that cannot be told apart. Pass its state_dict() instead."
        )
    return list(named_tensors(module, path))


def _type_name(value: object) -> str:
    return type(value).__qualname__


def _tensor_kind(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


class _Walk:
    def __init__(self, whole: bool) -> None:
        self._whole = whole
        self._above: dict[int, str] = {}
        self._inside_objects = 0

    def visit(self, value: Any, path: str) -> Iterator[Leaf]:
        if id(value) in self._above:
            yield Leaf(path, f"a reference to {self._above[id(value)]}")
            return
        self._above[id(value)] = path
        try:
            yield from self._parts(value, path)
        except UsageError:
            raise
        except (TypeError, ValueError, NotImplementedError, RecursionError) as error:
            raise UsageError(
                f"{path}, a {_type_name(value)}, cannot be compared: {error}. Pass tensors and plain data."
            ) from None
        finally:
            del self._above[id(value)]

    def _parts(self, value: Any, path: str) -> Iterator[Leaf]:
        numpy = sys.modules.get("numpy")
        if isinstance(value, torch.Tensor):
            yield from self._tensor(value, path)
        elif numpy is not None and isinstance(value, numpy.ndarray | numpy.generic):
            if value.dtype.kind in "biufc" and value.ndim:
                yield from self._tensor(torch.from_numpy(value.copy()), path)
            else:
                yield from self.visit(value.tolist(), path)
        elif isinstance(value, enum.Enum):
            yield Leaf(path, _type_name(value), repr(value))
        elif isinstance(value, (bool, *_ATOMS)):
            yield Leaf(path, _type_name(value), None if value is None else repr(value))
        elif isinstance(value, int | float | complex):
            plain: Any = next(kind for kind in (int, float, complex) if isinstance(value, kind))
            yield Leaf(path, NUMBER, plain(value))
        elif isinstance(value, torch.nn.Module):
            yield from self._module(value, path)
        elif isinstance(value, torch.optim.Optimizer):
            yield from self.visit(value.state_dict(), path)
        elif isinstance(value, Mapping):
            yield Leaf(path, "dict")
            yield from self._items(value.items(), path)
        elif isinstance(value, Set):
            yield Leaf(path, "set", f"{{{', '.join(sorted(map(self._label, value)))}}}")
        elif isinstance(value, list | tuple | ValuesView) or (
            # Such as `model.parameters()`. One that an object keeps is not ours to use up.
            inspect.isgenerator(value) and not self._inside_objects
        ):
            items = list(value)
            yield Leaf(path, f"{'tuple' if isinstance(value, tuple) else 'list'} of {len(items)}")
            for index, item in enumerate(items):
                yield from self.visit(item, f"{path}[{index}]")
        elif inspect.isclass(value) or inspect.isfunction(value) or inspect.ismodule(value):
            line = f", line {value.__code__.co_firstlineno}" if inspect.isfunction(value) else ""
            name = getattr(value, "__qualname__", value.__name__)
            yield Leaf(path, "code", f"{name} of {getattr(value, '__module__', 'a module')}{line}")
        else:
            self._inside_objects += 1
            yield from self._object(value, path)
            self._inside_objects -= 1

    def _tensor(self, tensor: Any, path: str) -> Iterator[Leaf]:
        if is_dtensor(tensor):
            yield from self._tensor(tensor.full_tensor(), path) if self._whole else self._shard(tensor, path)
            return
        tensor = awaited(tensor)
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            raise UsageError(
                f"{path} has no values yet, so there is nothing to compare. Initialise it first."
            )
        if tensor.is_nested:
            yield from self.visit(list(tensor.unbind()), path)
        elif hasattr(tensor, "__tensor_flatten__"):
            yield Leaf(path, f"{_type_name(tensor)} of {_tensor_kind(tensor)}")
            for name in tensor.__tensor_flatten__()[0]:
                yield from self.visit(getattr(tensor, name), f"{path}.{name}")
        elif tensor.layout is not torch.strided:
            entries = tensor.to_sparse().coalesce()
            yield Leaf(path, f"sparse {_tensor_kind(tensor)}")
            yield from self._tensor(entries.indices(), f"{path}.indices()")
            yield from self._tensor(entries.values(), f"{path}.values()")
        else:
            plain = tensor.detach().resolve_conj().resolve_neg().as_subclass(torch.Tensor)
            yield Leaf(path, _tensor_kind(tensor), tensor.dequantize() if tensor.is_quantized else plain)

    def _shard(self, tensor: Any, path: str) -> Iterator[Leaf]:
        placements = ", ".join(map(repr, tensor.placements))
        mesh = tensor.device_mesh
        yield Leaf(path, f"DTensor {_tensor_kind(tensor)}, {placements} on a mesh of {list(mesh.shape)}")
        place = mesh.get_coordinate()
        if place is None:
            yield Leaf(f"{path}.to_local()", "nothing", part=None)
            return
        part = tuple(at for at, how in zip(place, tensor.placements, strict=True) if not how.is_replicate())
        for leaf in self._tensor(tensor.to_local(), f"{path}.to_local()"):
            yield dataclasses.replace(leaf, part=part)

    def _module(self, module: torch.nn.Module, path: str) -> Iterator[Leaf]:
        yield Leaf(path, "module")
        for name, tensor in module_tensors(module, path):
            yield from self.visit(tensor, name)
        for name, inner in named_modules(module, path):
            if type(inner).get_extra_state is not torch.nn.Module.get_extra_state:
                yield from self.visit(inner.get_extra_state(), f"{name}.get_extra_state()")

    def _items(self, items: Iterable[tuple[object, object]], path: str) -> Iterator[Leaf]:
        seen: Counter[str] = Counter()
        labelled = [(self._label(key), item) for key, item in items]
        # The collectives that put DTensors together must come in the same order on every rank.
        order = sorted(range(len(labelled)), key=lambda at: labelled[at][0])
        leaves = {}
        for at in order:
            label, item = labelled[at]
            seen[label] += 1
            repeat = f" #{seen[label]}" if seen[label] > 1 else ""
            leaves[at] = list(self.visit(item, f"{path}[{label}{repeat}]"))
        for at in range(len(labelled)):
            yield from leaves[at]

    def _label(self, key: object) -> str:
        """Names a key by its content, since a default repr holds an address."""
        if isinstance(key, (int, float, enum.Enum, *_ATOMS)):
            return repr(key)
        if isinstance(key, tuple):
            return f"({', '.join(map(self._label, key))})"
        content = sorted((leaf.path, leaf.kind, leaf.digest()) for leaf in self.visit(key, ""))
        return f"<{_type_name(key)} {blake2b(ascii(content).encode(), digest_size=8).hexdigest()}>"

    def _object(self, value: Any, path: str) -> Iterator[Leaf]:
        """By what pickle would save of it. Pickle's bytes would differ with the order of its dicts."""
        yield Leaf(path, _type_name(value))
        if dataclasses.is_dataclass(value):
            for field in dataclasses.fields(value):
                if field.compare:
                    yield from self.visit(getattr(value, field.name), f"{path}.{field.name}")
            return
        recipe = sys.modules["copyreg"].dispatch_table.get(type(value), lambda _: value.__reduce_ex__(4))(
            value
        )
        if isinstance(recipe, str):
            yield Leaf(f"{path}.__name__", "str", recipe)
            return
        _, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
        if arguments := [argument for argument in arguments or () if argument is not type(value)]:
            yield from self.visit(arguments, f"{path}.<arguments>")
        if isinstance(state, dict) and all(isinstance(name, str) for name in state):
            for name in sorted(state):
                yield from self.visit(state[name], f"{path}.{name}")
        elif state is not None:
            yield from self.visit(state, f"{path}.<state>")
        if items is not None:
            yield from self.visit(list(items), f"{path}.<items>")
        if pairs is not None:
            yield from self._items(pairs, path)
