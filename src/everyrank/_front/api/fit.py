"""`assert_fits`: the real model, on the real number of ranks, fits in the GPUs' memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from everyrank._core.model.engines import ENGINES, traits_of
from everyrank._core.model.errors import UsageError
from everyrank._core.model.options import OPTIONS
from everyrank._core.model.outcomes import Status
from everyrank._core.model.spec import WorldSpec
from everyrank._front.api import run_context
from everyrank._front.api.invariance import check_call
from everyrank._front.api.run import error_of, run_job
from everyrank._front.api.specs import make_spec
from everyrank._launch.engines.runner import function_job
from everyrank._tools.fit.cast import Cast

if TYPE_CHECKING:
    from everyrank._rank.worker.job import FunctionJob
    from everyrank._rank.worker.script_job import ScriptJob
    from everyrank._tools.fit.prediction import Prediction

_GPUS_IN_A_NODE = 8


class Peak(NamedTuple):
    """The most memory that a rank needs, in bytes."""

    allocated: int
    """As ``torch.cuda.max_memory_allocated()`` would say on a card."""
    reserved: int
    """As ``torch.cuda.max_memory_reserved()`` would say."""


def assert_fits(
    fn: Callable[..., object],
    size: int,
    *,
    steps: int = 3,
    run_ranks: Iterable[int] | Literal["all"] = (),
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    **keywords: Any,
) -> list[Peak]:
    """Fails unless ``fn(world)`` fits in each GPU's memory. Returns each rank's `Peak`.

    It runs on virtual GPUs for `steps` optimizer steps, and computes only integers and small tensors. Of more
    than 8 ranks only a few run, among them `run_ranks`. The other keywords are those of `run`.
    """
    __tracebackhide__ = True
    from everyrank._tools.fit import report

    check_call("assert_fits", [fn], (), args)
    defaults = dict(run_context.current().defaults)
    for name in ("engine", "nodes", "shared_gpus", "device", "backend"):
        defaults.pop(name, None)
    prediction = predict(
        function_job(fn, args, kwargs),
        getattr(fn, "__qualname__", type(fn).__qualname__),
        lambda **choices: make_spec(1, defaults, **choices),
        size,
        steps,
        run_ranks,
        keywords,
    )
    text = report.render(prediction)
    if prediction.answer == "does not fit":
        raise AssertionError(text)
    if prediction.doubt:
        raise UsageError(text)
    if prediction.verdict.status is not Status.PASSED:
        error = error_of(prediction.verdict)
        if prediction.verdict.status is not Status.SKIPPED:
            error.args = (text, *error.args[1:])
        raise error
    print(text)
    peaks = {
        rank: Peak(c.memory.allocated, c.memory.reserved) for c in prediction.classes for rank in c.ranks
    }
    return [peaks.get(rank, Peak(0, 0)) for rank in range(size)]


def predict(
    job: FunctionJob | ScriptJob,
    name: str,
    spec_of: Callable[..., WorldSpec],
    size: object,
    steps: object,
    run_ranks: object,
    keywords: Mapping[str, Any],
) -> Prediction:
    """For both front ends. `spec_of` makes a world of one from `run`'s keywords."""
    __tracebackhide__ = True
    if type(size) is not int or size < 1:
        raise UsageError(f"The number of ranks must be that of the real run, at least 1, not {size!r}.")
    if type(steps) is not int or steps < 1:
        raise UsageError(f"steps must be a number of optimizer steps, at least 1, not {steps!r}.")
    choices = {key: value for key, value in keywords.items() if value is not None}
    for key in ("shared_gpus", "faults", "share_devices"):
        if choices.get(key):
            raise UsageError(f"{key} has no place in a prediction, which gives each rank a virtual GPU.")
    nodes = OPTIONS["nodes"].kind.check("nodes", choices.pop("nodes")) if "nodes" in choices else None
    choices.setdefault("virtual_gpus", max(size // nodes, 1) if nodes else min(size, _GPUS_IN_A_NODE))
    spec = spec_of(**choices)
    if spec.virtual is None or spec.device != "cuda":
        raise UsageError(
            "A prediction runs on virtual GPUs, so leave the device at cuda, with at least one GPU."
        )
    if not traits_of(spec.engine).fresh_processes:
        raise UsageError("A prediction needs fresh processes. Use the fork or spawn engine.")
    gpus = spec.virtual.gpus
    local_size = size // nodes if nodes else min(size, gpus)
    if not 0 < local_size <= gpus or size % local_size or size % (nodes or 1):
        raise UsageError(
            f"{size} ranks cannot be spread evenly over {nodes or 'any number of'} nodes with {gpus} GPUs "
            "each. Change the number of ranks, or of virtual GPUs."
        )
    cast = Cast.first(size, local_size, _ranks(run_ranks, size))
    if len(cast.running) > (most := ENGINES[spec.engine or "fork"].most_ranks):
        raise UsageError(f"At most {most} ranks can run, not {len(cast.running)}. Name fewer to run.")
    run_context.current().runner.begin_warming(spec)
    from everyrank._tools.fit import prediction

    return prediction.predict(job, spec, cast, steps, lambda job, spec: run_job(job, spec, name))


def _ranks(asked: object, size: int) -> list[int]:
    if isinstance(asked, str) and asked == "all":
        return list(range(size))
    ranks = list(asked) if isinstance(asked, Iterable) and not isinstance(asked, str) else None
    if ranks is None or not all(type(rank) is int and 0 <= rank < size for rank in ranks):
        raise UsageError(f"The ranks to run must be `all`, or a list of ranks below {size}, not {asked!r}.")
    return ranks
