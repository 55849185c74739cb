"""Writes the parts of the manual that follow from the code. --check only says whether they are current."""

import contextlib
import io
import os
import sys
from pathlib import Path

import everyrank
from everyrank import conformance
from everyrank._front.cli import main as cli
from everyrank._front.pytest_plugin import flags

DOCS = Path(__file__).resolve().parents[1] / "docs"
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
            yield f"## everyrank {' '.join(words)}\n\n```text\n{text.getvalue().strip()}\n```\n"


class Declarations:
    """Stands in for pytest's parser."""

    def __init__(self):
        self.rows = {}

    def getgroup(self, *_):
        return self

    def addoption(self, flag, *, help, metavar="", **_):
        if not help.startswith("=="):
            self.rows[flag[2:].replace("-", "_")] = [f"`{flag} {metavar}".strip() + "`", "", help]

    def addini(self, key, help, *_, **__):
        self.rows.setdefault(key, ["", "", help])[1] = f"`{key}`"


def configuration():
    flags.declare(declared := Declarations())
    yield "| Flag | Key | Meaning |\n|---|---|---|"
    for flag, key, text in declared.rows.values():
        yield f"| {flag} | {key} | {cell(text[0].upper() + text[1:])}. |"


if __name__ == "__main__":
    for part in (api, commands, configuration):
        page = DOCS / f"{part.__name__}.md"
        text = page.read_text().partition(MARK)[0] + MARK + "\n" + "\n".join(part()).strip() + "\n"
        if "--check" not in sys.argv:
            page.write_text(text)
        elif text != page.read_text():
            sys.exit(f"docs/{page.name} is out of date. Run `make reference`.")
