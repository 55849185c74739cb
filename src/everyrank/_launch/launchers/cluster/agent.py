"""On every node but the first: starts ranks for the leader, and relays what they do."""

from __future__ import annotations

import os
import pickle
import queue
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from everyrank._core.model.errors import UsageError, WorldError, WorldSkipped
from everyrank._core.model.messages import Assignment
from everyrank._core.model.spec import WorldSpec
from everyrank._launch.launchers.cluster import layout, relocation
from everyrank._launch.launchers.cluster.node_link import FrameKind, NodeLink
from everyrank._launch.launchers.cluster.relay import Relay, background
from everyrank._launch.launchers.selection import Launchers
from everyrank._launch.launchers.worker_group import WorkerGroup

_BEAT_SECONDS = 0.5


@dataclass(frozen=True)
class NodeContext:
    """What the front end knows of this node."""

    launchers: Launchers
    news: list[str]
    """Where the launchers put their lines for the user."""
    settle: Callable[[Any], list[tuple[str, str]]]
    """Takes what the leader's front end says of its folders, and pairs them with this node's."""
    move_job: Callable[[object, relocation.Move], object]


class Agent:
    """Its methods without an underscore, but for `serve`, are the leader's requests."""

    def __init__(self, link: NodeLink, context: NodeContext | None) -> None:
        self.started = 0
        self._link = link
        self._context = context
        self._start_state = relocation.StartState()
        self._network = layout.network(link.here)
        self._move = relocation.mover(())
        self._groups: dict[int, tuple[WorkerGroup, list[int]]] = {}
        self._relays: dict[int, Relay] = {}
        self._variables: dict[int, dict[str, str]] = {}
        self._closing: list[threading.Thread] = []
        self._work: queue.SimpleQueue[Callable[[], object] | bytes | BaseException] = queue.SimpleQueue()

    def serve(self) -> bytes:
        """Returns the leader's last message. Raises OSError if it was lost."""
        over = threading.Event()
        background(partial(self._beat, over))
        background(self._listen)
        try:
            # Here and not in the listener, since a fork server may need minutes to warm up.
            while callable(work := self._work.get()):
                work()
        finally:
            over.set()
            self._link.cut()
            for first in list(self._groups):
                self.release(first)
            for thread in self._closing:
                thread.join()
        if isinstance(work, BaseException):
            raise work
        return work

    def _beat(self, over: threading.Event) -> None:
        while not over.wait(_BEAT_SECONDS):
            self._link.send(FrameKind.BEAT)

    def _listen(self) -> None:
        try:
            while (frame := self._link.receive())[0] is not FrameKind.EXIT:
                self._take(*frame)
            self._work.put(frame[2])
        except BaseException as error:
            self._work.put(error)

    def _take(self, kind: FrameKind, number: int, body: bytes) -> None:
        if kind is FrameKind.REQUEST:
            self._work.put(partial(self._answer, number, body))
        elif (relay := self._relays.get(number)) is None:
            pass
        elif kind is FrameKind.MESSAGE:
            message = pickle.loads(body)
            relay.tell(self._localised(message, number) if isinstance(message, Assignment) else message)
        elif kind is FrameKind.SIGNAL:
            relay.signal(int(body))
        elif kind is FrameKind.KILL:
            relay.kill()
        elif kind is FrameKind.TAKEN:
            relay.taken(int(body))

    def _answer(self, number: int, body: bytes) -> None:
        reply: tuple[object, str | None]
        try:
            request, arguments = pickle.loads(body)
            reply = getattr(self, request)(*arguments), None
        except (UsageError, WorldError, WorldSkipped) as error:
            reply = None, str(error)
        except Exception:
            reply = None, f"the agent failed.\n{traceback.format_exc()}"
        self._link.send(FrameKind.REPLY, number, pickle.dumps(reply))

    def _localised(self, assignment: Assignment, number: int) -> Assignment:
        assert self._context is not None
        move_job, move = self._context.move_job, self._move
        job = relocation.moved_job(assignment.job, move, lambda other: move_job(other, move))
        here = self._start_state.receive(assignment, self._variables.get(number, {}), move)
        if not os.path.isdir(here.directory):
            usual = self._start_state.directory
            self._tell(f"everyrank: there is no folder {here.directory}, so ranks ran in {usual}.")
            here = replace(here, directory=usual)
        return replace(here, job=job)

    def _tell(self, line: str) -> None:
        self._link.send(FrameKind.NEWS, body=pickle.dumps(line))

    def settle(self, folders: object) -> None:
        if self._context is None:
            raise UsageError("no test here uses everyrank, though one on node 0 does.")
        self._move = relocation.mover(self._context.settle(folders))

    devices = staticmethod(layout.devices)
    missing = staticmethod(layout.missing)

    def start(
        self,
        numbers: list[int],
        spec: WorldSpec,
        path: str | None,
        store: tuple[str, int],
        told: list[dict[str, str]],
    ) -> tuple[int | None, ...]:
        """`numbers` are what the link will call the ranks. Returns their devices."""
        assert self._context is not None
        launcher = self._context.launchers.choose(spec, path and self._move(path))
        group = WorkerGroup.on_this_machine(spec, launcher, store, told, self._network)
        self._groups[numbers[0]] = group, list(numbers)
        for place, number in enumerate(numbers):
            self._relay(group, place, number)
        while self._context.news:
            self._tell(self._context.news.pop(0))
        return group.device_indices

    def restart(self, first: int, place: int, number: int) -> None:
        group, numbers = self._groups[first]
        group.restart(place)
        numbers.append(number)
        self._relay(group, place, number)

    def _relay(self, group: WorkerGroup, place: int, number: int) -> None:
        self.started += 1
        self._variables[number] = group.variables[place]
        self._relays[number] = Relay(self._link, number, group.processes[place])

    def frozen(self, number: int) -> bool:
        return number in self._relays and self._relays[number].frozen()

    def release(self, first: int) -> None:
        """Ends the ranks in the background. A job that needs their devices waits for the lease."""
        if first not in self._groups:
            return
        group, numbers = self._groups.pop(first)
        relays = [self._relays.pop(number) for number in numbers]
        for number in numbers:
            del self._variables[number]

        def close() -> None:
            for relay in relays:
                relay.drop()
            group.close()

        self._closing = [*(thread for thread in self._closing if thread.is_alive()), background(close)]
