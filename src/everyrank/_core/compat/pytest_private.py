"""Everything that we touch of pytest and its plugins beyond their documented interface."""

from __future__ import annotations

import copy
import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import pytest
from _pytest._code.code import ReprExceptionInfo, ReprFileLocation, ReprTracebackNative
from _pytest.assertion import util as assertion
from _pytest.config import _prepareconfig
from _pytest.debugging import pytestPDB
from _pytest.fixtures import FixtureDef
from _pytest.monkeypatch import derive_importpath
from _pytest.skipping import evaluate_xfail_marks, xfailed_key
from _pytest.tmpdir import tmppath_result_key
from _pytest.unittest import TestCaseFunction

from everyrank._core.compat.declarations import uses
from everyrank._core.system import patching

# The entry point uses this one itself, since it must do so before any other module of ours is imported.
uses("_pytest.assertion.rewrite.AssertionRewritingHook._must_rewrite")
# These are compared by name, where pytest may not be loaded or a plugin is picked by its module.
uses("_pytest.outcomes.XFailed", "_pytest.runner", "_pytest.skipping", "_pytest.capture", "_pytest.logging")
uses("_pytest.junitxml", "_pytest.cacheprovider", "_pytest.stepwise", "_pytest.terminal")

# Items.


@uses("pytest.Function._fixtureinfo", "_pytest.mark.structures.NodeKeywords._markers")
def labelled_copy(item: pytest.Function, label: str) -> pytest.Function:
    """Another test of the same function and parameters, whose id has `label` before those."""
    callspec = getattr(item, "callspec", None)
    name = item.name
    parameters = f"{label}-{name[name.index('[') + 1 : -1]}" if callspec and "[" in name else label
    twin: Any = type(item).from_parent(
        item.parent,
        name=name,
        originalname=item.originalname,
        callspec=callspec,
        fixtureinfo=item._fixtureinfo,
        **({} if is_unittest(item) or item.cls else {"callobj": item.obj}),
    )
    twin.name = f"{name.partition('[')[0] if callspec else name}[{parameters}]"
    _update_id(twin)
    twin.own_markers[:] = item.own_markers
    twin.extra_keyword_matches |= item.extra_keyword_matches
    twin.user_properties[:] = item.user_properties
    twin.keywords.update({**item.keywords._markers, twin.name: True})  # type: ignore[attr-defined]
    return twin  # type: ignore[no-any-return]


@uses("_pytest.nodes.Node._id", since=(9, 2))
@uses("_pytest.nodes.Node._nodeid", until=(9, 1))
def _update_id(item: Any) -> None:
    if hasattr(item, "_id"):
        item._id = type(item._id).parse(f"{item.parent.nodeid}::{item.name}")
    else:
        item._nodeid = f"{item.parent.nodeid}::{item.name}"


@uses("_pytest.python.CallSpec2._idlist")
def case_name(item: pytest.Function) -> tuple[str, list[str], dict[str, int]] | None:
    """Of a parametrized test: its name, the parts of its id, and the position of each parameter's value."""
    if not hasattr(item, "callspec"):
        return None
    return item.name, list(item.callspec._idlist), item.callspec.indices


def set_case_name(item: pytest.Function, name: str, parts: list[str], indices: dict[str, int]) -> None:
    item.callspec = dataclasses.replace(item.callspec, _idlist=parts, indices=indices)
    item.name = name
    _update_id(item)


@uses("_pytest.mark.structures.NodeKeywords._markers")
def set_marks(item: pytest.Function, marks: list[pytest.Mark]) -> None:
    keywords: Any = item.keywords
    for mark in item.own_markers:
        keywords._markers.pop(mark.name, None)
    item.own_markers[:] = marks
    keywords.update((mark.name, mark) for mark in marks)


@uses("_pytest.unittest.TestCaseFunction")
def is_unittest(item: pytest.Item) -> bool:
    return isinstance(item, TestCaseFunction)


def test_case(item: Any) -> Any:
    """An instance of a unittest item's class. Before pytest 8.2 the item has one only while it runs."""
    return item.instance or item.cls(item.originalname)


@uses("pytest.Function._initrequest", "pytest.Function._report_sections")
def reset(item: pytest.Function) -> None:
    """Makes an item ready to run, as the first time."""
    item._initrequest()
    item._report_sections.clear()
    if is_unittest(item):
        # pytest looks the method up by the item's name.
        item.name = item.originalname


def parameters(item: pytest.Function) -> dict[str, object]:
    return dict(item.callspec.params) if hasattr(item, "callspec") else {}


def set_parameters(item: pytest.Function, values: dict[str, object]) -> None:
    if values:
        item.callspec = copy.copy(item.callspec)
        object.__setattr__(item.callspec, "params", {**item.callspec.params, **values})


@uses("_pytest.fixtures.FuncFixtureInfo.name2fixturedefs")
def fixture_definition(item: pytest.Function, name: str) -> Any:
    definitions = item._fixtureinfo.name2fixturedefs.get(name)
    return definitions[-1] if definitions else None


@uses("pytest.Function._request")
def fixture_value(item: pytest.Function, name: str) -> object:
    return item._request.getfixturevalue(name)


@uses("pytest.Session._setupstate", "_pytest.runner.SetupState.teardown_exact")
def tear_down_to(session: pytest.Session, item: pytest.Item | None) -> None:
    """Ends every fixture that `item` does not share with what ran before."""
    session._setupstate.teardown_exact(item)


@uses("_pytest.runner.SetupState.stack")
def add_last_finalizer(item: pytest.Item, finalizer: Callable[[], object]) -> None:
    """It runs after the teardown of the item's own fixtures, and before that of any wider one."""
    if (entry := item.session._setupstate.stack.get(item)) is not None:
        entry[0].insert(0, finalizer)


@uses("_pytest.tmpdir.tmppath_result_key")
def renew_fixtures(item: pytest.Function) -> None:
    """Tears down the item's own fixtures in the midst of its set-up, so that it can have new ones."""
    item.stash.setdefault(tmppath_result_key, {})
    finalizers = item.session._setupstate.stack[item][0]
    while len(finalizers) > 1:
        finalizers.pop()()
    item._initrequest()


@uses("_pytest.tmpdir.tmppath_result_key", "_pytest.unittest.TestCaseFunction._excinfo")
def tear_down_for_another_run(item: Any, *, wholly: bool) -> None:
    """Ends the item's own fixtures, or `wholly` all, and forgets how that and the run before went."""
    item.stash.setdefault(tmppath_result_key, {})
    with suppress(Exception):
        tear_down_to(item.session, None if wholly else item.parent)
    vars(item).pop("_excinfo", None)
    if hasattr(item, "_initrequest"):
        item._initrequest()


@uses("_pytest.runner.SetupState.setup")
def set_up(item: pytest.Item) -> None:
    item.session._setupstate.setup(item)


@uses("pytest.TempPathFactory._basetemp")
@uses("pytest.Config._tmp_path_factory", optional=True)
def share_basetemp(config: pytest.Config, folder: Any = None) -> Any:
    """Returns the run's temporary folder. Given one, adopts it as it is, where pytest would empty it."""
    factory = getattr(config, "_tmp_path_factory", None)
    if factory is not None and folder is not None:
        factory._basetemp = folder
    return factory and factory.getbasetemp()


def is_builtin_fixture(definition: Any) -> bool:
    return bool(getattr(definition.func, "__module__", "").startswith("_pytest."))


# Threads that run one item side by side.

fixture_class: type = uses("_pytest.fixtures.FixtureDef.execute")(FixtureDef)


@uses("pytest.Session._setupstate")
def per_test_objects(item: pytest.Function) -> tuple[object, ...]:
    """The objects in whose attributes pytest keeps the state of the running test."""
    return item, item.session._setupstate


@uses(
    *(f"_pytest.assertion.util.{name}" for name in ("_reprcompare", "_assertion_pass", "_config")),
    "_pytest.capture.CaptureManager._capture_fixture",
)
def per_test_attributes(config: pytest.Config) -> Iterator[tuple[object, str]]:
    """The other attributes that pytest sets for the running test, each with its owner."""
    yield from ((assertion, name) for name in ("_reprcompare", "_assertion_pass", "_config"))
    if (capture := config.pluginmanager.get_plugin("capturemanager")) is not None:
        yield capture, "_capture_fixture"


@uses("_pytest.logging.LoggingPlugin.caplog_handler", "_pytest.logging.LoggingPlugin.report_handler")
def log_handler_attributes(config: pytest.Config) -> list[tuple[object, str]]:
    """The attributes that hold the handlers of `caplog` and of the report."""
    plugin = config.pluginmanager.get_plugin("logging-plugin")
    return [] if plugin is None else [(plugin, "caplog_handler"), (plugin, "report_handler")]


@uses("pytest.Stash._storage", "_pytest.nodes.Node._store")
@uses("pytest.Function._instance", "pytest.Function._obj", since=(8, 2))
def unshare(item: pytest.Function) -> None:
    """Gives the item a copy of its stash, and has it make a new instance of its class."""
    stash = pytest.Stash()
    stash._storage.update(item.stash._storage)
    item.stash = item._store = stash
    if item.cls is not None:
        vars(item).pop("_instance", None)
        vars(item).pop("_obj", None)


@uses("_pytest.monkeypatch.derive_importpath")
def resolve_dotted(path: str) -> tuple[str, object]:
    """The name and the owner of what `monkeypatch.setattr(path, ...)` changes."""
    return derive_importpath(path, False)


# Reports.


@uses("pytest.Function._repr_failure_py")
def render_failures_with(item: pytest.Function, render: Callable[..., object]) -> None:
    """`render` is given pytest's own function, and then its arguments."""
    vars(item)["_repr_failure_py"] = functools.partial(render, item._repr_failure_py)


@uses("_pytest.skipping.evaluate_xfail_marks")
def expected_failure(item: pytest.Item) -> Any:
    """The xfail mark that holds, with `reason`, `strict` and `raises`; or None."""
    return None if item.config.option.runxfail else evaluate_xfail_marks(item)


@uses("_pytest.skipping.xfailed_key")
def reconsider_xfail(item: pytest.Item) -> None:
    item.stash[xfailed_key] = evaluate_xfail_marks(item)


@uses(
    "_pytest._code.code.ReprExceptionInfo",
    "_pytest._code.code.ReprFileLocation",
    "_pytest._code.code.ReprTracebackNative",
)
def failure_text(item: pytest.Item, text: str) -> Any:
    """A `longrepr` that prints as it is, and whose first line serves the short summary and JUnit."""
    path, line, _ = item.reportinfo()
    crash = ReprFileLocation(str(path), (line or 0) + 1, text.partition("\n")[0])
    return ReprExceptionInfo(ReprTracebackNative([text + "\n"]), crash)


@uses("pytest.Function._repr_failure_py")
@contextmanager
def cheap_failures(item: Any) -> Iterator[None]:
    """For errors that nobody will read: pytest parses the source of every frame to render one."""
    item._repr_failure_py = item.repr_failure = lambda excinfo, **_: excinfo.typename
    try:
        yield
    finally:
        del item._repr_failure_py, item.repr_failure


@uses("_pytest.unittest.TestCaseFunction._excinfo")
def pending_errors(item: pytest.Item) -> list[BaseException]:
    """What a unittest case has recorded, and pytest has not yet put into a report."""
    return [excinfo.value for excinfo in getattr(item, "_excinfo", None) or ()]


@uses("_pytest.subtests.SubtestContext.kwargs", since=(9, 0))
@uses("_pytest.subtests.SubtestReport._subtest", optional=True)  # The key of its serialised form.
def subtest_report(config: pytest.Config, data: dict[str, Any]) -> Any:
    context = data.get("_subtest.context", {})
    report = config.hook.pytest_report_from_serializable(config=config, data=data)
    if "kwargs" in context:
        # pytest takes the repr of these again each time that it makes a context.
        object.__setattr__(report.context, "kwargs", context["kwargs"])
    return report


@uses("_pytest.outcomes.Skipped._use_item_location")
def skip(reason: str) -> BaseException:
    return pytest.skip.Exception(reason, _use_item_location=True)


# Options.


@uses("pytest.Config._parser", "pytest.Parser._groups", "pytest.Parser._anonymous")
def option_defaults(config: pytest.Config) -> dict[str, object]:
    """Of every option that has been declared."""
    groups = (*config._parser._groups, config._parser._anonymous)
    return {option.dest: getattr(option, "default", None) for group in groups for option in group.options}


def options_of(config: pytest.Config, packages: Collection[str]) -> set[str]:
    """The options that the plugins in these packages declare."""
    names: set[str] = set()
    parser = pytest.Parser(processopt=lambda option: names.add(option.dest), _ispytest=True)
    offered = {"parser": parser, "pluginmanager": config.pluginmanager}
    for hook in config.hook.pytest_addoption.get_hookimpls():
        if (hook.function.__module__ or "").partition(".")[0] in packages:
            hook.function(*(offered[name] for name in hook.argnames))
    return names


@uses("pytest.Config._opt2dest", until=(9, 0))
@uses("pytest.Parser._opt2dest", since=(9, 1))
def flag_table(config: pytest.Config) -> dict[str, str]:
    """Where `getoption` finds the option that a flag sets. Before pytest 9.1 the config holds it."""
    table: dict[str, str] = vars(config).get("_opt2dest") or config._parser._opt2dest
    return table


@uses("pytest.Parser._processopt")
def require_no_option(parser: pytest.Parser) -> None:
    """Makes the options that are declared from now on optional."""
    process = parser._processopt

    def relax(option: Any) -> None:
        if option.attrs().get("required"):
            option.attrs()["required"] = False
        if process is not None:
            process(option)

    parser._processopt = relax


# Hooks and plugins.


@uses("pluggy.HookCaller._hookimpls")
def keep_implementations(hook: Any, wanted: Callable[[str], bool]) -> Callable[[], None]:
    """Drops a hook's implementations by the name of their module. Returns what brings them back."""
    everything = list(hook._hookimpls)
    hook._hookimpls[:] = [
        one for one in everything if wanted(getattr(one.function, "__module__", None) or "")
    ]

    def restore() -> None:
        hook._hookimpls[:] = [*everything, *(one for one in hook._hookimpls if one not in everything)]

    return restore


@uses("_pytest.capture.CaptureManager._global_capturing", "_pytest.capture.CaptureManager._method")
def stop_capturing(config: pytest.Config) -> None:
    """Sends what would go to pytest's capture, or its terminal, to this process's own streams."""
    manager: Any = config.pluginmanager.get_plugin("capturemanager")
    inherited = manager and manager._global_capturing
    if inherited:
        # A logging handler made during collection still holds these.
        if hasattr(inherited.out, "tmpfile"):
            inherited.out.tmpfile.write = lambda text: _CurrentStream("__stdout__").write(text)
            inherited.err.tmpfile.write = lambda text: _CurrentStream("__stderr__").write(text)
        # Kept, since its files would be closed with it.
        manager._everyrank_kept, manager._global_capturing, manager._method = inherited, None, "no"
        manager.start_global_capturing()
    redirect_terminal(config, _CurrentStream("__stdout__"))


@contextmanager
def uncaptured(config: pytest.Config) -> Iterator[None]:
    """Gives back the terminal, its input included."""
    manager = config.pluginmanager.get_plugin("capturemanager")
    if manager is not None:
        manager.suspend(in_=True)
    try:
        yield
    finally:
        if manager is not None:
            manager.resume()


@uses("_pytest.terminal.TerminalReporter._tw", "_pytest._io.TerminalWriter._file")
def redirect_terminal(config: pytest.Config, stream: object) -> None:
    if (reporter := config.pluginmanager.get_plugin("terminalreporter")) is not None:
        reporter._tw._file = stream


class _CurrentStream:
    """Whatever `sys` has under this name at the time."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(getattr(sys, self._name), attribute)


@uses("_pytest.debugging.pytestPDB._init_pdb")
def replace_debugger(make: Callable[[], Any]) -> None:
    """`pytest.set_trace()` and --trace get their debugger here."""
    patching.replace(pytestPDB, "_init_pdb", classmethod(lambda *_, **__: make()))


@uses("_pytest.config._prepareconfig", "pytest.Config._do_configure")
def collect(
    arguments: list[str], plugins: Sequence[object], adjust: Callable[[pytest.Config], None]
) -> pytest.Session:
    """A session that has collected its tests, and that never runs or finishes."""
    config = _prepareconfig(arguments, list(plugins))
    adjust(config)
    with warnings.catch_warnings(record=True):
        # The pytest process has shown these already.
        config._do_configure()
    session = pytest.Session.from_config(config)
    config.hook.pytest_sessionstart(session=session)
    config.hook.pytest_collection(session=session)
    return session


@uses("pytest_timeout._get_item_settings")
def plugin_timeout(item: pytest.Item) -> float | None:
    """pytest-timeout's limit for the item; 0 is none."""
    if not item.config.pluginmanager.has_plugin("timeout"):
        return None
    seconds: float | None = sys.modules["pytest_timeout"]._get_item_settings(item).timeout
    return seconds


def unregister(config: pytest.Config, names: Iterable[str]) -> None:
    for name in names:
        if config.pluginmanager.has_plugin(name):
            config.pluginmanager.unregister(name=name)
