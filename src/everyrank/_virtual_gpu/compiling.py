"""``torch.compile`` on a virtual GPU. Dynamo and AOTAutograd are always real.

Inductor takes seconds for each graph, so ``aot_eager`` stands in for it unless `virtual_gpu_compiler` asks.
"""

from __future__ import annotations

from typing import Any

import torch

from everyrank._core.model.errors import warn_without_raising
from everyrank._core.system.patching import when_imported, wrap
from everyrank._virtual_gpu import runtime

_NEED_TRITON = ("flex_attention", "triton_kernel_wrapper_mutation", "triton_kernel_wrapper_functional")


def install() -> None:
    # Going round Inductor here saves the seconds that importing it takes.
    wrap(torch._TorchCompileInductorWrapper, "__call__", _around_backend)
    when_imported("torch._inductor.compile_fx", lambda module: wrap(module, "compile_fx", _around_compiler))


def _around_backend(plain: Any) -> Any:
    def call(self: object, graph: Any, inputs: Any, **keywords: Any) -> Any:
        if runtime.hardware().compiler == "aot_eager" and _uses_gpu(graph, inputs):
            return _aot_eager(graph, inputs)
        return plain(self, graph, inputs, **keywords)

    return call


def _around_compiler(plain: Any) -> Any:
    def compile_fx(graph: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        if not _uses_gpu(graph, inputs):
            return plain(graph, inputs, *arguments, **keywords)
        if runtime.hardware().compiler == "aot_eager":
            return _aot_eager(graph, inputs)
        if operator := _needing_triton(graph):
            warn_without_raising(
                f"On a virtual GPU Inductor cannot compile {operator}, so aot_eager runs this graph.",
                stacklevel=2,
            )
            return _aot_eager(graph, inputs)
        from everyrank._virtual_gpu import inductor

        return inductor.compile_with(plain, graph, inputs, *arguments, **keywords)

    return compile_fx


def _aot_eager(graph: Any, inputs: Any) -> Any:
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def _uses_gpu(graph: Any, inputs: Any) -> bool:
    values = [node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes]
    leaves = torch.utils._pytree.tree_leaves([*inputs, *values])
    return any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in leaves)


def _needing_triton(graph: Any) -> str | None:
    parts = (part for part in graph.modules() if isinstance(part, torch.fx.GraphModule))
    names = (getattr(node.target, "__name__", "") for part in parts for node in part.graph.nodes)
    return next((name for name in names if name in _NEED_TRITON), None)
