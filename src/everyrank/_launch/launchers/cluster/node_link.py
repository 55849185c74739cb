"""One connection between the leader and a follower. Both prove the secret, and then sign every frame.

A proof alone would not do: anyone can write a port into torchrun's store, and pass the proofs through.
"""

from __future__ import annotations

import enum
import hmac
import secrets
import socket
import struct
import threading
from contextlib import suppress

_MAGIC = b"everyrank cluster 1\n"
_NONCE = _TAG = 32
ANSWER_LENGTH = _NONCE + _TAG
_REFUSAL = bytes(_TAG)
_HEAD = struct.Struct("!BIQ")
_UNANSWERED_SECONDS = 20


class FrameKind(enum.IntEnum):
    # In JSON, for every follower.
    HELLO = enum.auto()
    EXIT = enum.auto()
    # For agents alone.
    BEAT = enum.auto()
    REQUEST = enum.auto()
    REPLY = enum.auto()
    # About one rank: to it, then from it.
    MESSAGE = enum.auto()
    SIGNAL = enum.auto()
    KILL = enum.auto()
    TAKEN = enum.auto()
    CALLS = enum.auto()
    STDOUT = enum.auto()
    STDERR = enum.auto()
    STACKS = enum.auto()
    CHANNEL = enum.auto()
    LIFE = enum.auto()
    # A line for the user, from an agent.
    NEWS = enum.auto()


class Refused(Exception):
    """The two ends have different secrets."""


def challenge() -> bytes:
    return _MAGIC + secrets.token_bytes(_NONCE)


def admit(connection: socket.socket, secret: bytes, asked: bytes, answer: bytes) -> NodeLink:
    """The leader's side, once the answer to its challenge is in. Raises Refused."""
    both = asked + answer[:_NONCE]
    if not hmac.compare_digest(answer[_NONCE:], _sign(secret, b"follower's proof", both)):
        with suppress(OSError):
            connection.send(_REFUSAL)
        raise Refused
    connection.sendall(_sign(secret, b"leader's proof", both))
    return NodeLink(connection, _sign(secret, b"from leader", both), _sign(secret, b"from follower", both))


def enter(connection: socket.socket, secret: bytes) -> NodeLink:
    """A follower's side. Raises Refused, or OSError if no leader is there."""
    asked = _read(connection, len(_MAGIC) + _NONCE)
    if not asked.startswith(_MAGIC):
        raise ConnectionError("something else listens there")
    nonce = secrets.token_bytes(_NONCE)
    both = asked + nonce
    connection.sendall(nonce + _sign(secret, b"follower's proof", both))
    if not hmac.compare_digest(_read(connection, _TAG), _sign(secret, b"leader's proof", both)):
        raise Refused
    return NodeLink(connection, _sign(secret, b"from follower", both), _sign(secret, b"from leader", both))


class NodeLink:
    """Any thread may send; one receives."""

    def __init__(self, connection: socket.socket, sending_key: bytes, receiving_key: bytes) -> None:
        self.socket = connection
        self.here, self.there = _plain(connection.getsockname()[0]), _plain(connection.getpeername()[0])
        self._sending_key, self._receiving_key = sending_key, receiving_key
        self._sent = self._received = 0
        self._lock = threading.Lock()
        _tune(connection)

    def send(self, kind: FrameKind, number: int = 0, body: bytes = b"") -> None:
        """A failure ends the link, which the receiving thread then reports."""
        head = _HEAD.pack(kind, number, len(body))
        with self._lock:
            self._sent += 1
            signed = b"%d:" % self._sent + head
            # The head has a tag of its own, so that nobody waits for a body of a made-up length.
            frame = head + _sign(self._sending_key, signed)
            if body:
                frame += body + _sign(self._sending_key, signed, body)
            try:
                self.socket.sendall(frame)
            except OSError:
                self.cut()

    def receive(self) -> tuple[FrameKind, int, bytes]:
        """Raises OSError when the peer has gone, or the frame is not the peer's next."""
        self._received += 1
        first = _read(self.socket, _HEAD.size + _TAG)
        signed = b"%d:" % self._received + first[:-_TAG]
        self._check(first[-_TAG:], signed)
        kind, number, length = _HEAD.unpack_from(first)
        if not length:
            return FrameKind(kind), number, b""
        rest = _read(self.socket, length + _TAG)
        body = rest[:-_TAG]
        self._check(rest[-_TAG:], signed, body)
        return FrameKind(kind), number, body

    def _check(self, tag: bytes, *parts: bytes) -> None:
        if not hmac.compare_digest(tag, _sign(self._receiving_key, *parts)):
            raise ConnectionError("a message was altered on its way")

    def cut(self) -> None:
        """Wakes every thread that waits on the link."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.cut()
        with self._lock:
            self.socket.close()


def _sign(key: bytes, *parts: bytes) -> bytes:
    return hmac.digest(key, b"".join(parts), "sha256")


def _read(connection: socket.socket, length: int) -> bytes:
    pieces = []
    while length:
        if not (piece := connection.recv(min(length, 1 << 20))):
            raise ConnectionError("the connection closed")
        pieces.append(piece)
        length -= len(piece)
    return b"".join(pieces)


def _plain(address: str) -> str:
    """A socket for both families writes an IPv4 address as an IPv6 one."""
    return address.removeprefix("::ffff:") if "." in address else address


def _tune(connection: socket.socket) -> None:
    """The kernel watches over the leader, which may be suspended, or hold the GIL for minutes."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (
        ("TCP_NODELAY", 1),
        ("TCP_KEEPIDLE", _UNANSWERED_SECONDS // 2),
        ("TCP_KEEPINTVL", 2),
        ("TCP_KEEPCNT", _UNANSWERED_SECONDS // 4),
        ("TCP_USER_TIMEOUT", _UNANSWERED_SECONDS * 1000),
    ):
        if hasattr(socket, name):
            with suppress(OSError):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
