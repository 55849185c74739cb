"""pytest under torchrun. Every process collects; the first runs the tests and reports, and the others follow.

One process of each other node serves as its agent. The rest only wait for the exit status.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import socket
import sys
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from everyrank._core.compat import pytest_private
from everyrank._core.model.errors import UsageError
from everyrank._core.system import coverage, oscalls
from everyrank._front.pytest_plugin.flags import is_ranked
from everyrank._launch.launchers.cluster import discovery, handshake, torchrun
from everyrank._launch.launchers.cluster.node_link import FrameKind, NodeLink

if TYPE_CHECKING:
    from everyrank._front.pytest_plugin.fresh_session import Recipe
    from everyrank._launch.launchers.cluster.agent import NodeContext
    from everyrank._launch.launchers.cluster.leader import Cluster
    from everyrank._launch.launchers.cluster.remote import RemoteNode
    from everyrank._launch.launchers.selection import Launchers, Placement

PLUGIN_NAME = "everyrank-cluster"

# What they write at the end of a follower's session would replace the leader's, where the nodes share files.
_REPORTERS = (
    *("_pytest.junitxml", "_pytest.cacheprovider", "_pytest.stepwise", "_pytest.terminal", "everyrank."),
    *("pytest_html", "pytest_jsonreport", "pytest_reportlog", "pytest_split", "allure"),
)


def register(config: pytest.Config) -> None:
    if not torchrun.under_torchrun(os.environ):
        return
    if os.environ.get(torchrun.SECRET):
        _take_over(config)
    else:
        config.pluginmanager.register(_Undecided())


class _Undecided:
    """Without the secret, a suite that has no ranked test keeps torchrun for itself: it may rely on that."""

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if any(map(is_ranked, session.items)) and not session.config.option.collectonly:
            _take_over(session.config).begin(session)


def _take_over(config: pytest.Config) -> Role:
    try:
        launch = torchrun.Launch.read(os.environ)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if torchrun.is_launchers(name)}
    config.add_cleanup(lambda: os.environ.update(hidden))
    role = Leader(config, launch) if launch.leads else Follower(config, launch)
    config.pluginmanager.register(role, PLUGIN_NAME)
    # The first to be added is the last to run. torchrun ends the leader as soon as a sibling has failed.
    config.add_cleanup(role.leave)
    return role


class _TorchrunPlugin:
    def __init__(self, config: pytest.Config, launch: torchrun.Launch) -> None:
        self._config = config
        self._launch = launch
        self._session: pytest.Session | None = None
        self._problem = ""
        self._expected = True
        """The others wait to hear from this process."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self.begin(session)

    def begin(self, session: pytest.Session) -> None:
        self._session = session
        if self._config.getoption("dist", "no") != "no" or hasattr(self._config, "workerinput"):
            self._expected = False
            raise pytest.UsageError("pytest-xdist cannot run under torchrun with everyrank. Add -n 0.")

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._expected &= excinfo.type is not KeyboardInterrupt

    def _hello(self) -> handshake.Hello:
        launch, items = self._launch, getattr(self._session, "items", [])
        hello = handshake.Hello(
            launch.rank, launch.node, socket.gethostname(), launch.local_processes, launch.serves
        )
        hello = replace(hello, problem=self._problem, local_rank=launch.local_rank)
        if not launch.speaks_for_node or launch.nodes == 1:
            return hello
        files = {item.nodeid.partition("::")[0]: item.path for item in items}
        return replace(
            hello,
            software=f"{sys.implementation.cache_tag} and everyrank {version('everyrank')}",
            tests=[item.nodeid for item in items],
            files={name: _digest(path) for name, path in files.items()},
        )


class Leader(_TorchrunPlugin):
    starts_ranks = True

    def __init__(self, config: pytest.Config, launch: torchrun.Launch) -> None:
        super().__init__(config, launch)
        self._followers: list[tuple[handshake.Hello, NodeLink]] = []
        self._nodes: list[RemoteNode] = []
        self._cluster: Cluster | None = None

    def engines(self, make: Callable[[Callable[[str], None]], Launchers], tell: Any, _: Recipe) -> Placement:
        from everyrank._launch.launchers.cluster.leader import Cluster

        self._cluster = Cluster(make(tell), tell)
        return self._cluster

    # The fork server exists by now, so it has neither our threads nor our connections.
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        try:
            self._gather()
            if not session.testsfailed or self._config.option.continue_on_collection_errors:
                self._open()
        except UsageError as error:
            self._problem = str(error)
            raise pytest.UsageError(self._problem) from None

    def _gather(self) -> None:
        from everyrank._launch.launchers.cluster.relocation import StartState
        from everyrank._launch.launchers.cluster.remote import RemoteNode

        self._expected = False
        try:
            discovery.gather(self._launch, self._followers)
        finally:
            self._followers.sort(key=lambda follower: follower[0].rank)
            self._nodes = [
                RemoteNode(hello, link, StartState()) for hello, link in self._followers if hello.serves
            ]

    def _open(self) -> None:
        from everyrank._front.pytest_plugin import cluster_folders
        from everyrank._rank.platform import capacity

        config, hellos = self._config, [hello for hello, _ in self._followers]
        narrowed = any(config.getoption(name, False) for name in ("lf", "stepwise"))
        own = self._hello()
        if objections := handshake.objections(own, hellos, narrowed=narrowed):
            raise UsageError("\n".join(objections))
        if self._cluster is None:
            return
        with cluster_folders.offered(config) as ours:
            for reply in [node.ask("settle", ours) for node in self._nodes]:
                reply.result()
        offers = [self._launch.local_processes, *(hello.local_processes for hello in hellos if hello.serves)]
        self._cluster.open(self._nodes, offers)
        capacity.clusters[os.getpid()] = self._cluster
        reporter = config.pluginmanager.get_plugin("terminalreporter")
        if reporter is not None and self._nodes and config.option.verbose >= 0:
            names = ", ".join(node.name for node in self._nodes)
            reporter.write_line(f"everyrank: ranks run here, on node 0, and on {names}")
        if reporter is not None and handshake.has_virtual_local_ranks([own, *hellos]):
            reporter.write_line(
                "everyrank: under --virtual-local-rank each node offers one GPU at most. "
                "Drop that flag to test on all of them.",
                yellow=True,
            )

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # A test may have expected a crash, or have been the last.
        if losses := [node.loss for node in self._nodes if node.lost]:
            self._problem = self._problem or " ".join(losses)
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for node in self._nodes:
            if node.lost:
                terminalreporter.write_line(f"everyrank: {node.loss}", red=True)

    def leave(self) -> None:
        from everyrank._rank.platform import capacity

        capacity.clusters.pop(os.getpid(), None)
        if self._expected:
            self._problem = "pytest ended on node 0 before any test. See the output there."
            with suppress(UsageError):
                self._gather()
        status = pytest.ExitCode.USAGE_ERROR if self._session is None else self._session.exitstatus
        oscalls.flush_output()
        for _, link in self._followers:
            link.send(FrameKind.EXIT, body=json.dumps([int(status), self._problem]).encode())
        for node in self._nodes:
            node.wait_until_gone()
        for _, link in self._followers:
            link.close()


class Follower(_TorchrunPlugin):
    def __init__(self, config: pytest.Config, launch: torchrun.Launch) -> None:
        super().__init__(config, launch)
        self.starts_ranks = launch.serves
        self._context: NodeContext | None = None
        self._status: int | None = None
        self._closing_line = ""

    def begin(self, session: pytest.Session) -> None:
        super().begin(session)
        config = self._config
        pytest_private.redirect_terminal(config, io.StringIO())
        pytest_private.unregister(config, ["_cov"])
        coverage.stop_inherited()
        hook = config.hook.pytest_sessionfinish
        pytest_private.keep_implementations(
            hook, lambda name: name == __name__ or not name.startswith(_REPORTERS)
        )

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed and not self._problem and not self._config.option.continue_on_collection_errors:
            self._problem = f"{report.nodeid} could not be collected:\n{report.longreprtext}"

    def engines(
        self, make: Callable[[Callable[[str], None]], Launchers], _: Any, recipe: Recipe
    ) -> Launchers:
        from everyrank._front.pytest_plugin import cluster_folders
        from everyrank._launch.launchers.cluster.agent import NodeContext

        news: list[str] = []
        settle = cluster_folders.settler(self._config, self._launch.node)
        self._context = NodeContext(make(news.append), news, settle, cluster_folders.job_mover(recipe))
        return self._context.launchers

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> bool:
        try:
            self._follow()
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
        return True

    def _follow(self) -> None:
        self._expected = False
        link = discovery.join(self._launch, self._hello())
        try:
            if self._launch.serves:
                from everyrank._launch.launchers.cluster.agent import Agent

                self._status, problem = json.loads(Agent(link, self._context).serve())
                self._closing_line = problem or f"node 0 has the report, and the exit status {self._status}."
            else:
                self._status, _ = json.loads(link.receive()[2])
        except OSError as error:
            self._status = pytest.ExitCode.TESTS_FAILED
            self._closing_line = f"Node 0 ({link.there}) was lost: {error.strerror or error}."
        finally:
            link.close()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        yield
        if self._status is not None:
            session.exitstatus = self._status

    def leave(self) -> None:
        if self._expected:
            self._problem = self._problem or "pytest ended before any test. See the output there."
            with suppress(UsageError):
                self._follow()
        elif self._closing_line:
            print(f"everyrank, node {self._launch.node}: {self._closing_line}", file=sys.stderr)


Role = Leader | Follower


def _digest(path: Path) -> str:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return ""
