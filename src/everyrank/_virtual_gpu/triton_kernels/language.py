"""Makes a kernel's source mean in Python what it means to Triton's compiler.

The interpreter's own rewriting leaves ``and``, ``or``, ``not``, ``min`` and ``max`` with Python's meaning,
which for blocks is silently wrong, gives loops Python's integers, and knows nothing of ``libdevice``.
"""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import triton.language as tl
from triton import JITFunction
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.language import core
from triton.language.extra.cuda import libdevice
from triton.runtime import interpreter

from everyrank._core.system.patching import replace, wrap
from everyrank._virtual_gpu.triton_kernels import narrow_floats

_KERNELS = (JITFunction, interpreter.InterpretedFunction)
_rewritten: dict[Callable[..., Any], Callable[..., Any]] = {}


def interpretable(kernel: Any) -> Callable[..., Any]:
    """As in Triton, the globals are those of the first use."""
    function = kernel.fn
    if function not in _rewritten:
        source = kernel if isinstance(kernel, JITFunction) else JITFunction(function)
        tree = _Rewriter().visit(source.parse())
        lines, first = inspect.getsourcelines(function)
        decorators = next(at for at, line in enumerate(lines) if line.lstrip().startswith("def "))
        ast.increment_lineno(tree, first + decorators - 1)
        scope = {**function.__globals__, **inspect.getclosurevars(function).nonlocals, "_triton": _RUNTIME}
        made: dict[str, Any] = {}
        exec(compile(ast.fix_missing_locations(tree), function.__code__.co_filename, "exec"), scope, made)
        (_rewritten[function],) = made.values()
    return _rewritten[function]


def patch(undo: ExitStack) -> None:
    """Points ``triton.language`` at the interpreter."""
    # It patches the modules that it finds among a function's globals. Before 3.6 it does so for good.
    if patches := interpreter._patch_lang(patch):
        undo.callback(patches.restore)
    for module in (tl, core):
        undo.callback(replace(module, "range", _range))
        undo.callback(replace(module, "static_assert", _static_assert))
    undo.callback(wrap(interpreter.ReduceScanOpInterface, "apply", _around_reduction))


class _Rewriter(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        node.value = _asking("values" if isinstance(node.targets[0], ast.Tuple) else "value", node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute):
            node.func = _asking("method", node.func.value, ast.Constant(node.func.attr))
        else:
            node.func = _asking("callee", node.func)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        nothing = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
        operands = [ast.Lambda(nothing, self.visit(each)) for each in node.values]
        return _asking("either" if isinstance(node.op, ast.Or) else "both", *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _asking("negated", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if len(node.ops) == 1:
            return node
        pairs = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
        return self.visit_BoolOp(ast.BoolOp(ast.And(), [ast.Compare(a, [op], [b]) for a, op, b in pairs]))


def _asking(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name("_triton", ast.Load()), name, ast.Load()), list(arguments), [])


def _value(value: Any) -> Any:
    return interpreter.interpreter_semantic.to_tensor(value, False)


def _callee(function: Any) -> Any:
    function = core._unwrap_if_constexpr(function)
    if isinstance(function, _KERNELS):
        return interpretable(function)
    if function is range:
        return _range
    if function is min or function is max:
        return functools.partial(_extreme, function)
    if getattr(function, "__module__", None) == "triton.language.extra.libdevice":
        function = getattr(libdevice, function.__name__)
    if core.is_builtin(function):
        return functools.partial(function, _semantic=interpreter.interpreter_semantic)
    return function


def _method(owner: Any, name: str) -> Any:
    if isinstance(owner, tl.constexpr) and not hasattr(owner, name):
        owner = owner.value
    member = getattr(owner, name)
    if isinstance(owner, core.base_value) and isinstance(member, JITFunction):
        return functools.partial(interpretable(member), owner)
    return _callee(member)


def _extreme(plain: Any, *values: Any) -> Any:
    if any(isinstance(value, tl.tensor) for value in values):
        return functools.reduce(tl.maximum if plain is max else tl.minimum, values)
    return plain(*values)


def _logical(decisive: bool, *operands: Callable[[], Any]) -> Any:
    """Only a constant cuts the evaluation short."""
    tensors = []
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            tensors.append(value)
        elif bool(value) == decisive:
            return value
    join = tl.tensor.logical_or if decisive else tl.tensor.logical_and
    return functools.reduce(join, tensors) if tensors else value


def _range(arg1: Any, arg2: Any = None, step: Any = None, *hints: Any, **more_hints: Any) -> Iterator[Any]:
    limits = (0, arg1) if arg2 is None else (arg1, arg2)
    bounds = [_value(each) for each in (*limits, 1 if step is None else step)]
    dtype = functools.reduce(interpreter.interpreter_semantic.integer_promote_impl, (b.dtype for b in bounds))
    for index in range(*(bound.handle.data.item() for bound in bounds)):
        yield interpreter.interpreter_semantic.scalar_constant(index, dtype)


def _static_assert(cond: Any, msg: str = "") -> None:
    if not cond:
        raise CompileTimeAssertionFailure(None, None, core._unwrap_if_constexpr(msg))


def _around_reduction(plain: Any) -> Any:
    def apply(reduction: Any, given: Any) -> Any:
        if not isinstance(given, tuple):
            return apply(reduction, (given,))[0]
        # The interpreter knows Triton's own by their identity, and calls the unchanged source of any other.
        if reduction.combine_fn.fn.__module__ != tl.standard.__name__:
            reduction.combine_fn = SimpleNamespace(fn=interpretable(reduction.combine_fn))
        narrow = [narrow_floats.is_narrow(each.dtype) for each in given]
        wide = tuple(
            each.to(tl.float32) if is_so else each for each, is_so in zip(given, narrow, strict=True)
        )
        results = zip(plain(reduction, wide), given, narrow, strict=True)
        return tuple(result.to(each.dtype) if is_so else result for result, each, is_so in results)

    return apply


_RUNTIME = SimpleNamespace(
    value=_value,
    values=lambda values: tuple(map(_value, values)),
    callee=_callee,
    method=_method,
    both=functools.partial(_logical, False),
    either=functools.partial(_logical, True),
    negated=lambda value: value.__not__() if isinstance(value, tl.tensor) else not value,
)
