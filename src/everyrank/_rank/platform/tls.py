"""gloo over TLS: whether this torch can do it, and the certificate that it needs."""

from __future__ import annotations

import ctypes
import mmap
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from everyrank._core.model.errors import UsageError

_PREFIX = "GLOO_DEVICE_TRANSPORT_TCP_TLS"
# gloo is not linked against OpenSSL. It loads the first of these that it finds.
_LIBSSL = ("libssl.so", "libssl.so.1.1")
_CHOSEN = 3
_NO_OPENSSL = "the openssl command, which makes the certificate, is not on PATH"


def probe() -> str | None:
    """Why gloo cannot use TLS here, or None if it can."""
    if sys.platform != "linux" or not _built_with_tls():
        return "this build of torch has no TLS transport in gloo"
    if not _has_libssl():
        return f"gloo finds neither {' nor '.join(_LIBSSL)}; install OpenSSL's development package"
    if shutil.which("openssl") is None:
        return _NO_OPENSSL
    return None


@contextmanager
def environment() -> Iterator[dict[str, str]]:
    """The variables that turn TLS on, with a key and a certificate that are deleted afterwards."""
    with tempfile.TemporaryDirectory(prefix="everyrank-tls-") as folder:
        key, certificate = Path(folder, "key.pem"), Path(folder, "certificate.pem")
        _make_certificate(key, certificate)
        yield {
            "GLOO_DEVICE_TRANSPORT": "TCP_TLS",
            f"{_PREFIX}_PKEY": str(key),
            f"{_PREFIX}_CERT": str(certificate),
            # Self-signed, and the only authority: ranks trust nobody who lacks this run's key.
            f"{_PREFIX}_CA_FILE": str(certificate),
        }


def require_transport() -> None:
    """In a rank: refuse to go on if gloo would ignore `environment`, and so run without TLS."""
    import torch.distributed as dist

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Of forking with threads.
        child = os.fork()
    if child == 0:
        # Only a gloo that has already chosen its transport accepts one that does not exist.
        try:
            os.environ["GLOO_DEVICE_TRANSPORT"] = "NONE"
            dist.ProcessGroupGloo.create_device(interface="lo")
            os._exit(_CHOSEN)
        finally:
            os._exit(0)
    if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == _CHOSEN:
        raise UsageError(
            "gloo-tls would run without TLS: gloo keeps the transport of its first group, and this rank's "
            "process has had one, or was forked from one that had. Make no group at import time, or use "
            "engine='spawn' if the group was made by the calling script."
        )


@cache
def _built_with_tls() -> bool:
    # Making a device would tell, but torch keeps the first transport it is asked for until the process
    # ends, and forked ranks would inherit it. Only a build with TLS holds the name of the key's variable.
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    library = Path(spec.origin).with_name("lib") / "libtorch_cpu.so"
    try:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(f"{_PREFIX}_PKEY".encode()) >= 0
    except FileNotFoundError:
        return False


def _has_libssl() -> bool:
    for name in _LIBSSL:
        with suppress(OSError):
            ctypes.CDLL(name)
            return True
    return False


def _make_certificate(key: Path, certificate: Path) -> None:
    # An elliptic-curve key takes milliseconds to make, where RSA can take a second.
    command = ["openssl", "req", "-x509", "-nodes", "-days", "30", "-subj", "/CN=everyrank"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
    command += ["-keyout", str(key), "-out", str(certificate)]
    try:
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except FileNotFoundError:
        raise UsageError(f"gloo-tls cannot start: {_NO_OPENSSL}.") from None
    except subprocess.CalledProcessError as error:
        raise UsageError(f"openssl could not make a certificate for gloo-tls:\n{error.stderr}") from None
