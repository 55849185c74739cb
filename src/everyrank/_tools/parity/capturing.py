"""Watches a rank's modules, backward passes and optimizers, and saves what passes through them."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from everyrank._core.compat import torch_modules, torch_tensors, torch_training
from everyrank._core.system import frames, patching
from everyrank._rank import tap
from everyrank._rank.assertions.in_rank import own_calls
from everyrank._rank.assertions.leaves import NUMBER, flatten
from everyrank._rank.inspection.modules import unwrapped
from everyrank._rank.inspection.tensors import tensors_in
from everyrank._rank.tap.wrappers import hide_from_compiler
from everyrank._tools.parity import unnoticed
from everyrank._tools.parity.held_weights import Weight, has_parameters
from everyrank._tools.parity.pieces import AUTOGRAD, Capture, Perturbation, Phase
from everyrank._tools.parity.shards import Saver, Shard, shard_of
from everyrank._tools.parity.unnoticed import Guard, LateReads, call_site, callers
from everyrank._tools.parity.weight_log import WeightLog

if TYPE_CHECKING:
    from everyrank._rank.worker.world import World
    from everyrank._rules.checker.calls import Call

_IN_GRAD = ("grad", "handle_torch_function", "__torch_function__")
"""The frames of `autograd.grad`, with those that a default device adds."""
_FEW_NUMBERS = 3
"""A reduction of so many elements or fewer is of a norm or a flag."""


class _ModuleCall(NamedTuple):
    module: int
    name: str
    line: str
    in_training: bool


class _Step:
    """A call of an optimizer's `step` that has not returned."""

    def __init__(self) -> None:
        self.weights: list[Weight] | None = None
        """None until it has its gradients, which a closure makes within the step."""
        self.reduced_by = ""


class Capturer:
    def __init__(self, folder: str, perturbation: Perturbation | None = None) -> None:
        self._capture, self._saver, self._guard = Capture(), Saver(folder), Guard()
        self._weights = WeightLog(self._capture, self._saver, self._guard, perturbation or Perturbation())
        self._late = LateReads(self._guard)
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._thread = threading.local()
        self._records: Counter[str] = Counter()
        self._hooks = ExitStack()
        """Those on leaves, which outlive their graphs."""
        self._steps: list[_Step] = []
        self._step_calls = 0
        self._first_call = True
        self._has_gradients = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        for module in (sys.modules[__name__], unnoticed):
            hide_from_compiler(module)
        guard = self._guard
        seams = [
            # Not a forward hook, which runs before the module's own hooks, and tensor parallelism uses those.
            (nn.Module, "__call__", self._enter, self._leave),
            (*torch_training.backward_seam(), self._before_backward, self._after_backward),
            (torch.optim.Optimizer, "__init__", self._made_optimizer, None),
        ]
        with ExitStack() as stack:
            stack.callback(setattr, guard, "closed", True)
            stack.callback(self._weights.deaths.close)
            stack.callback(self._weights.rescalings.listen, False)
            stack.callback(self._hooks.close)
            for owner, name, enter, leave in seams:
                wrapper = torch_modules.observed(getattr(owner, name), guard(enter), leave and guard(leave))
                stack.callback(patching.replace(owner, name, wrapper))
            stack.callback(patching.wrap(torch.amp.GradScaler, "step", self._noting_skips))
            stack.enter_context(register_optimizer_step_pre_hook(guard(self._before_step)))
            stack.enter_context(register_optimizer_step_post_hook(guard(self._after_step)))
            stack.enter_context(tap.listen(self._collective))
            yield
            guard(self._late.read_all)()
            guard(self._notice_step_by_hand)()
            guard(self._weights.finish)()

    def finish(self) -> Capture:
        if self._guard.refusal is not None:
            raise self._guard.refusal
        self._capture.faults = self._guard.faults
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
            self._guard(self._save_record)(f"{leaf.path}#{self._records[name]}", tensor, line)

    def _save_record(self, name: str, tensor: torch.Tensor, line: str) -> None:
        self._save(Phase.RECORD, "", name, shard_of(tensor), line=line)

    def _save(self, phase: Phase, module: str, part: str, shard: Shard | None, **notes: Any) -> None:
        if piece := self._saver.piece(self._capture.steps, phase, module, part, shard, **notes):
            self._capture.pieces.append(piece)

    @property
    def _calls(self) -> list[_ModuleCall]:
        calls: list[_ModuleCall] = vars(self._thread).setdefault("calls", [])
        return calls

    def _listen(self) -> None:
        """For rescalings, whenever the program has gradients and runs code of its own."""
        busy = self._calls or any(step.weights is not None for step in self._steps)
        self._weights.rescalings.listen(self._has_gradients and not busy)

    def _notice_step_by_hand(self) -> None:
        if self._has_gradients and not self._optimizers and not self._weights.step_ended:
            self._weights.notice_step_by_hand()

    def _end_step(self) -> None:
        self._late.read_all()
        self._hooks.close()
        self._weights.end_step()
        self._first_call, self._has_gradients = True, False

    # Modules

    def _enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _ModuleCall | None:
        if _is_not_the_programs():
            return None
        module, *given = args
        inner, names, calls = unwrapped(module), self._weights.names, self._calls
        if not calls:
            self._notice_step_by_hand()
        if self._weights.step_ended:
            self._end_step()
        if names.name_of(inner) is not None:
            self._weights.follow([])
        elif isinstance(module, torch.fx.GraphModule) and not has_parameters(module):
            # The compiler made it.
            return None
        else:
            self._weights.follow(names.discover(module))
        # Pipelines put an Identity in the place of each module that another stage has.
        if isinstance(inner, nn.Identity) or (calls and calls[-1].module == id(inner)):
            return None
        in_training = calls[0].in_training if calls else torch.is_grad_enabled()
        call = _ModuleCall(id(inner), names.name_of(inner) or "", call_site(), in_training)
        self._capture.classes[call.name] = type(inner).__name__
        forward = inspect.unwrap(inspect.getattr_static(type(inner), "forward"))
        places = _argument_places(getattr(forward, "__code__", None))
        for place, value in (*enumerate(given), *((places.get(key, key), v) for key, v in kwargs.items())):
            for part, tensor in tensors_in(value, _numbered("input", place)):
                computed = tensor.is_floating_point() and (
                    tensor.requires_grad or not torch.is_grad_enabled()
                )
                self._save_activation(call, part, tensor, not calls and (self._first_call or not computed))
        self._first_call = False
        calls.append(call)
        self._listen()
        return call

    def _leave(self, call: _ModuleCall, output: Any) -> None:
        self._calls.pop()
        # A parallel layer often returns a tuple where the plain one returns the first item alone.
        several = isinstance(output, tuple | list) and not isinstance(output, nn.utils.rnn.PackedSequence)
        for path, tensor in tensors_in(output if several else [output]):
            _, place, *rest = path.split(".", 2)
            self._save_activation(call, ".".join([_numbered("output", int(place)), *rest]), tensor, False)
        self._listen()

    def _save_activation(self, call: _ModuleCall, part: str, tensor: torch.Tensor, is_data: bool) -> None:
        if (shard := shard_of(tensor)) is None:
            return
        notes = {"line": call.line, "in_training": call.in_training, "requires_grad": tensor.requires_grad}
        self._save(Phase.FORWARD, call.name, part, shard, is_data=is_data, **notes)
        if not tensor.requires_grad or not tensor.ndim or isinstance(tensor, nn.Parameter):
            return
        save = functools.partial(self._save, Phase.BACKWARD, call.name, part, line=call.line)
        if (node := tensor.grad_fn) is not None:
            # On the graph, since the tensor would show a hook to the program.
            at = tensor.output_nr
            node.register_prehook(self._guard(lambda gradients: save(shard_of(gradients[at]))))
        elif tensor.is_leaf:
            read = functools.partial(save, is_leaf=True)
            watch = self._guard(lambda leaf: self._late.watch(leaf.grad, (call.name, part), read))
            self._hooks.callback(tensor.register_post_accumulate_grad_hook(watch).remove)

    # Backward passes

    def _before_backward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
        if _is_not_the_programs():
            return None
        _, inputs, accumulates = torch_training.backward_arguments(args, kwargs)
        asked = None if accumulates else tuple(inputs)
        # A pipeline calls `autograd.grad` for its own ends.
        if asked is not None and _is_asked_by_torch():
            asked = ()
        self._weights.rescalings.listen(False)
        return (asked,)

    def _after_backward(self, given: tuple[Any, ...], results: Any) -> None:
        [asked] = given
        weights = self._weights
        weights.adopt(list(self._optimizers.values()))
        self._capture.ran_backward |= asked != ()
        self._has_gradients = True
        if asked is None:
            weights.after_backward()
        elif asked and results is not None:
            for at, (weight, gradient) in enumerate(zip(weights.weights_of(asked), results, strict=False)):
                if weight is not None:
                    self._late.watch(gradient, weight, functools.partial(weights.add_term, weight))
                else:
                    part = _numbered(AUTOGRAD, at)
                    save = functools.partial(
                        self._save, Phase.BACKWARD, "", part, line=call_site(), is_leaf=True
                    )
                    self._late.watch(gradient, part, save)
        self._listen()

    # Optimizers

    def _made_optimizer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._optimizers[id(args[0])] = args[0]

    def _noting_skips(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            before = self._step_calls
            result = step(*args, **kwargs)
            if self._step_calls == before:
                self._capture.skipped.append(self._capture.steps)
            return result

        return noted

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        self._steps.append(step := _Step())
        self._step_calls += 1
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._take_gradients(step, optimizer)
            return None

        def closure_then_save() -> Any:
            loss = closure()
            if step.weights is None:
                self._guard(self._take_gradients)(step, optimizer)
            return loss

        if len(args) > 1:
            return (args[0], closure_then_save, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_save}

    def _take_gradients(self, step: _Step, optimizer: Any) -> None:
        weights = self._weights
        step.weights = weights.stepped_by(optimizer)
        self._listen()
        if weights.step_ended and len(self._steps) == 1 and weights.has_stepped(step.weights):
            weights.end_step()
        self._late.read_all()
        weights.before_step(step.weights)

    def _collective(self, call: Call) -> None:
        step = self._steps[-1] if self._steps else _Step()
        reduces = call.op in ("all_reduce", "reduce_scatter", "reduce") and sum(call.counts) > _FEW_NUMBERS
        if reduces and step.weights is not None:
            step.reduced_by = "AVG" if call.reduce == "AVG" and step.reduced_by != "SUM" else "SUM"

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self._steps:
            # The compiler has taken the step's beginning.
            return
        step = self._steps.pop()
        self._weights.after_step(step.weights or [], step.reduced_by)
        self._weights.step_ended |= not self._steps
        self._listen()


def _is_not_the_programs() -> bool:
    """A checkpoint repeats a forward pass that we have, and the others run on made-up tensors."""
    if torch_tensors.backward_pass() is not None or torch_tensors.is_transforming():
        return True
    return any(kind == frames.TORCH and f.f_code.co_name in torch_modules.DRY_RUNS for f, kind in callers())


def _is_asked_by_torch() -> bool:
    frame_kinds = (kind for f, kind in callers() if kind != frames.TORCH or f.f_code.co_name not in _IN_GRAD)
    return next(frame_kinds) == frames.TORCH


def _numbered(word: str, place: int | str) -> str:
    return f"{word}.{place}" if isinstance(place, str) else f"{word}{place + 1}" if place else word


@functools.cache
def _argument_places(code: CodeType | None) -> dict[str, int]:
    """So that an input has one name, whether it is passed by position or by keyword."""
    return {name: at for at, name in enumerate(code.co_varnames[1 : code.co_argcount])} if code else {}
