"""`assert_compiles`: a function does the same under `torch.compile`."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from everyrank._core.compat import torch_compiler, torch_dispatcher
from everyrank._core.model.errors import UsageError
from everyrank._core.model.names import unknown
from everyrank._rank.assertions.distance import Tolerance, first_difference, ratio
from everyrank._rank.assertions.in_rank import require_rank
from everyrank._rank.assertions.repeated_calls import Effects, RepeatedCall
from everyrank._rank.assertions.shapes import OperatorLog


@dataclass(frozen=True)
class Compiled:
    """What `assert_compiles` returns: what the compiler made of the function."""

    output: Any
    """What the compiled function returned."""
    graphs: tuple[torch.fx.GraphModule, ...] = field(repr=False)
    """The graphs, as the compiler's backend was given them."""
    code: tuple[str, ...] = field(repr=False)
    """Inductor's source for each graph, forward ones first. Other backends leave it empty."""


def assert_compiles(
    fn: Callable[..., Any],
    *args: object,
    kwargs: Mapping[str, object] | None = None,
    backend: str | Callable[..., Any] = "inductor",
    gradients: bool = False,
    graph_breaks: int | None = 0,
    dynamic: bool | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
) -> Compiled:
    """Calls ``fn(*args, **kwargs)`` eagerly and compiled, on copies of the tensors, and fails if they differ.

    It also fails unless the function compiles with so many `graph_breaks` (None is any number), awaits every
    functional collective, and uses only operators whose meta and fake shapes are the real ones.
    """
    __tracebackhide__ = True
    world = require_rank("assert_compiles")
    tolerance = Tolerance(rtol, atol, equal_nan)
    compiler = _checked(fn, backend, graph_breaks)
    graphs: list[torch.fx.GraphModule] = []
    code: list[str] = []

    def keeping_graphs(graph: torch.fx.GraphModule, inputs: Any) -> Any:
        graphs.append(graph)
        return compiler(graph, inputs)

    with closing(RepeatedCall(world, args, kwargs or {}, gradients=gradients)) as call:
        with call.finding_modules(fn), OperatorLog() as operators, torch.compiler.set_stance("force_eager"):
            eager = call.run(fn, again=True)
        for mismatch in operators.mismatches():
            raise AssertionError(mismatch)
        # What an earlier call compiled would change this one's shapes, and count towards its limits.
        torch_compiler.forget()
        try:
            with torch_compiler.inductor_observed(code.append) if backend == "inductor" else nullcontext():
                whole = graph_breaks == 0
                compiled = call.run(
                    torch.compile(fn, backend=keeping_graphs, fullgraph=whole, dynamic=dynamic)
                )
            _check_graphs(graph_breaks)
        except Exception as error:
            if graph_breaks != 0 or not torch_compiler.is_graph_break(error):
                raise
            raise AssertionError(
                f"The function does not compile as one graph: {str(error).strip()}\n\n"
                "If that break is meant, say how many there are with graph_breaks=."
            ) from None
        finally:
            torch_compiler.forget()
    _check_awaited(eager, compiled, graphs)
    _check_values(eager, compiled, tolerance, call.changed_parameter())
    return Compiled(compiled.output, tuple(graphs), tuple(code))


def _checked(fn: object, backend: Any, graph_breaks: object) -> Callable[..., Any]:
    __tracebackhide__ = True
    if threading.current_thread() is not threading.main_thread():
        raise UsageError(
            "assert_compiles() must run on a process's main thread, since threads share one compiler. "
            'Use engine="fork".'
        )
    if not callable(fn):
        raise UsageError(
            f"assert_compiles() takes a function or a module and then its arguments, not {fn!r}."
        )
    if torch_compiler.is_compiled(fn):
        raise UsageError("The function is compiled already. Give assert_compiles() the plain one.")
    if graph_breaks is not None and (type(graph_breaks) is not int or graph_breaks < 0):
        raise UsageError(f"graph_breaks must be a whole number, or None for any, not {graph_breaks!r}.")
    compiler: Callable[..., Any] | None = (
        backend if callable(backend) else torch_compiler.backend_named(backend)
    )
    if compiler is None:
        raise UsageError(unknown("compiler backend", backend, torch_compiler.backend_names()))
    return compiler


def _check_graphs(wanted: int | None) -> None:
    __tracebackhide__ = True
    count = torch_compiler.graph_count()
    reasons = "".join(f"\n  {reason}" for reason in torch_compiler.break_reasons())
    if not count:
        raise AssertionError(
            "Nothing was compiled. The function has no tensor operation, the compiler is off, or after a "
            f"graph break only torch's own modules were left, which it skips.{reasons}"
        )
    if wanted is not None and count != wanted + 1:
        raise AssertionError(f"Graph breaks: {count - 1}, not the {wanted} that were stated.{reasons}")


def _check_awaited(eager: Effects, compiled: Effects, graphs: list[torch.fx.GraphModule]) -> None:
    """The count decides, since it covers backward graphs and cached ones. The graphs only name the call."""
    __tracebackhide__ = True
    for name, effects in (("compiled", compiled), ("eager", eager)):
        if effects.unawaited > 0:
            lines = "".join(f"\n  {line}" for graph in graphs for line in _without_wait(graph))
            raise AssertionError(
                f"The {name} call never awaited {effects.unawaited} of its collectives' results.{lines}\n"
                "Pass each result through wait_tensor(), or it may be read before it has arrived."
            )


def _without_wait(graph: torch.fx.GraphModule) -> Iterator[str]:
    def waits(node: torch.fx.Node) -> bool:
        return "wait_tensor" in str(node.target) or (
            "getitem" in str(node.target) and any(map(waits, node.users))
        )

    for node in graph.graph.nodes:
        if str(node.target).startswith(torch_dispatcher.FUNCTIONAL) and not any(
            map(waits, (node, *node.users))
        ):
            places = re.findall(r'File "(.*)", line (\d+), in (.*)', node.stack_trace or "")
            yield f"{node.target}" + "".join(
                f"   {file}:{line} in {name}" for file, line, name in places[-1:]
            )


def _check_values(eager: Effects, compiled: Effects, tolerance: Tolerance, changed: str | None) -> None:
    __tracebackhide__ = True
    if all(leaf.value is None for leaf in eager.leaves.values()):
        raise UsageError("The function takes and returns no values, so there is nothing to compare.")
    if parted := first_difference(compiled.leaves, eager.leaves, tolerance):
        path, phrase = parted
        if changed:
            raise UsageError(
                f"The function changes {changed}, so its second call cannot be compared with its first. "
                "Leave the optimizer's step out, and pass gradients=True."
            )
        found, wanted = compiled.leaves.get(path), eager.leaves.get(path)
        factor = ratio(found, wanted) if found and wanted else None
        hint = f"\nThat is {factor:.4g} times the eager value." if factor and abs(factor - 1) > 5e-3 else ""
        raise AssertionError(f"{path} is not the same compiled as eager.\n  {phrase}{hint}")
