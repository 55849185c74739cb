"""Makes compiled files in the user's cache, once, and says whether one that is there may be loaded."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from everyrank._core.model.errors import UsageError

CACHE_VARIABLE = "EVERYRANK_CACHE_DIR"

# Runs a compiler whose output is $0. Its input closes when we die, however we do, and that ends the compiler.
_GUARD = """
exec 3<&0 </dev/null
(read -r _ <&3; kill 0) &
trap 'rm -f "$0"; exit 143' TERM
"$@" -o "$0"
status=$?
kill $!; wait
exit $status
"""


class CompileError(Exception):
    def __init__(self, command: list[str], output: str) -> None:
        self.command, self.output = command, output

    def explained(self, summary: str) -> UsageError:
        lines = self.output.splitlines()
        errors = [line for line in lines if "error" in line] or lines
        return UsageError("\n".join((summary, *errors[:10], f"The command was: {shlex.join(self.command)}")))


def compiler(what: str, language: str, variable: str, usual: Sequence[str], package: str) -> list[str]:
    """The command that `variable` gives, or else the first of the `usual` ones that is installed."""
    chosen = os.environ.get(variable, "").strip()
    for name, *arguments in [shlex.split(chosen)] if chosen else [[name] for name in usual]:
        if path := shutil.which(name):
            return [path, *arguments]
    lack = (
        f"{variable} names {chosen!r}, which was not found" if chosen else f"no {language} compiler was found"
    )
    raise UsageError(
        f"{what} are compiled on first use, and {lack}. "
        f"Install one (on Debian and Ubuntu: apt install {package}), or name it in {variable}."
    )


def root() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "everyrank"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def is_whole(target: Path) -> bool:
    """Whether `make` has made it, and it is still as it was then. Refuses what others could have written."""
    try:
        _refuse_if_foreign(target.parent)
        _refuse_if_foreign(target)
        content = target.read_bytes()
    except OSError:
        return False
    return content[-4:] == _checksum(content[:-4])


@contextmanager
def locked(folder: Path, waiting: Callable[[], object]) -> Iterator[None]:
    """One builder at a time. `waiting` is called if there is another."""
    try:
        folder.mkdir(0o755, parents=True, exist_ok=True)
        _refuse_if_foreign(folder)
        lock = (folder / "lock").open("w")
    except OSError as error:
        raise UsageError(
            f"everyrank compiles into {folder}, which cannot be written ({error.strerror}). "
            f"Set {CACHE_VARIABLE} to a folder that can."
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            waiting()
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def make(commands: dict[Path, list[str]], finished: Callable[[int], object] = lambda done: None) -> None:
    """Runs as many at a time as there are cores. A target appears whole or not at all."""
    # Each compiler takes about a gigabyte.
    width = min(len(os.sched_getaffinity(0)), 4)
    waiting = list(commands)
    running: dict[Future[int], tuple[Path, Path, IO[bytes]]] = {}
    with ThreadPoolExecutor(width) as waiters, ExitStack() as cleanup:
        for done in range(1, len(commands) + 1):
            while waiting and len(running) < width:
                target = waiting.pop(0)
                partial = target.with_suffix(f".{os.getpid()}.partial")
                cleanup.callback(partial.unlink, missing_ok=True)
                log: IO[bytes] = cleanup.enter_context(tempfile.TemporaryFile())
                process = subprocess.Popen(
                    ["/bin/sh", "-c", _GUARD, partial, *commands[target]],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                cleanup.enter_context(process)
                cleanup.callback(_stop, process)
                running[waiters.submit(process.wait)] = (target, partial, log)
            first = next(as_completed(running))
            target, partial, log = running.pop(first)
            if first.result():
                log.seek(0)
                raise CompileError(commands[target], log.read().decode(errors="replace"))
            _seal(partial)
            partial.replace(target)
            finished(done)


def _stop(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait()


def _seal(path: Path) -> None:
    """Linkers and loaders ignore what follows the end of an ELF file."""
    content = path.read_bytes()
    path.write_bytes(content + _checksum(content))
    path.chmod(path.stat().st_mode & 0o755)


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4, "big")


def _refuse_if_foreign(path: Path) -> None:
    status = path.stat()
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022:
        raise UsageError(
            f"Another user could have written {path} (owner {status.st_uid}, mode "
            f"{status.st_mode & 0o777:o}), so everyrank will not load code from it. "
            f"Delete it, or set {CACHE_VARIABLE} to a folder of your own."
        )
