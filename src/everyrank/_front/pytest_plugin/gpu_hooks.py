"""Gives virtual or shared GPUs to the pytest process, and so to collection and to all that it starts."""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack
from functools import partial
from itertools import pairwise

import pytest

from everyrank._core.compat import pytest_private
from everyrank._core.model.errors import UsageError
from everyrank._core.model.shared_hardware import Hardware, SharedHardware, chosen_hardware
from everyrank._core.model.variables import SHARED_GPUS, VIRTUAL_GPUS
from everyrank._core.model.virtual_hardware import VirtualHardware
from everyrank._core.system import oscalls
from everyrank._core.system.patching import when_imported
from everyrank._front.pytest_plugin import report_properties, settings
from everyrank._front.pytest_plugin.flags import FRESH_SESSION
from everyrank._rank.platform import node_gpus, shared_gpus, virtual_gpus

_NAME = "everyrank-gpus"


def register(config: pytest.Config, options: object) -> None:
    """`options` are the flags as far as pytest has parsed them."""
    # A fresh session has the GPUs of the world that it serves, which may be others than the run's.
    if config.pluginmanager.has_plugin(_NAME) or config.pluginmanager.has_plugin(FRESH_SESSION):
        return
    if getattr(options, "help", False) or getattr(options, "version", False):
        return
    try:
        chosen = settings.read_keys(config) | settings.read_flags(config, options)
        hardware = chosen_hardware(chosen, os.environ)
        held = ExitStack()
        config.add_cleanup(held.close)
        environment = held.enter_context(pytest.MonkeyPatch.context())
        for name, variable in (("virtual_gpus", VIRTUAL_GPUS), ("shared_gpus", SHARED_GPUS)):
            if chosen.get(name) == 0:
                environment.delenv(variable, raising=False)
        if hardware is None:
            return
        uncaptured = partial(pytest_private.uncaptured, config)
        if isinstance(hardware, SharedHardware):
            _start_again_if_need_be(hardware, uncaptured)
        gpus = node_gpus.for_descendants(
            hardware, chosen.get("check", ""), chosen.get("ignore", ()), uncaptured
        )
        for name, value in held.enter_context(gpus).items():
            environment.setenv(name, value)
        if isinstance(hardware, VirtualHardware):
            from everyrank import _virtual_gpu

            when_imported("torch", lambda torch: _virtual_gpu.install(*hardware))
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    config.pluginmanager.register(GpuHooks(hardware), _NAME)


def _start_again_if_need_be(hardware: SharedHardware, uncaptured: node_gpus.Uncaptured) -> None:
    """A library can be preloaded only as a process starts."""
    from everyrank._virtual_gpu import shared

    library = shared_gpus.library()
    if shared.is_loaded(library):
        return
    words = sys.orig_argv
    is_pytest = ("-m", "pytest") in pairwise(words) or os.path.basename(sys.argv[0]) in ("pytest", "py.test")
    if not is_pytest or str(library) in os.environ.get("LD_PRELOAD", ""):
        raise UsageError(
            "Shared GPUs have to be loaded as a process starts, and this one cannot start again. "
            f"Run it as: everyrank exec --check off --shared-gpus {hardware.gpus} -- COMMAND"
        )
    with uncaptured():
        oscalls.flush_output()
        os.execve(sys.executable, words, os.environ | shared.preloading(library, os.environ))


class GpuHooks:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware

    def pytest_report_header(self) -> str:
        instead = ", in place of any real ones" if isinstance(self._hardware, VirtualHardware) else ""
        return f"everyrank: {self._hardware} on each node{instead}"

    # Last, since a marked test may only now become one item for each size.
    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            report_properties.note_hardware(item, self._hardware)

    def pytest_runtest_logstart(self) -> None:
        virtual_gpus.forget_accesses()
