"""Tells a rank's steps apart, and writes down the state that each begins with.

A step begins with the first call of a model that records gradients, or else with the backward pass, and it
ends once its optimizers have stepped. So a step of an optimizer that only makes its state is none.
"""

from __future__ import annotations

import os
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from everyrank._core.compat import torch_modules, torch_tensors, torch_training
from everyrank._core.system import patching
from everyrank._rank.inspection.tensors import tensors_in
from everyrank._tools.parity.noise import least_noise
from everyrank._tools.parity.shards import shard_of
from everyrank._tools.parity.unnoticed import Guard, callers
from everyrank._tools.resume import readings, state
from everyrank._tools.resume.readings import Reader
from everyrank._tools.resume.trace import BATCH, Fault, Key, Kind, Reading, Step, TraceWriter


@dataclass
class _Call:
    """Of a model."""

    inputs: dict[str, list[int]]
    """The digests of each argument."""
    parts: list[int]
    counts: bool = True
    """Not while it has a graph that no backward pass has reached, as after an evaluation."""

    def returned(self, output: object) -> None:
        for _, tensor in tensors_in(output, width=16):
            if tensor.grad_fn is not None:
                self.counts = False
                tensor.grad_fn.register_prehook(lambda _: setattr(self, "counts", True))


class StepLog:
    """`perturbed` is a step and a fraction, by which each parameter is changed at random in that step."""

    def __init__(self, trace: TraceWriter, reader: Reader, perturbed: tuple[int, float] | None) -> None:
        self.done = 0
        """How many steps are complete."""
        self.before_update: Callable[[], None] = lambda: None
        self.after_update: Callable[[], None] = lambda: None
        self._trace, self._reader, self._perturbed = trace, reader, perturbed
        self._guard = Guard()
        self._models = state.Models(trace.write)
        self._thread = threading.local()
        self._step: Step | None = None
        self._generators: dict[str, Callable[[], object]] = {}
        self._drawn_to: dict[str, Reading] = {}
        self._loaded: int | None = None
        self._calls: list[_Call] = []
        self._optimizer_names: dict[int, str] = {}
        self._optimizers = 0
        """How many have stepped in this step."""
        self._has_gradients = self._is_counted = False
        self._scaler: dict[str, object] = {}

    @property
    def has_begun(self) -> bool:
        return self._step is not None or self.done > 0

    def install(self) -> None:
        """For the rest of this process's life."""
        guard = self._guard

        def observe(owner: Any, name: str, enter: Callable[..., Any], leave: Any = None) -> None:
            patching.wrap(
                owner, name, lambda it: torch_modules.observed(it, guard(enter), leave and guard(leave))
            )

        patching.wrap(nn.Module, "__call__", lambda it: torch_modules.observed(it, self._enter, self._leave))
        for name in ("__init__", "__setstate__"):
            observe(nn.Module, name, lambda args, _: self._models.made(args[0]))
        for kind in state.SLOW_SCHEDULERS:
            observe(kind, "__init__", lambda args, _: self._models.scheduler_made(args[0]))
        observe(torch.autograd, "backward", self._backward)
        observe(*torch_training.loader_seams()["batch"], lambda *_: self._read_generators(), self._gave)
        patching.wrap(torch.amp.GradScaler, "step", self._counting_skips)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(guard, "closed", True))

    def finish(self) -> None:
        self._end_step()
        self._guard.closed = True
        for text in [*self._guard.faults, *filter(None, [self._guard.refusal])]:
            self._trace.write(Fault(str(text)))

    def forget_calls(self) -> None:
        """At a checkpoint. Calls that no backward pass has followed were an evaluation or a dry run."""
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and not self._has_gradients and not self._optimizers:
            self._step = None

    def _enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool | None:
        """Whether the call is the outermost. Of the others only the dtypes matter, which one step shows."""
        if getattr(self._thread, "inside", False):
            return None if self.done else False
        self._thread.inside = True
        self._thread.call = self._guard(self._call)(args, kwargs)
        return True

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        module, is_new = args[0], self._step is None or self._optimizers > 0
        if not torch.is_grad_enabled() or torch_tensors.backward_pass() is not None:
            return None
        if any(frame.f_code.co_name in torch_modules.DRY_RUNS for frame, _ in callers()):
            return None
        # A module without tensors may be a dataset's transform.
        if is_new and not state.has_tensors(module):
            return None
        if is_new:
            self._begin_step(module)
        given = tensors_in(dict(enumerate(args[1:])) | kwargs, "input")
        inputs = {path: self._reader.parts(tensor) for path, tensor in given if not tensor.requires_grad}
        parts = [part for some in inputs.values() for part in some]
        if parts and not self._reader.keeps_values:
            parts = [readings.digest_of(parts)]
        self._calls.append(call := _Call(inputs, parts))
        return call

    def _leave(self, is_outermost: bool, output: object) -> None:
        if is_outermost:
            self._thread.inside = False
            if self._thread.call is not None:
                self._guard(self._thread.call.returned)(output)
        if self._step is not None and type(output) is torch.Tensor:
            self._step.epsilon = max(self._step.epsilon, least_noise(output.dtype))

    def _gave(self, before: dict[str, Reading], batch: object) -> None:
        if self._step is not None:
            self._step.drawn_loading |= _moved(before, self._read_generators())
        if parts := [Reader(None).parts(tensor) for _, tensor in tensors_in(batch, width=16)]:
            self._loaded = readings.digest_of(parts)

    def _backward(self, *_: object) -> None:
        if self._step is None or self._optimizers:
            self._begin_step(None)
        self._has_gradients = True

    def _begin_step(self, module: nn.Module | None) -> None:
        self._end_step()
        self._models.name_new(module)
        step = self._step = Step(loaded=self._loaded)
        self._calls = []
        variables = list(state.variables())
        self._optimizer_names = {id(v): name for name, v in variables if issubclass(type(v), Optimizer)}
        self._generators = dict([*readings.shared_generators(), *state.own_generators(variables)])
        step.drawn_before = self._moved_generators()
        step.readings |= {Key(Kind.GENERATOR, name): one for name, one in self._drawn_to.items()}
        small = ((name, Reader(None).read(value)) for name, value in state.small_values(variables))
        step.variables = {name: reading for name, reading in small if reading is not None}
        self._read(self._models.buffers())
        self._read(state.loose_copies(variables, self._models.weights(plain_only=True)))

    def _moved_generators(self) -> set[str]:
        before, self._drawn_to = self._drawn_to, self._read_generators()
        return _moved(before, self._drawn_to)

    def _read_generators(self) -> dict[str, Reading]:
        return {name: readings.read_generator(get) for name, get in self._generators.items()}

    def _read(self, found: state.Found) -> None:
        assert self._step is not None
        for key, value in found:
            reading = self._reader.read(value, sketch=key.kind in (Kind.WEIGHT, Kind.GRADIENT))
            if reading is not None:
                self._step.readings[key] = reading

    def _counting_skips(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def counted(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            before = self._optimizers
            self._guard(lambda: self._scaler.update(scaler.state_dict()))()
            result = step(scaler, optimizer, *args, **kwargs)
            if self._optimizers == before:
                self._update_begins(optimizer)
                self._after_step()
            return result

        return counted

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._update_begins(optimizer)
            return None
        pending = [optimizer]

        def closure_then_read() -> Any:
            loss = closure()
            if pending:
                self._update_begins(pending.pop())
            return loss

        if len(args) > 1:
            return (args[0], closure_then_read, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_read}

    def _update_begins(self, optimizer: Any) -> None:
        if self._step is None or torch.compiler.is_compiling():
            return
        if not self._optimizers:
            self.before_update()
        self._guard(self._read_optimizer)(optimizer)

    def _read_optimizer(self, optimizer: Any) -> None:
        assert self._step is not None
        weights, own = self._models.weights(), self._step.readings
        title = state.numbered("optimizer", self._optimizers)
        held = state.held_by(optimizer, title, {id(weight): name for name, weight in weights.items()})
        if not self._optimizers:
            self._step.drawn_inside = self._moved_generators()
            own |= self._batch()
            self._read(self._models.modes())
            # Only now, since FSDP shows whole weights or shards at other times.
            others = {name: weight for name, weight in weights.items() if name not in held}
            self._read((Key(Kind.COPY, name), weight) for name, weight in others.items())
            self._read((Key(Kind.SCALER, f"scaler.{name}"), value) for name, value in self._scaler.items())
            self._read(self._models.schedulers())
        self._optimizers += 1
        if len(self._optimizer_names) > 1 and id(optimizer) in self._optimizer_names:
            self._step.trained_by |= dict.fromkeys(held, self._optimizer_names[id(optimizer)])
        for name, weight in held.items():
            own.pop(Key(Kind.COPY, name), None)
            if Key(Kind.WEIGHT, name) not in own:
                self._read(iter([(Key(Kind.WEIGHT, name), weight)]))
                self._perturb(name, weight)
        self._read((Key(Kind.GRADIENT, f"{name}.grad"), weight.grad) for name, weight in held.items())
        self._read((Key(Kind.FROZEN, f"{name}.requires_grad"), w.requires_grad) for name, w in held.items())
        self._read(state.optimizer_state(optimizer, title, held))

    def _batch(self) -> dict[Key, Reading]:
        calls = [call for call in self._calls if call.counts] or self._calls
        parts = tuple(part for call in calls for part in call.parts)
        paths = () if self._reader.keeps_values else dict.fromkeys(p for call in calls for p in call.inputs)
        return {BATCH: Reading(readings.digest_of(parts), parts=parts)} | {
            Key(Kind.INPUT, path): Reading(readings.digest_of([call.inputs.get(path) for call in calls]))
            for path in paths
        }

    def _perturb(self, name: str, weight: torch.Tensor) -> None:
        if self._perturbed and self._perturbed[0] == self.done and (shard := shard_of(weight)):
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            factor = torch.randn(shard.tensor.shape, generator=generator, dtype=torch.float32, device="cpu")
            shard.tensor.data.add_(shard.tensor * factor.mul_(self._perturbed[1]).to(shard.tensor.device))

    def _after_step(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._optimizers and not self._is_counted:
            self.after_update()
            self._is_counted = True
            self.done += 1

    def _end_step(self) -> None:
        if self._step is not None and self._optimizers:
            self._trace.write(self._step)
        self._step, self._optimizers = None, 0
        self._has_gradients = self._is_counted = False


def _moved(before: dict[str, Reading], after: dict[str, Reading]) -> set[str]:
    return {name for name, now in after.items() if before.get(name, now) != now}
