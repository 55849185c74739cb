"""--ranks-virtual-gpus: gives them to the pytest process, and so to collection and to all that it starts."""

from __future__ import annotations

import os
from functools import partial

import pytest

from everyrank._core.compat import pytest_private
from everyrank._core.model.errors import UsageError
from everyrank._core.model.variables import VIRTUAL_GPUS
from everyrank._core.model.virtual_hardware import VirtualHardware
from everyrank._core.system.patching import when_imported
from everyrank._front.pytest_plugin import report_properties, settings
from everyrank._front.pytest_plugin.flags import FRESH_SESSION
from everyrank._rank.platform import virtual_gpus

_NAME = "everyrank-virtual-gpus"


def register(config: pytest.Config, options: object) -> None:
    """`options` are the flags as far as pytest has parsed them."""
    # A fresh session has the GPUs of the world that it serves, which may be others than the run's.
    if config.pluginmanager.has_plugin(_NAME) or config.pluginmanager.has_plugin(FRESH_SESSION):
        return
    if getattr(options, "help", False) or getattr(options, "version", False):
        return
    try:
        chosen = settings.read_keys(config) | settings.read_flags(config, options)
        hardware = None if chosen.get("virtual_gpus") == 0 else VirtualHardware.chosen(chosen, os.environ)
        environment = pytest.MonkeyPatch()
        config.add_cleanup(environment.undo)
        if hardware is None:
            environment.delenv(VIRTUAL_GPUS, raising=False)
            return
        virtual_gpus.build(partial(pytest_private.uncaptured, config))
        ignoring = virtual_gpus.ignoring(chosen.get("check", ""), chosen.get("ignore", ()))
        for name, value in (virtual_gpus.environment(hardware, os.environ) | ignoring).items():
            environment.setenv(name, value)
        from everyrank import _virtual_gpu

        when_imported("torch", lambda torch: _virtual_gpu.install(*hardware))
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    config.pluginmanager.register(VirtualGpuHooks(hardware), _NAME)


class VirtualGpuHooks:
    def __init__(self, hardware: VirtualHardware) -> None:
        self._hardware = hardware

    def pytest_report_header(self) -> str:
        return f"everyrank: {self._hardware} on each node, in place of any real ones"

    # Last, since a marked test may only now become one item for each size.
    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            report_properties.note_virtual(item, self._hardware)

    def pytest_runtest_logstart(self) -> None:
        virtual_gpus.forget_accesses()
