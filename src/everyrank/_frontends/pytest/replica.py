"""pytest in a fresh interpreter, set up like the one that the user started.

The command line is not replayed: `--basetemp` would wipe the folder, and `--junitxml` the file.
"""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pytest

from everyrank._engines import warming
from everyrank._engines.hazards import Hazard
from everyrank._frontends.pytest import private
from everyrank._frontends.pytest.plugin import REPLICA, lookout
from everyrank._rank import pickling

# Options that select tests, start processes or write files. The replica sees them only after collection.
_HELD_BACK = (
    *("file_or_dir", "keyword", "markexpr", "deselect", "ignore", "ignore_glob", "pyargs", "maxfail"),
    *("lf", "failedfirst", "newfirst", "stepwise", "cacheclear", "capture", "usepdb", "trace"),
    *("basetemp", "xmlpath", "log_file", "debug", "pastebin", "htmlpath", "report_log", "json_report"),
    *("numprocesses", "dist", "tx", "looponfail", "cov_", "no_cov", "reruns", "allure", "testmon"),
    *("splits", "group", "shard", "num_shards", "store_durations"),
)


@dataclass(frozen=True)
class Recipe:
    arguments: tuple[str, ...]
    directory: str
    options: dict[str, bytes]
    worker_input: bytes | None

    @classmethod
    def of(cls, config: pytest.Config) -> Recipe:
        option = config.option
        arguments = ["-s", "-qq", f"--rootdir={config.rootpath}", f"--assert={option.assertmode}"]
        arguments += ["-c", str(config.inipath or os.devnull), f"--import-mode={option.importmode}"]
        arguments.append(f"--confcutdir={option.confcutdir or config.known_args_namespace.confcutdir}")
        arguments += ["--noconftest"] * option.noconftest
        arguments += ["--disable-plugin-autoload"] * getattr(option, "disable_plugin_autoload", False)
        for name in option.plugins or ():
            arguments += ["-p", name]
        for setting in (*(option.override_ini or ()), "addopts=", "log_file=", "log_cli=false", "testpaths="):
            arguments += ["-o", setting]
        options = {}
        for name, value in vars(option).items():
            with suppress(Exception):
                options[name] = pickling.dumps(value)
        worker_input = pickling.dumps(config.workerinput) if hasattr(config, "workerinput") else None
        return cls(tuple(arguments), str(config.invocation_params.dir), options, worker_input)

    def collect(self, files: Sequence[str]) -> pytest.Session:
        """Raises what kept one of the files from being collected."""
        observer = _Observer()
        here, more = os.getcwd(), os.environ.pop("PYTEST_ADDOPTS", None)
        os.chdir(self.directory)
        try:
            session = private.collect([*self.arguments, *files], [observer], self._configure)
        finally:
            os.chdir(here)
            if more is not None:
                os.environ["PYTEST_ADDOPTS"] = more
        if observer.errors:
            raise observer.errors[0]
        self._set_options(session.config, held_back=True)
        return session

    def _configure(self, config: Any) -> None:
        self._set_options(config, held_back=False)
        if self.worker_input is not None:
            config.workerinput = pickle.loads(self.worker_input)

    def _set_options(self, config: pytest.Config, *, held_back: bool) -> None:
        for name, value in self.options.items():
            if _is_held_back(name) == held_back:
                with suppress(Exception):
                    setattr(config.option, name, pickle.loads(value))


def _is_held_back(name: str) -> bool:
    return any(
        name == held or name.startswith(held if held.endswith("_") else f"{held}_") for held in _HELD_BACK
    )


class _Observer:
    __name__ = REPLICA

    def __init__(self) -> None:
        self.errors: list[BaseException] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        # Nothing that a replica prints about its own session is news.
        private.redirect_terminal(session.config, io.StringIO())

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self) -> Any:
        report = yield
        if not report.passed and (excinfo := getattr(getattr(report, "call", None), "excinfo", None)):
            error = excinfo.value
            self.errors.append(
                error.__cause__ or error if isinstance(error, pytest.Collector.CollectError) else error
            )
        return report


@dataclass(frozen=True)
class Replica:
    """The warm-up of a fresh host."""

    recipe: Recipe
    files: tuple[str, ...]
    preload: tuple[str, ...]
    allowed_readers: Sequence[str] | None

    def __call__(self) -> list[Hazard]:
        from everyrank._frontends.pytest import inside

        hazards = warming.warm(
            lambda: warming.preload(warming.LAZY, self.preload, self.files), self.allowed_readers
        )
        if hazards or not self.files:
            return hazards
        session = self.recipe.collect(self.files)
        inside.adopt(session)
        return lookout(session.config).hazards(self.allowed_readers) + warming.stop_openmp()
