"""Watches a rank's modules and optimizers, and saves what passes through them."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from everyrank._core.compat import torch_modules, torch_tensors, torch_training
from everyrank._core.compat.torch_modules import ShardPlacement
from everyrank._core.system import frames, patching
from everyrank._rank.assertions.in_rank import own_calls
from everyrank._rank.assertions.leaves import NUMBER, flatten
from everyrank._rank.inspection.tensors import awaited, is_dtensor, tensors_in
from everyrank._rank.tap.wrappers import hide_from_compiler
from everyrank._tools.parity.master_copies import pair_masters
from everyrank._tools.parity.module_names import ModuleNames, Weight
from everyrank._tools.parity.pieces import Capture, Phase, Piece, Values
from everyrank._virtual_gpu import unobserved

if TYPE_CHECKING:
    from everyrank._rank.worker.world import World

_STORED = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool, torch.int32, torch.int64)


class Capturer:
    """With a `perturbation`, it changes each parameter at random by that fraction before its first use."""

    def __init__(self, folder: str, perturbation: float = 0.0) -> None:
        self._folder, self._perturbation = folder, perturbation
        self._capture = Capture()
        self._names = ModuleNames()
        self._latest: dict[Weight, Values | None] = {}
        self._starts: dict[Weight, Values | None] = {}
        self._masters: dict[int, torch.Tensor] = {}
        """By a parameter's id: the copy of it that an optimizer holds."""
        self._held: set[int] = set()
        """The ids of all that the optimizers hold."""
        self._step_calls = 0
        self._perturbed: set[int] = set()
        self._thread = threading.local()
        self._records: Counter[str] = Counter()
        self._steps_begun = 0
        self._gradients: dict[Weight, Piece] = {}
        """This step's."""
        self._step_ended = False
        self._first_call = True
        self._generators: dict[torch.device, torch.Tensor] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        hide_from_compiler(sys.modules[__name__])
        with ExitStack() as stack:
            stack.callback(torch_modules.around_calls(self._enter, self._leave))
            stack.callback(patching.wrap(torch.amp.GradScaler, "step", self._noting_skips))
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            yield

    def _noting_skips(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            before = self._step_calls
            result = step(*args, **kwargs)
            if self._step_calls == before:
                self._capture.skipped.append(self._capture.steps)
            return result

        return noted

    def finish(self) -> Capture:
        if not self._capture.steps and not self._step_ended:
            # The program has no optimizer of torch's, so its gradients can be captured only now.
            for weight in self._latest:
                if weight.parameter is not None and weight.gradient() is not None:
                    self._save_gradient(weight)
        self._end_step()
        return self._capture

    def add(self, world: World | None, name: str | None, value: object, line: str = "") -> None:
        """Takes the values of `record`."""
        assert name is not None
        self._records[name] += 1
        with own_calls():
            leaves = flatten(value, name, whole=True)
        for leaf in leaves:
            if isinstance(leaf.value, torch.Tensor):
                tensor = leaf.value
            elif leaf.kind == NUMBER:
                exact = isinstance(leaf.value, int) and abs(leaf.value) < 2**53
                tensor = torch.tensor(leaf.value, dtype=torch.int64 if exact else None, device="cpu")
            elif leaf.value is not None:
                tensor = torch.tensor(list(leaf.digest()), device="cpu")
            else:
                continue
            self._save(Phase.RECORD, "", f"{leaf.path}#{self._records[name]}", tensor, line=line)

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        # A forward pass inside the backward pass is a checkpoint's, which repeats one that we have.
        if torch_tensors.backward_pass() is not None or (line := _call_site()) is None:
            return False
        if self._step_ended:
            self._end_step()
        if id(module) not in self._names.known:
            if isinstance(module, torch.fx.GraphModule) and next(module.parameters(), None) is None:
                # The compiler made it.
                return False
            self._names.discover(module)
        self._save_new_weights()
        name, inner = self._names.known[id(module)]
        calls = vars(self._thread).setdefault("calls", [])
        # Pipelines put an Identity in the place of each module that another stage has.
        if isinstance(inner, nn.Identity) or (calls and calls[-1][0] is inner):
            return False
        self._capture.classes[name] = type(inner).__name__
        places = _argument_places(type(inner).forward)
        for place, value in (*enumerate(args), *((places.get(key, key), v) for key, v in kwargs.items())):
            for part, tensor in tensors_in(value, _numbered("input", place)):
                computed = tensor.is_floating_point() and (
                    tensor.requires_grad or not torch.is_grad_enabled()
                )
                is_data = not calls and (self._first_call or not computed)
                self._save(Phase.FORWARD, name, part, tensor, line=line, is_data=is_data)
        self._first_call = False
        calls.append((inner, name, line))
        return True

    def _leave(self, output: object) -> None:
        _, name, line = self._thread.calls.pop()
        # A parallel layer often returns a tuple where the plain one returns the first item alone.
        for place, value in enumerate(output if isinstance(output, tuple | list) else [output]):
            for part, tensor in tensors_in(value, _numbered("output", place)):
                self._save(Phase.FORWARD, name, part, tensor, line=line)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        self._steps_begun += 1
        self._step_calls += 1
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._save_gradients(optimizer)
            return None
        pending = [optimizer]

        def closure_then_save() -> Any:
            loss = closure()
            if pending:
                self._save_gradients(pending.pop())
            return loss

        if len(args) > 1:
            return (args[0], closure_then_save, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_save}

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            self._steps_begun -= 1
            self._step_ended |= not self._steps_begun

    def _save_gradients(self, optimizer: Any) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if new := [parameter for parameter in parameters if id(parameter) not in self._held]:
            self._held.update(map(id, new))
            self._name_parameters(new)
        self._save_new_weights()
        held = {
            id(parameter) for parameter in parameters if parameter.requires_grad or parameter.grad is not None
        }
        weights = [w for w in self._latest if id(self._masters.get(id(w.parameter), w.parameter)) in held]
        if self._step_ended and self._steps_begun == 1 and not self._gradients.keys().isdisjoint(weights):
            self._end_step()
        for weight in weights:
            self._save_gradient(weight)

    def _name_parameters(self, parameters: list[Any]) -> None:
        if not (loose := self._names.discover_parameters(parameters)):
            return
        self._save_new_weights()
        starts = {
            weight.parameter: start
            for weight, start in self._starts.items()
            if start and type(weight.parameter) is nn.Parameter and id(weight.parameter) not in self._held
        }
        with unobserved():
            for parameter, master in pair_masters(loose, starts, self._folder):
                self._masters[id(parameter)] = master
                if self._perturbation:
                    master.data.copy_(parameter.data.reshape(master.shape))
        masters = set(map(id, self._masters.values()))
        self._names.add_loose([parameter for parameter in loose if id(parameter) not in masters])

    def _save_gradient(self, weight: Weight) -> None:
        pieces, values = self._capture.pieces, self._latest[weight]
        # An optimizer may step an inner one, and the gradient that the inner one gets counts.
        if earlier := self._gradients.pop(weight, None):
            del pieces[next(at for at in reversed(range(len(pieces))) if pieces[at] is earlier)]
        master = self._masters.get(id(weight.parameter))
        if (gradient := weight.gradient() if master is None else master.grad) is not None:
            gradient = gradient if master is None else gradient.reshape(weight.parameter.shape)
            values = self._save_weight(Phase.GRADIENT, weight, gradient)
        elif values is not None:
            absent = dataclasses.replace(values, path="")
            pieces.append(Piece(self._capture.steps, Phase.GRADIENT, weight.module, weight.part, absent))
        if values is not None:
            self._gradients[weight] = pieces[-1]

    def _save_new_weights(self) -> None:
        if len(self._latest) == len(self._names.weights):
            return
        new = [w for w in self._names.weights.values() if w not in self._latest and _has_values(w.tensor())]
        for weight in new:
            self._starts[weight] = self._latest[weight] = self._save_weight(
                Phase.START, weight, weight.tensor()
            )
        if self._perturbation:
            with unobserved():
                for weight in new:
                    self._perturb(weight)
            # A second start, from which this run's updates are measured.
            for weight in new:
                self._latest[weight] = self._save_weight(Phase.START, weight, weight.tensor())

    def _perturb(self, weight: Weight) -> None:
        found = None if weight.parameter is None else _local(weight.tensor())
        if (
            found
            and found[0].numel()
            and found[0].is_floating_point()
            and found[0].data_ptr() not in self._perturbed
        ):
            tensor = found[0].data
            self._perturbed.add(tensor.data_ptr())
            generator = torch.Generator().manual_seed(zlib.crc32(f"{weight.module}.{weight.part}".encode()))
            factor = torch.randn(tensor.shape, generator=generator, dtype=torch.float32, device="cpu")
            tensor.copy_(tensor + tensor * factor.mul_(self._perturbation).to(tensor.device))

    def _end_step(self) -> None:
        """As late as can be, since a sharded optimizer's weights reach the other ranks after its step."""
        for weight, before in self._latest.items():
            now = self._latest[weight] = self._save_weight(Phase.UPDATE, weight, weight.tensor())
            if now is not None and now == before and not self._step_ended:
                self._capture.pieces.pop()
        self._capture.steps += self._step_ended
        self._gradients.clear()
        self._step_ended, self._first_call = False, True

    def _save_weight(self, phase: Phase, weight: Weight, tensor: torch.Tensor | None) -> Values | None:
        placement = weight.flat[2] if weight.flat else None
        return self._save(
            phase, weight.module, weight.part, tensor, placement, is_buffer=weight.parameter is None
        )

    @unobserved()
    def _save(
        self,
        phase: Phase,
        module: str,
        part: str,
        given: torch.Tensor | None,
        placement: ShardPlacement | None = None,
        **notes: Any,
    ) -> Values | None:
        # An empty shard of a weight still shows that this rank runs the module.
        if (found := _local(given)) is None or not (found[0].numel() or phase is Phase.START):
            return None
        tensor = found[0].resolve_conj().resolve_neg()
        if tensor.is_complex():
            tensor, found = torch.view_as_real(tensor), (tensor, None)
        if tensor.dtype not in _STORED:
            real = tensor.is_floating_point()
            tensor = tensor.dequantize() if tensor.is_quantized else tensor.float() if real else tensor.long()
        values = Values.save(tensor, self._folder)
        notes["after_draw"] = sum(map(self._drew, {torch.device("cpu"), tensor.device})) > 0
        self._capture.pieces.append(
            Piece(self._capture.steps, phase, module, part, values, placement or found[1], **notes)
        )
        return values

    def _drew(self, device: torch.device) -> bool:
        """Whether the device's generator has moved since the last look."""
        if device.type == "cpu":
            state = torch.get_rng_state()
        elif read := getattr(torch.get_device_module(device), "get_rng_state", None):
            state = read(device)
        else:
            return False
        before, self._generators[device] = self._generators.get(device, state), state
        return not torch.equal(before, state)


def _has_values(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and not torch.nn.parameter.is_lazy(tensor) and not tensor.is_meta


def _local(tensor: torch.Tensor | None) -> tuple[torch.Tensor, ShardPlacement | None] | None:
    """This rank's values as a plain tensor, or None if it has none that can be read."""
    if tensor is None or not _has_values(tensor):
        return None
    found = torch_modules.local_part(tensor) if is_dtensor(tensor) else (tensor, None)
    if found is None:
        return None
    local = awaited(found[0])
    if local.layout is not torch.strided and not local.is_nested:
        local = local.detach().to_dense()
    if local.numel() and torch_training.local_tensor(local) is None:
        return None
    return local.detach(), found[1]


def _numbered(word: str, place: int | str) -> str:
    return f"{word}.{place}" if isinstance(place, str) else f"{word}{place + 1}" if place else word


@functools.cache
def _argument_places(forward: Callable[..., Any]) -> dict[str, int]:
    """So that an input has one name, whether it is passed by position or by keyword."""
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return {name: at for at, name in enumerate(code.co_varnames[1 : code.co_argcount])} if code else {}


def _call_site() -> str | None:
    """The nearest line outside torch, since a model is often a library's. None in a dry run."""
    frame, line = inspect.currentframe(), ""
    while frame is not None:
        code = frame.f_code
        kind = frames.kinds[code.co_filename]
        if kind == frames.TORCH and code.co_name in torch_modules.DRY_RUNS:
            return None
        if not line and kind in (frames.USER, frames.LIBRARY):
            line = f"{code.co_filename}:{frame.f_lineno} in {code.co_name}"
        frame = frame.f_back
    return line
