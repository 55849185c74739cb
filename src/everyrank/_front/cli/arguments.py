"""What the commands' parsers share: the options of the table, and the script or command that follows them."""

from __future__ import annotations

import argparse
import shlex
import sys
from collections.abc import Sequence
from typing import Any

from everyrank._core.model.errors import UsageError
from everyrank._core.model.options import At, default_of, options_at
from everyrank._core.model.shared_hardware import Hardware
from everyrank._core.model.variables import NOT_WITH
from everyrank._core.model.virtual_hardware import VirtualHardware
from everyrank._rank.platform import node_gpus

SHARED = "shared options"
_SIZE = "the number of ranks, or `all` for one on each device"


class Parser(argparse.ArgumentParser):
    """Of one command. It has the options that the table gives to that command."""

    def __init__(self, place: At, description: str, **settings: Any) -> None:
        super().__init__(f"everyrank {str(place.name).lower()}", description=description, **settings)
        self._place = place
        shared = self.add_argument_group(SHARED)
        for option in options_at(place):
            shared.add_argument(option.flag, **option.argument(place))

    def choices(self, given: argparse.Namespace) -> dict[str, Any]:
        """The table's options, checked, as keywords for `run()`. They include this command's own defaults."""
        choices = {}
        for option in options_at(self._place):
            if (value := getattr(given, option.name)) is not None:
                choices[option.name] = option.kind.check(option.flag, value)
            elif option.default_at(self._place) not in (None, option.default):
                choices[option.name] = default_of(option.name, self._place)
        return choices


class CommandParser(Parser):
    """Its options are followed by a command line of the user's."""

    def __init__(self, place: At, description: str, usage: str, example: str) -> None:
        super().__init__(place, description, usage=usage, allow_abbrev=False)
        self._example = example
        self._taking_words: list[str] = []
        self.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    def add_words(self, flag: str, help: str, group: Any = None) -> None:
        """An option whose value is arguments for the user's command."""
        self._taking_words.append(flag)
        (group or self).add_argument(flag, type=_split, metavar='"ARGS"', help=help)

    def read(self, argv: Sequence[str]) -> argparse.Namespace:
        words, at = list(argv), 0
        while at < len(words) - 1:
            # argparse takes a value such as "--plain" for an option, unless it is joined to its own.
            if words[at] in self._taking_words and not self.parse_args(words[:at]).command:
                words[at : at + 2] = [f"{words[at]}={words[at + 1]}"]
            at += 1
        given = self.parse_args(words)
        if given.command[:1] == ["--"]:
            del given.command[0]
        if not given.command:
            self.error(self._example.format(self.prog))
        return given


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UsageError(f"{text!r} cannot be split into words: {error}.") from None


class ScriptParser(CommandParser):
    def __init__(self, place: At, description: str, size: tuple[int, str] = (2, _SIZE)) -> None:
        """`size` is the default of -n, and its help."""
        usage = "%(prog)s [options] SCRIPT [ARGS ...]\n       %(prog)s [options] -m MODULE [ARGS ...]"
        super().__init__(place, description, usage, "name a script, as in: {} -n 4 train.py")
        self.add_argument(
            *("-n", "--nproc-per-node", "--nproc_per_node"),
            dest="size",
            type=lambda text: int(text) if text.isdecimal() else text,
            default=size[0],
            metavar="N",
            help=f"{size[1]} ({size[0]})",
        )
        self.add_argument(
            "-m", "--module", action="store_true", help="the script is a module's name, as for python -m"
        )


def announce(hardware: Hardware | None) -> None:
    if hardware is not None:
        line = f"everyrank: running on {hardware}, not on {NOT_WITH[hardware.kind]}"
        if isinstance(hardware, VirtualHardware):
            line += f"; torch.compile uses {hardware.compiler}"
        else:
            # It raises where there is no card.
            node_gpus.prepare(hardware)
        print(line, file=sys.stderr)
