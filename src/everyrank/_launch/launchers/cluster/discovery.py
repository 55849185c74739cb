"""How the processes of a launch find each other: the leader's port travels through torchrun's store."""

from __future__ import annotations

import json
import secrets
import selectors
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from everyrank._core.model.errors import UsageError
from everyrank._launch.launchers.cluster import node_link
from everyrank._launch.launchers.cluster.handshake import Hello
from everyrank._launch.launchers.cluster.node_link import FrameKind, NodeLink, Refused
from everyrank._launch.launchers.cluster.torchrun import JOIN_SECONDS, SECRET, Launch
from everyrank._launch.supervisor.clock import Clock

_KEY = "everyrank/leader"
_MOST_PENDING = 128
_GREETING_SECONDS = 30.0


def gather(launch: Launch, joined: list[tuple[Hello, NodeLink]]) -> None:
    """In the leader: adds each follower to `joined`. Nothing listens any more once this returns."""
    if launch.processes == 1:
        return
    ticket = secrets.token_hex(16)
    with (
        _listen(launch.loopback) as listener,
        Authenticator(listener, launch.secret or ticket.encode()) as authenticator,
    ):
        store = _store(launch)
        store.set(_KEY, f"{listener.getsockname()[1]} {ticket}")
        while absent := set(range(1, launch.processes)) - {hello.rank for hello, _ in joined}:
            if (admitted := authenticator.next(launch.join_seconds)) is None:
                raise UsageError(_absence(launch, absent, joined, authenticator.refused))
            try:
                hello = Hello(**json.loads(admitted.receive()[2]))
            except (OSError, TypeError, ValueError):
                admitted.close()
                continue
            # Anyone can read the ticket in the store, so it lets a process wait, and never send us pickles.
            if hello.rank in absent and (launch.secret or not hello.serves):
                joined.append((hello, admitted))
            else:
                admitted.close()


def _absence(launch: Launch, absent: set[int], joined: list[tuple[Hello, NodeLink]], refused: int) -> str:
    nodes = set(range(1, launch.nodes)) - {hello.node for hello, _ in joined if hello.serves}
    if nodes:
        noun = "Node" if len(nodes) == 1 else "Nodes"
        who = f"{noun} {', '.join(map(str, sorted(nodes)))}"
    else:
        who = f"{len(absent)} of torchrun's {launch.processes} processes"
    why = (
        f"Somebody connected with another secret: is {SECRET} the same on every node?"
        if refused
        else f"See the output there. If collecting takes longer, set {JOIN_SECONDS}."
    )
    return f"{who} did not join within {launch.join_seconds:g} s. {why}"


class Authenticator:
    """Challenges all connections at once, so that none keeps another waiting. It reads 64 bytes of each."""

    def __init__(self, listener: socket.socket, secret: bytes) -> None:
        self.refused = 0
        self._clock = Clock()
        self._listener = listener
        self._secret = secret
        self._pending: dict[socket.socket, tuple[bytes, bytearray]] = {}
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def __enter__(self) -> Authenticator:
        return self

    def __exit__(self, *_: object) -> None:
        for connection in list(self._pending):
            self._forget(connection).close()
        self._selector.close()

    def next(self, seconds: float) -> NodeLink | None:
        """The next peer that knows the secret, or None once `seconds` have gone by since the start."""
        while self._clock.now() < seconds:
            ready = {key.fileobj for key, _ in self._selector.select(0.1)}
            for connection in [pending for pending in self._pending if pending in ready]:
                if (admitted := self._hear(connection)) is not None:
                    return admitted
            if self._listener in ready:
                self._challenge()
        return None

    def _challenge(self) -> None:
        if len(self._pending) >= _MOST_PENDING:
            # A follower that is dropped here connects again.
            self._forget(next(iter(self._pending))).close()
        with suppress(OSError):
            connection, _ = self._listener.accept()
            connection.setblocking(False)
            asked = node_link.challenge()
            self._pending[connection] = asked, bytearray()
            self._selector.register(connection, selectors.EVENT_READ)
            connection.send(asked)

    def _hear(self, connection: socket.socket) -> NodeLink | None:
        asked, answer = self._pending[connection]
        piece = b""
        with suppress(OSError):
            piece = connection.recv(node_link.ANSWER_LENGTH - len(answer))
        answer += piece
        if piece and len(answer) < node_link.ANSWER_LENGTH:
            return None
        self._forget(connection)
        if piece:
            try:
                connection.settimeout(_GREETING_SECONDS)
                return node_link.admit(connection, self._secret, asked, bytes(answer))
            except Refused:
                self.refused += 1
            except OSError:
                pass
        connection.close()
        return None

    def _forget(self, connection: socket.socket) -> socket.socket:
        del self._pending[connection]
        self._selector.unregister(connection)
        return connection


def join(launch: Launch, hello: Hello) -> NodeLink:
    """In a follower."""
    deadline = time.monotonic() + launch.join_seconds
    store, host = _store(launch), launch.loopback or launch.store[0]
    why = "it has not named its port; see the output there"
    overdue = False
    while not overdue:
        # The last try begins after the deadline, in case this process was suspended until then.
        overdue = time.monotonic() >= deadline
        try:
            posted = store.get(_KEY) if store.check([_KEY]) else b""
        except RuntimeError:
            raise UsageError("Node 0 ended before this node had joined it. See the output there.") from None
        # It may be that of an earlier pytest in this launch, so it is read again after each failure.
        port, _, ticket = posted.partition(b" ")
        if port.isdigit() and int(port[:6]) < 1 << 16:
            try:
                return _connect((host, int(port[:6])), launch.secret or ticket, hello)
            except Refused:
                raise UsageError(
                    f"Node 0 has another {SECRET} than {hello.name}. Export the same value on every node."
                ) from None
            except OSError as error:
                why = f"{host}, port {int(port[:6])}: {error}. All TCP ports must be open between the nodes"
        time.sleep(0.05)
    raise UsageError(f"Node 0 could not be reached within {launch.join_seconds:g} s: {why}.")


def _connect(address: tuple[str, int], secret: bytes, hello: Hello) -> NodeLink:
    with ExitStack() as undo:
        connection = undo.enter_context(socket.create_connection(address, _GREETING_SECONDS))
        entered = node_link.enter(connection, secret)
        connection.settimeout(None)
        entered.send(FrameKind.HELLO, body=json.dumps(asdict(hello)).encode())
        undo.pop_all()
    return entered


def _listen(loopback: str | None) -> socket.socket:
    if loopback is not None:
        family = socket.AF_INET6 if ":" in loopback else socket.AF_INET
        return socket.create_server((loopback, 0), family=family, backlog=1024)
    # What MASTER_ADDR means on this machine says little: a machine's own name is often a loopback address.
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, backlog=1024, dualstack_ipv6=True)
    return socket.create_server(("", 0), backlog=1024)


def _store(launch: Launch) -> Any:
    import torch.distributed as dist

    try:
        return dist.TCPStore(
            *launch.store,
            is_master=launch.leads and not launch.store_is_served,
            timeout=timedelta(seconds=launch.join_seconds),
            wait_for_workers=False,
            use_libuv=False,
        )
    except RuntimeError as error:
        raise UsageError(
            f"torchrun's store at {launch.store[0]}, port {launch.store[1]}, cannot be reached: "
            f"{str(error).splitlines()[0]} Has node 0 ended? See the output there."
        ) from None
