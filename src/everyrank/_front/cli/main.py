"""Reads the subcommand's name and hands over to its module."""

from __future__ import annotations

import argparse
import atexit
import gc
import sys
from collections.abc import Sequence
from importlib import import_module

from everyrank import __version__
from everyrank._core.model.errors import UsageError, WorldError

# Each is a module beside this one with `main(argv) -> int`, imported only when it is asked for.
COMMANDS = {
    "ci": "plan CI jobs, write workflows, and sort failures",
    "compare": "name the first module where a script on several ranks differs from one process",
    "conform": "test a backend against a reference",
    "doctor": "show what works on this machine, and why the rest does not",
    "exec": "run any command, follow the ranks that it starts, and explain a hang",
    "fit": "say whether a script fits in memory at its real size, with no GPU",
    "resume": "stop a script and restart it, and name the state that it lost",
    "run": "run a script on several ranks as torchrun would, and explain a hang",
    "watch": "run pytest again whenever a file is saved, with torch already imported",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="everyrank",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="commands:\n" + "\n".join(f"  {name:10}{job}" for name, job in COMMANDS.items()),
    )
    parser.add_argument("--version", action="version", version=f"everyrank {__version__}")
    parser.add_argument("command", choices=COMMANDS)
    arguments = list(sys.argv[1:] if argv is None else argv)
    command = parser.parse_args(arguments[:1]).command
    # The last collection would visit every object of torch, which takes longer than a small run.
    atexit.register(gc.freeze)
    try:
        status: int = import_module(f"{__package__}.{command}").main(arguments[1:])
    except UsageError as error:
        print(f"everyrank {command}: {error}", file=sys.stderr)
        return 2
    except WorldError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
