"""Messages over a stream socket: each is a length and a pickle."""

from __future__ import annotations

import pickle
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("!Q")


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def send(connection: socket.socket, message: object) -> None:
    connection.sendall(frame(message))


def receive(connection: socket.socket) -> Any:
    """Waits for one message and reads nothing beyond it. Raises EOFError when the peer has gone."""
    (length,) = _LENGTH.unpack(_read(connection, _LENGTH.size))
    return pickle.loads(_read(connection, length))


def _read(connection: socket.socket, length: int) -> bytearray:
    data = bytearray()
    while len(data) < length:
        try:
            piece = connection.recv(min(length - len(data), 1 << 20))
        except ConnectionError:
            piece = b""
        if not piece:
            raise EOFError
        data += piece
    return data


class Decoder:
    """For a reader that must never wait: takes bytes as they come, and gives the messages they complete."""

    def __init__(self) -> None:
        self._data = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        self._data += data
        messages = []
        while len(self._data) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._data)[0]
            if len(self._data) < end:
                break
            messages.append(pickle.loads(self._data[_LENGTH.size : end]))
            del self._data[:end]
        return messages
