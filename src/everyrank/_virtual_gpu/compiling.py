"""``torch.compile`` on a virtual GPU: Inductor would write Triton kernels, so ``aot_eager`` runs instead.

Dynamo's tracing and guards and AOTAutograd's two graphs are real. Inductor's own passes do not run.
"""

from __future__ import annotations

from typing import Any

import torch

from everyrank._core.system.patching import when_imported, wrap


def install() -> None:
    # Going round Inductor here saves the seconds that importing it takes.
    wrap(torch._TorchCompileInductorWrapper, "__call__", _around_backend)
    when_imported("torch._inductor.compile_fx", lambda module: wrap(module, "compile_fx", _around_compiler))


def _around_backend(plain: Any) -> Any:
    def call(self: object, graph: Any, inputs: Any, **keywords: Any) -> Any:
        if _uses_gpu(graph, inputs):
            return _aot_eager(graph, inputs)
        return plain(self, graph, inputs, **keywords)

    return call


def _around_compiler(plain: Any) -> Any:
    def compile_fx(graph: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        if _uses_gpu(graph, inputs):
            return _aot_eager(graph, inputs)
        return plain(graph, inputs, *arguments, **keywords)

    return compile_fx


def _aot_eager(graph: Any, inputs: Any) -> Any:
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def _uses_gpu(graph: Any, inputs: Any) -> bool:
    values = [node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes]
    leaves = torch.utils._pytree.tree_leaves([*inputs, *values])
    return any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in leaves)
