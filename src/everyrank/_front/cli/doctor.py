"""`everyrank doctor`: what works on this machine, and why the rest does not."""

from __future__ import annotations

import json
import math
import os
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from platform import platform as system_name
from platform import python_version
from typing import TYPE_CHECKING, Any

from everyrank._core.compat import declarations
from everyrank._core.model.engines import ENGINES
from everyrank._core.model.errors import UsageError, WorldError, WorldSkipped
from everyrank._core.model.names import counted
from everyrank._core.model.options import At
from everyrank._core.model.spec import WorldSpec
from everyrank._front.api.run import run
from everyrank._front.cli.arguments import Parser
from everyrank._rank import platform
from everyrank._rank.platform import probes
from everyrank._rank.platform.pairing import go_together
from everyrank._virtual_gpu.build import ensure_built

if TYPE_CHECKING:
    from everyrank._rank.worker.world import World

OK, ABSENT, FAILED = "ok", "-", "FAILED"
_SETTINGS = ("GLOO_", "NCCL_", "TORCH_NCCL_", "TORCH_DISTRIBUTED_", "TP_", "UCC_", "UCX_", "OMP_NUM_THREADS")
# What to do about the failures whose own words do not say.
_ADVICE = {
    "Unable to find address for": "GLOO_SOCKET_IFNAME names no interface that has an address. Unset it.",
    "unsupported gloo device": "This torch lacks the transport that GLOO_DEVICE_TRANSPORT names. Unset it.",
    "ncclSystemError": "Run again with NCCL_DEBUG=INFO. In a container, /dev/shm may be too small.",
    "out of memory": "Another program may hold the device. Hide that device with its visibility variable.",
    "Too many open files": "Raise the limit with `ulimit -n`.",
}


@dataclass(frozen=True)
class Check:
    state: str
    text: str
    explanation: str = ""


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        At.DOCTOR,
        "List torch, devices, backends and engines, and try an all_reduce on 2 ranks on each.",
        epilog="The exit status is 1 if something installed does not work. What is absent is no failure.",
    )
    parser.add_argument(
        "--virtual-gpus", action="store_true", help="build the virtual GPUs if need be, and try them"
    )
    arguments = parser.parse_args(argv)
    timeout = parser.choices(arguments)["timeout"]
    if timeout == math.inf:
        raise UsageError(f"--timeout must be a positive number of seconds, not {timeout:g}.")

    print(f"everyrank {version('everyrank')}, Python {python_version()}, {system_name()}")
    try:
        print(_torch())
    except Exception as error:
        print(f"torch cannot be used: {type(error).__name__}: {error}\nInstall torch 2.6 or later.")
        return 1

    libraries = _section("Libraries", [*declarations.TESTED, "private"], lambda name: _library(name, timeout))
    devices = _section("Devices", platform.device_names(), _device)
    present = [name for name, line in devices if line.state == OK]
    settings = (
        *_SETTINGS,
        *(name for each in present for name in probes.visibility(platform.device_of(each), {})),
    )
    backends = _section("Backends", platform.backend_names(), lambda name: _backend(name, present, timeout))
    engines = _section("Engines", list(ENGINES), lambda name: iter([_try(timeout, engine=name)]))
    virtual = _section(
        "Virtual GPUs", ["virtual"], lambda _: iter([_virtual(arguments.virtual_gpus, timeout)])
    )
    shared = _section("Shared GPUs", ["shared"], lambda _: iter([_shared(timeout)]))
    if found := sorted(name for name in os.environ if name.startswith(settings)):
        print("\nVariables", *(f"  {name}={os.environ[name]}" for name in found), sep="\n")

    lines = (*libraries, *devices, *backends, *engines, *virtual, *shared)
    failed = dict.fromkeys(name for name, line in lines if line.state == FAILED)
    print(f"\nNot working: {', '.join(failed)}." if failed else "\nEverything that is installed works.")
    return int(bool(failed))


def _torch() -> str:
    import torch
    import torch.distributed as dist

    if not dist.is_available():
        raise RuntimeError(f"torch {torch.__version__} was built without torch.distributed")
    return f"torch {torch.__version__} in {os.path.dirname(torch.__file__)}"


def _section(
    title: str, names: Sequence[str], examine: Callable[[str], Iterator[Check]]
) -> list[tuple[str, Check]]:
    print(f"\n{title}", flush=True)
    width = max(8, *map(len, names))
    shown: list[tuple[str, Check]] = []

    def show(name: str, line: Check) -> None:
        print(f"  {name:{width}}  {line.state:6}  {line.text}", flush=True)
        if line.explanation and all(line.explanation != earlier.explanation for _, earlier in shown):
            print(textwrap.indent(line.explanation, " " * 6), flush=True)
        shown.append((name, line))

    for name in names:
        try:
            for line in examine(name):
                show(name, line)
        except UsageError as error:
            show(name, Check(FAILED, "cannot be used", str(error)))
    return shown


def _library(name: str, timeout: float) -> Iterator[Check]:
    if name == "private":
        yield _private_names(timeout)
        return
    oldest, newest = declarations.TESTED[name]
    found = declarations.installed(name)
    text, tested = "{}.{}".format(*found), "{}.{} to {}.{}".format(*oldest, *newest)
    if found < oldest:
        yield Check(FAILED, f"{text} is too old: everyrank needs {tested}")
    elif found > newest:
        yield Check(OK, f"{text} is newer than any version that everyrank was tested on ({tested})")
    else:
        yield Check(OK, f"{text} (tested on {tested})")


def _private_names(timeout: float) -> Check:
    command = [sys.executable, "-c", f"from {declarations.__name__} import main; main()"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=True)
    except subprocess.SubprocessError as error:
        return Check(FAILED, "the names could not be checked", str(getattr(error, "stderr", "") or error))
    names = json.loads(done.stdout.splitlines()[-1])
    if missing := names["missing"]:
        advice = "What needs them will not work. Upgrade everyrank, or install a version that was tested."
        text = f"torch and pytest lack {len(missing)} of the private names that everyrank uses"
        return Check(FAILED, text, "\n".join([*missing, advice]))
    text = f"torch and pytest have the {len(names['found'])} private names that everyrank uses"
    if unchecked := names["unchecked"]:
        text += f" ({len(unchecked)} more are in modules that cannot be imported here)"
    return Check(OK, text)


def _device(name: str) -> Iterator[Check]:
    survey = probes.survey_device(name)
    if name == "cpu":
        yield Check(OK, f"{os.cpu_count()} cores")
    elif survey.count:
        yield Check(OK, ", ".join(filter(None, [f"{survey.count} found", probes.describe_device(name)])))
    else:
        hidden = probes.visibility(platform.device_of(name), {}).items()
        none = "none found" + "".join(f" with {key}={value!r}" for key, value in hidden)
        yield Check(FAILED if survey.broken else ABSENT, survey.why_none or none)


def _backend(name: str, present: Sequence[str], timeout: float) -> Iterator[Check]:
    row = platform.backend_of(name)
    # Under ROCm one GPU has two names. Try it once.
    devices = {platform.device_of(each).torch_type: each for each in present if go_together(each, name)}
    if not devices:
        yield Check(ABSENT, f"needs a device: {' or '.join(row.devices)}")
        return
    if not (survey := probes.survey_backend(name)).count:
        yield Check(FAILED if survey.broken else ABSENT, survey.why_none)
        return
    description = probes.describe_backend(name)
    for device in devices.values():
        size, share, how = 2, False, f"with {device} tensors"
        if platform.missing(WorldSpec(device=device, backend=name)):
            size, share = (2, True) if row.shares_devices else (1, False)
            how += ", sharing the one device" if share else ", as there is one device"
        if device == "mps" and name == "gloo":
            yield Check(ABSENT, "gloo takes no mps tensors, so tests on mps must send CPU copies")
            continue
        line = _try(timeout, size, device=device, backend=name, share_devices=share)
        yield Check(
            line.state, f"{line.text} {how}{f' ({description})' if description else ''}", line.explanation
        )


class _NotBuilt(Exception):
    pass


def _virtual(build: bool, timeout: float) -> Check:
    def stop(progress: str) -> None:
        raise _NotBuilt

    try:
        if not build:
            ensure_built(stop)
    except _NotBuilt:
        return Check(ABSENT, "not built yet: `everyrank doctor --virtual-gpus` builds and tries them")
    except UsageError as error:
        return Check(ABSENT, str(error))
    line = _try(timeout, virtual_gpus=2)
    return Check(line.state, f"{line.text} with cuda tensors and nccl", line.explanation)


def _shared(timeout: float) -> Check:
    try:
        line = _try(timeout, shared_gpus=2)
    except UsageError as error:
        return Check(ABSENT, str(error))
    return Check(line.state, f"{line.text} with nccl, on one card", line.explanation)


def _try(timeout: float, size: int = 2, **keywords: Any) -> Check:
    what = f"all_reduce on {counted(size, 'rank')}"
    began = time.monotonic()
    try:
        sums = run(_all_reduce, size, timeout=timeout, **keywords)
    except (WorldError, WorldSkipped, OSError) as error:
        advice = [text for sign, text in _ADVICE.items() if sign in str(error)]
        return Check(FAILED, what, "\n".join([str(error).rstrip(), *advice]))
    expected = [float(2**size - 1), float(size)]
    if sums != [expected] * size:
        wrong = f"Every rank should hold {expected}, but they hold {sums}. `everyrank conform` tells more."
        return Check(FAILED, what, wrong)
    return Check(OK, f"{what} in {time.monotonic() - began:.2f} s" if "engine" in keywords else what)


def _all_reduce(world: World) -> list[float]:
    import torch
    import torch.distributed as dist

    x = torch.tensor([2.0**world.rank, 1.0], device=world.device)
    dist.all_reduce(x)
    return x.tolist()
