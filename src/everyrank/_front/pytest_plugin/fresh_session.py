"""pytest in a fresh interpreter, set up like the one that the user started.

The command line is not replayed, since `--basetemp` would empty the folder, and `--junitxml` the file.
"""

from __future__ import annotations

import argparse
import io
import os
import pickle
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pytest

from everyrank._core.compat import pytest_private
from everyrank._core.model.errors import UsageError
from everyrank._core.system import pickling
from everyrank._front.pytest_plugin.flags import FRESH_SESSION

# Options that select tests, start processes or write files. A fresh session gets them only after collection.
_HELD_BACK = frozenset(
    (
        *("file_or_dir", "pyargs", "ignore", "ignore_glob", "maxfail", "capture", "usepdb", "trace"),
        *("lf", "failedfirst", "newfirst", "stepwise", "stepwise_skip", "stepwise_reset", "cacheclear"),
        *("basetemp", "xmlpath", "log_file", "debug", "pastebin"),
    )
)
# So do all options of these plugins. They go by plugin, since the user's own may have a similar name.
_HELD_BACK_PLUGINS = (
    *("xdist", "pytest_cov", "pytest_rerunfailures", "pytest_split", "pytest_shard", "testmon"),
    *("pytest_html", "pytest_reportlog", "pytest_jsonreport", "allure_pytest"),
)


@dataclass(frozen=True)
class Recipe:
    """What a fresh interpreter needs to configure pytest as the user's process has."""

    arguments: tuple[str, ...]
    directory: str
    options: dict[str, bytes]
    """As pytest has parsed them, so it does not matter how or where they were written."""
    held_back: frozenset[str]
    flags: dict[str, str]
    """The option that each flag sets."""
    given: frozenset[str]
    """The options that do not have their default."""
    invocation: tuple[str, ...]
    argv: tuple[str, ...]
    worker_input: bytes | None

    @classmethod
    def of(cls, config: pytest.Config) -> Recipe:
        option = config.option
        arguments = ["-s", "-qq", f"--rootdir={config.rootpath}", f"--assert={option.assertmode}"]
        arguments += ["-c", str(config.inipath or os.devnull), f"--import-mode={option.importmode}"]
        arguments.append(f"--confcutdir={option.confcutdir or config.known_args_namespace.confcutdir}")
        if option.noconftest:
            arguments.append("--noconftest")
        if getattr(option, "disable_plugin_autoload", False):
            arguments.append("--disable-plugin-autoload")
        by_name = [plugin for plugin in config.invocation_params.plugins or () if isinstance(plugin, str)]
        for name in (*by_name, *(option.plugins or ())):
            arguments += ["-p", name]
        for setting in (*(option.override_ini or ()), "addopts=", "log_file=", "log_cli=false", "testpaths="):
            arguments += ["-o", setting]
        options = {}
        for name, value in vars(option).items():
            with suppress(Exception):
                options[name] = pickling.dumps(value)
        defaults = pytest_private.option_defaults(config)
        return cls(
            tuple(arguments),
            str(config.invocation_params.dir),
            options,
            _HELD_BACK | pytest_private.options_of(config, _HELD_BACK_PLUGINS),
            dict(pytest_private.flag_table(config)),
            frozenset(name for name in defaults if getattr(option, name, None) is not defaults[name]),
            tuple(map(str, config.invocation_params.args)),
            tuple(sys.argv),
            pickling.dumps(config.workerinput) if hasattr(config, "workerinput") else None,
        )

    def collect(self, files: Sequence[str]) -> pytest.Session:
        """Raises what kept one of the files from being collected."""
        collector = _CollectionPlugin(self)
        sys.argv[:] = self.argv
        here, more = os.getcwd(), os.environ.pop("PYTEST_ADDOPTS", None)
        os.chdir(self.directory)
        try:
            session = pytest_private.collect([*self.arguments, *files], [collector], self._configure)
        finally:
            os.chdir(here)
            if more is not None:
                os.environ["PYTEST_ADDOPTS"] = more
        if collector.errors:
            raise collector.errors[0]
        self.set_options(session.config, self.held_back)
        return session

    def _configure(self, config: Any) -> None:
        # A conftest.py that this process does not load may have declared some.
        pytest_private.flag_table(config).update(self.flags)
        if lost := self.set_options(config, (self.options.keys() | self.given) - self.held_back):
            _refuse_to_read(config.option, lost)
        if self.worker_input is not None:
            config.workerinput = pickle.loads(self.worker_input)

    def set_options(self, config: pytest.Config, names: Iterable[str]) -> set[str]:
        """Returns those that were given, and whose values did not survive pickling."""
        lost = set()
        for name in names:
            try:
                value = pickle.loads(self.options[name])
            except Exception:
                lost.add(name)
            else:
                # Early hooks read the second, and pytest takes -W from there.
                for namespace in (config.option, config.known_args_namespace):
                    setattr(namespace, name, value)
        return lost & self.given


def _refuse_to_read(option: argparse.Namespace, lost: set[str]) -> None:
    """Only a test that uses such an option is an error. With the default it would test something else."""

    class Incomplete(argparse.Namespace):
        def __getattr__(self, name: str) -> Any:
            if name not in lost:
                raise AttributeError(name)
            raise UsageError(
                f"The value of the option {name!r} cannot be pickled, so a rank that is a fresh interpreter "
                "lacks it. Let the option hold something plain, such as a path in place of an open file."
            )

    for name in lost:
        vars(option).pop(name, None)
    option.__class__ = Incomplete


class _CollectionPlugin:
    __name__ = FRESH_SESSION

    def __init__(self, recipe: Recipe) -> None:
        self.errors: list[BaseException] = []
        self._recipe = recipe

    def pytest_addoption(self, parser: pytest.Parser) -> None:
        pytest_private.require_no_option(parser)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Any:
        early_config.invocation_params = replace(early_config.invocation_params, args=self._recipe.invocation)
        # Only plugins' options so far: the value of a conftest.py's may be of a class that it defines.
        declared = pytest_private.option_defaults(early_config).keys()
        self._recipe.set_options(early_config, (declared & self._recipe.given) - self._recipe.held_back)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Any:
        """The pytest process has selected, and from other files too. Any test here may be asked for."""
        collected = list(items)
        result = yield
        items[:] = dict.fromkeys((*items, *collected))
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        # The pytest process prints the same header and counts.
        pytest_private.redirect_terminal(session.config, io.StringIO())

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self) -> Any:
        report = yield
        if not report.passed and (excinfo := getattr(getattr(report, "call", None), "excinfo", None)):
            error = excinfo.value
            self.errors.append(
                error.__cause__ or error if isinstance(error, pytest.Collector.CollectError) else error
            )
        return report
