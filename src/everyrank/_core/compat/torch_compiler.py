"""What torch's compiler needs so that ranks can share it. All that we use of it is private to torch."""

from __future__ import annotations

import functools
import logging
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from importlib import import_module
from pathlib import Path
from typing import Any

from everyrank._core.compat.declarations import uses
from everyrank._core.system.patching import replace, when_imported

_BUILDER = "torch._inductor.cpp_builder"
_CONFIGS = ("torch._dynamo.config", "torch._inductor.config", "torch._functorch.config")
_COMPILES = re.compile(rb"torch\.compile\b|assert_compiles|torch\._inductor")
_FIRST_COMPILE_IMPORTS = (
    "torch._dynamo.repro.after_dynamo",
    "torch._dynamo.repro.after_aot",
    "torch._inductor.compile_fx",
    "torch._inductor.compiler_bisector",
    "torch._inductor.codegen.cpp",
)


uses(*_CONFIGS, *_FIRST_COMPILE_IMPORTS)


@functools.cache
def install() -> None:
    """Makes inductor's builds atomic, now or when it is imported."""
    _keep_trace_off()
    when_imported(_BUILDER, _build_atomically)


def _keep_trace_off() -> None:
    """pytest adds its handlers to every logger, which this one takes as a request to trace each compile."""
    trace: Any = logging.getLogger("torch.__trace")

    def add_handler(handler: logging.Handler) -> None:
        if not type(handler).__module__.startswith("_pytest."):
            logging.Logger.addHandler(trace, handler)

    trace.addHandler = add_handler


@uses(f"{_BUILDER}.run_compile_cmd")
def _build_atomically(builder: Any) -> None:
    """Inductor trusts any library that exists, and a rank may be killed while the linker is writing one."""
    plain = getattr(builder, "run_compile_cmd", None)
    if plain is None or os.name != "posix":
        return

    @functools.wraps(plain)
    def run(cmd_line: str, cwd: str) -> Any:
        words = shlex.split(cmd_line)
        if "-o" not in words[:-1]:
            return plain(cmd_line, cwd)
        at = words.index("-o") + 1
        target = os.path.join(cwd, words[at])
        # Each build has a scratch folder beside its target, which the next build of that target removes.
        partial = words[at] = os.path.join(cwd, f"{os.getpid()}-{os.path.basename(target)}")
        result = plain(shlex.join(words), cwd)
        os.replace(partial, target)
        return result

    builder.run_compile_cmd = run


def wanted(files: Iterable[str]) -> bool:
    """Whether tests in these files look as if they compile. A wrong guess only costs time."""
    for file in files:
        with suppress(OSError):
            if _COMPILES.search(Path(file).read_bytes()):
                return True
    return "torch._inductor.compile_fx" in sys.modules


@uses("torch._inductor.codecache.torch_key", "torch._inductor.cpu_vec_isa.pick_vec_isa")
def warm() -> None:
    """Does once in a fork server what each process does before its first compile. Touches no device."""
    from unittest import mock

    install()
    steps: list[Callable[[], object]] = [
        *(functools.partial(import_module, name) for name in _FIRST_COMPILE_IMPORTS),
        lambda: import_module("torch._inductor.codecache").torch_key(),
        lambda: import_module("torch._inductor.cpu_vec_isa").pick_vec_isa(),
    ]
    # Where triton is installed, torch 2.6 starts workers and a thread as inductor is imported.
    with mock.patch.dict(os.environ, TORCH_WARM_POOL="0"):
        for step in steps:
            # The rank that needs this step will take it again, and report why it fails.
            with suppress(Exception):
                step()


@uses("torch._dynamo.reset", "torch._dynamo.convert_frame.input_codes.seen", "torch._inductor.metrics.reset")
def forget() -> None:
    """Drops all compiled code, guards and counts of this process."""
    dynamo = sys.modules.get("torch._dynamo")
    if dynamo is not None and (dynamo.convert_frame.input_codes.seen or dynamo.utils.counters):
        dynamo.reset()
        dynamo.utils.counters.clear()
        if (metrics := sys.modules.get("torch._inductor.metrics")) is not None:
            metrics.reset()


@uses("torch._dynamo.trace_rules.clear_lru_cache", since=(2, 13))
def clear_trace_rules() -> None:
    """As `init_process_group` does. Freeing the inherited tables there would copy hundreds of pages."""
    getattr(sys.modules.get("torch._dynamo.trace_rules"), "clear_lru_cache", lambda: None)()


def settings() -> dict[tuple[str, str], object]:
    """The compiler's options that have been set in this process."""
    unset, variables, plain = _options(tuple(filter(sys.modules.__contains__, _CONFIGS)))
    # Of some 800 options the context holds only the few that were ever set, and a pool asks in every test.
    values = [
        (variables[variable], value) for variable, value in copy_context().items() if variable in variables
    ]
    values += [(key, entry.user_override) for key, entry in plain if entry.user_override is not unset]
    # Sets and dicts are registries that modules fill as they are imported, which happens only once.
    return {key: value for key, value in values if value is not unset and not isinstance(value, set | dict)}


@uses("torch._dynamo.config._config", "torch.utils._config_module._UNSET_SENTINEL")
@functools.cache
def _options(modules: tuple[str, ...]) -> tuple[object, dict[Any, tuple[str, str]], list[Any]]:
    """The mark of no value, the options kept in context variables, and those in attributes (torch 2.6)."""
    variables, plain = {}, []
    for module in modules:
        for name, entry in sys.modules[module]._config.items():
            if type(entry.user_override) is ContextVar:
                variables[entry.user_override] = module, name
            else:
                plain.append(((module, name), entry))
    return import_module("torch.utils._config_module")._UNSET_SENTINEL, variables, plain


def restore(wanted: Mapping[tuple[str, str], object]) -> None:
    """Puts back what `settings` returned, and forgets what has been compiled."""
    forget()
    found = settings()
    for module, name in found.keys() - wanted.keys():
        # Deleting an option drops its value and the caches made from it, but also hides it.
        delattr(sys.modules[module], name)
        sys.modules[module]._config[name].hide = False
    for (module, name), value in wanted.items():
        if found.get((module, name), found) is not value:
            setattr(sys.modules[module], name, value)


@uses("torch._dynamo.backends.registry.lookup_backend")
def backend_named(name: str) -> Callable[..., Any] | None:
    registry = import_module("torch._dynamo.backends.registry")
    return registry.lookup_backend(name) if name in backend_names() else None


@uses("torch._dynamo.list_backends")
def backend_names() -> list[str]:
    return list(import_module("torch._dynamo").list_backends(exclude_tags=()))


@uses("torch._dynamo.utils.counters")
def graph_count() -> int:
    """DDP hands a backend one graph in several pieces, so the backend cannot do the counting."""
    return int(import_module("torch._dynamo.utils").counters["stats"]["unique_graphs"])


def break_reasons() -> list[str]:
    counts = import_module("torch._dynamo.utils").counters["graph_break"]
    return list(dict.fromkeys(str(reason).strip().partition("\n")[0] for reason in counts))


@uses("torch._dynamo.exc.Unsupported", "torch._dynamo.exc.UserError")
def is_graph_break(error: BaseException) -> bool:
    errors = import_module("torch._dynamo.exc")
    return isinstance(error, errors.Unsupported | errors.UserError)


@uses("torch._C._distributed_c10d._get_work_registry_size")
def unawaited() -> int:
    """How many results of functional collectives nobody has waited for."""
    return int(import_module("torch._C._distributed_c10d")._get_work_registry_size())


@uses("torch._inductor.graph.GraphLowering.save_output_code", "torch._inductor.config.fallback_random")
@contextmanager
def inductor_observed(take_code: Callable[[str], None]) -> Iterator[None]:
    """Inductor hands over its code, also from the cache, and draws the same random numbers as eager code."""
    lowering = import_module("torch._inductor.graph").GraphLowering
    undo = replace(lowering, "save_output_code", staticmethod(take_code))
    try:
        with import_module("torch._inductor.config").patch(fallback_random=True):
            yield
    finally:
        undo()


@uses("torch._dynamo.eval_frame.OptimizedModule", "torch.nn.Module._compiled_call_impl")
@uses(
    "torch._dynamo.eval_frame._TorchDynamoContext._torchdynamo_orig_callable",
    "torch._dynamo.eval_frame.DisableContext._torchdynamo_disable",
)
def is_compiled(fn: object) -> bool:
    wrapper = import_module("torch._dynamo.eval_frame").OptimizedModule
    marks = getattr(fn, "__dict__", {})
    return (
        isinstance(fn, wrapper)
        or marks.get("_compiled_call_impl") is not None
        or ("_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable"))
    )
