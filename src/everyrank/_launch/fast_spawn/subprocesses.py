"""Keeps the launchers and ranks that a test starts with `subprocess` within the monitor's reach."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Mapping
from typing import Any

from everyrank._core.system import patching
from everyrank._launch.fast_spawn import follower, proxy
from everyrank._launch.fast_spawn.attach_server import AttachServer
from everyrank._launch.fast_spawn.commands import names_launcher, rank_variables
from everyrank._launch.launchers.forkserver.conditions import process_environment

_FOR_PEERS = 10.0
_GPU_VARIABLES = ("EVERYRANK_VIRTUAL_GPU", "EVERYRANK_SHARED_")


class PopenHook:
    """A test may give `Popen` an environment of its own making, which lacks our variables."""

    def __init__(self, server: AttachServer) -> None:
        self._server = server
        self._gpus = {name: value for name, value in os.environ.items() if name.startswith(_GPU_VARIABLES)}
        self.peers: list[subprocess.Popen[Any]] = []
        """The other ranks of a world in which this process is rank 0, as under Lightning's re-launch."""

    def install(self) -> Callable[[], None]:
        def around(original: Callable[..., None]) -> Callable[..., None]:
            def start(popen: Any, *positional: Any, **named: Any) -> None:
                __tracebackhide__ = True
                given = named.get("env")
                # A read of `os.environ` would be blamed on the module that is being imported, if any.
                own = process_environment()
                environment = own if given is None else _decoded(given)
                command = positional[0] if positional else named.get("args")
                # Behind the command there is room for `env` among the positional arguments.
                if len(positional) <= 1 and (missing := self._missing(command, environment)):
                    named["env"] = {**environment, **missing}
                original(popen, *positional, **named)
                if _is_peer(own, environment):
                    self.peers = [*(peer for peer in self.peers if peer.returncode is None), popen]
                    follower.follow_test_process(self._server.address)

            return start

        return patching.wrap(subprocess.Popen, "__init__", around)

    def wait_for_peers(self) -> None:
        """They end about when this process does. Lightning kills it if it sees that they were killed."""
        for peer in self.peers:
            try:
                peer.wait(_FOR_PEERS)
            except subprocess.TimeoutExpired:
                peer.returncode = 0

    def _missing(self, command: object, environment: dict[str, str]) -> dict[str, str]:
        """Nothing for an unrelated command, whose test may look at the environment that it gets."""
        if proxy.VARIABLE in environment:
            wanted = self._server.variables(environment) | {proxy.VARIABLE: environment[proxy.VARIABLE]}
        elif rank_variables(environment) or names_launcher(_words(command)):
            wanted = self._gpus | self._server.variables(environment)
        else:
            return {}
        return dict(wanted.items() - environment.items())


def _is_peer(ours: Mapping[str, str], theirs: Mapping[str, str]) -> bool:
    same_world = all(ours.get(name) == theirs.get(name) is not None for name in ("MASTER_PORT", "WORLD_SIZE"))
    return same_world and ours.get("LOCAL_RANK") == "0" != theirs.get("LOCAL_RANK", "0")


def _decoded(environment: Mapping[Any, Any]) -> dict[str, str]:
    return {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}


def _words(command: object) -> list[str]:
    parts = command if isinstance(command, list | tuple) else [command]
    return [
        word
        for part in parts
        if isinstance(part, str | bytes | os.PathLike)
        for word in os.fsdecode(part).split()
    ]
