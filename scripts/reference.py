"""Writes the parts of the manual, and the keywords' types, that follow from the code.

--check only says whether they are current.
"""

import contextlib
import io
import os
import re
import sys
from pathlib import Path

import everyrank
from everyrank import conformance
from everyrank._core.model.options import OPTIONS, At, options_at
from everyrank._front.cli import main as cli
from everyrank._front.cli.arguments import SHARED

ROOT = Path(__file__).resolve().parents[1]
MARK = "<!-- `make reference` writes the rest of this page. -->\n"


def cell(text):
    return " ".join(text.split()).replace("|", "\\|")


def api():
    named = {f"everyrank.{name}": getattr(everyrank, name) for name in everyrank.__all__}
    named |= {f"everyrank.conformance.{name}": getattr(conformance, name) for name in conformance.__all__}
    yield "| Name | What it is |\n|---|---|"
    for name, value in named.items():
        summary = value.__doc__.split("\n\n")[0].replace("``", "`")
        yield f"| `{name}` | {cell(summary)} |"
    yield from (f"\n::: {name}" for name in named)


def commands():
    os.environ["COLUMNS"] = "110"
    for name in cli.COMMANDS:
        for words in [[name, sub] for sub in ("plan", "workflow", "triage")] if name == "ci" else [[name]]:
            with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
                cli.main([*words, "--help"])
            usage = re.sub(rf"(?m)^{SHARED}:\n(  .*\n)+|^  -h, --help .*\n", "", text.getvalue())
            usage = re.sub(r"(?m)^options:\n(?!  )", "", usage)
            usage = re.sub(r"\n{3,}", "\n\n", usage).strip()
            yield f"## everyrank {' '.join(words)}\n\n```text\n{usage}\n```\n"


def configuration():
    yield "| Option | Where | Meaning | Default |\n|---|---|---|---|"
    for option in OPTIONS.values():
        places = {at.name.lower(): at for at in At if at.value.bit_count() == 1 and at in option.at}
        shown = {name: option.shown_default(at) for name, at in places.items()}
        usual = next(iter(shown.values()))
        others = {text: [name for name in shown if shown[name] == text] for text in shown.values() if text}
        defaults = [usual, *(f"{text} for {', '.join(at)}" for text, at in others.items() if text != usual)]
        meaning = cell(option.help[0].upper() + option.help[1:])
        yield f"| `{option.name}` | {', '.join(places)} | {meaning}. | {'; '.join(defaults)} |"


KEYWORDS = '''"""`run()`'s keywords, for type checkers. `make reference` writes this from the options."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TypedDict

from everyrank._core.model.faults import Fault


class Keywords(TypedDict, total=False):
'''


def files():
    for part in (api, commands, configuration):
        page = ROOT / "docs" / f"{part.__name__}.md"
        yield page, page.read_text().partition(MARK)[0] + MARK + "\n" + "\n".join(part()).strip() + "\n"
    fields = (f"    {option.name}: {option.kind.annotation} | None\n" for option in options_at(At.CALL))
    yield ROOT / "src/everyrank/_front/api/keywords.py", KEYWORDS + "".join(fields)


if __name__ == "__main__":
    for path, text in files():
        if "--check" not in sys.argv:
            path.write_text(text)
        elif text != path.read_text():
            sys.exit(f"{path.relative_to(ROOT)} is out of date. Run `make reference`.")
