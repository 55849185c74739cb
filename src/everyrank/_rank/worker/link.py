"""A rank's connection to the supervisor. Jobs report their stages and their errors through it."""

from __future__ import annotations

import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from everyrank._core.model.messages import Entered, ErrorRaised, GateOpened, Relayed
from everyrank._core.model.outcomes import Stage, Status
from everyrank._core.system import framing, oscalls
from everyrank._rank.worker import exceptions

_GATED = (Stage.RENDEZVOUS, Stage.CALL)
_STOP_AGAIN_SECONDS = 0.005

current: Link | None = None


def relay(value: object) -> None:
    """Hands a value to the front end that runs this job."""
    assert current is not None
    current.send(Relayed(value))


class Link:
    """Lives for one job."""

    def __init__(self, channel: socket.socket, rank: int, stage: Stage = Stage.IMPORT) -> None:
        self.rank = rank
        self.stage = stage
        self.healthy = True
        """False once this rank knows that the job will not pass."""
        self.tap: Any = None
        """The tap, once it has started."""
        self.on_body: Callable[[], None] | None = None
        self.on_error: Callable[[Link, BaseException], object] | None = None
        """Called for what `reporting` has reported."""
        self.serving = False
        """It answers its peers' RPCs: its teardown waits for their bodies, and it takes no other job."""
        self.exposed = False
        """It is inside `interruptible`."""
        self._stop_asked = False
        self._channel = channel
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._sender: int | None = None
        self._reported: list[tuple[BaseException, Stage]] = []
        self.send(Entered(stage, waits=False))

    def send(self, message: object) -> None:
        self._exchange(message, answered=False)

    def ask(self, message: object) -> Any:
        return self._exchange(message, answered=True)

    def _exchange(self, message: object, *, answered: bool) -> Any:
        if os.getpid() != self._pid:
            # The test forked, and its child has come back out of the test. It must not report as the rank.
            oscalls.flush_output()
            code = message.outcome.exit_code if isinstance(message, ErrorRaised) else 0
            os._exit(1 if code is None else code)
        with self._lock:
            self._sender = threading.get_ident()
            try:
                framing.send(self._channel, message)
                answer = framing.receive(self._channel) if answered else None
            except (EOFError, ConnectionError):
                os._exit(1)
            finally:
                self._sender = None
        self._stop_if_asked()
        return answer

    def enter(self, stage: Stage) -> bool:
        """Moves on, waiting for the peers where the stage has a gate. Returns whether the job is healthy."""
        if stage > self.stage:
            # The teardown of a rank that left early waits too: its collectives would pair with the body's.
            waits = stage in _GATED or (stage is Stage.TEARDOWN and (self.serving or not self.healthy))
            self.stage = stage
            if not waits:
                self.send(Entered(stage, waits))
            else:
                with self.tap.gate() if self.tap and stage is Stage.CALL else nullcontext():
                    self.healthy = self.ask(Entered(stage, waits)).healthy and self.healthy
            if stage is Stage.CALL and self.healthy and self.on_body:
                with self.reporting(), self.interruptible():
                    self.on_body()
        return self.healthy

    def leave(self, condition: object) -> bool:
        """Passes the last gate. Returns whether the world is kept for another job."""
        self.stage = Stage.DESTROY
        gate: GateOpened = self.ask(Entered(Stage.DESTROY, True, condition))
        self.healthy = self.healthy and gate.healthy
        return gate.kept

    def report(self, error: BaseException, details: str | None = None) -> None:
        """Says that `error` ended a stage. A second call for the same error improves its `details`."""
        self.healthy = False
        if self.tap:
            self.tap.failed()
        serial = next((at for at, (seen, _) in enumerate(self._reported) if seen is error), None)
        if serial is None:
            serial = len(self._reported)
            self._reported.append((error, self.stage))
        outcome = exceptions.describe(error, self.rank, self._reported[serial][1], details)
        packed = None if outcome.status is Status.STOPPED else exceptions.pack(error)
        self.send(ErrorRaised(serial, outcome, packed, exceptions.lost_peer(error)))

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.report(error)
            if self.on_error is not None:
                self.on_error(self, error)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Goes around the user's code, and inside whatever reports its exceptions.

        A stop that is asked for anywhere else waits for the next such block: raised between two steps of
        the harness, it would skip the teardown.
        """
        try:
            self.exposed = True
            self._stop_if_asked()
            yield
        finally:
            self.exposed = False

    def interrupt(self) -> None:
        """The stop signal's handler."""
        self._stop_asked = True
        self._stop_if_asked()

    def _stop_if_asked(self) -> None:
        """Raises once, in the main thread, and never while that is sending a message."""
        due = self._stop_asked and self.exposed and self.healthy and self.stage <= Stage.CALL
        if due and threading.get_ident() == threading.main_thread().ident != self._sender:
            self.healthy = False
            sys.unraisablehook = partial(self._stop_again, sys.unraisablehook)
            raise exceptions.Stopped

    def _stop_again(self, previous: Callable[[Any], object], unraisable: Any) -> None:
        """Python drops what a finalizer raises, and after a long call into C++ one often runs first."""
        if not isinstance(unraisable.exc_value, exceptions.Stopped):
            previous(unraisable)
            return
        sys.unraisablehook = previous
        self.healthy = True
        # Later, since a signal that came now would be raised inside this hook and dropped too.
        signal_again = partial(oscalls.signal_main_thread, self._pid, oscalls.STOP_SIGNAL or 0)
        threading.Timer(_STOP_AGAIN_SECONDS, signal_again).start()
