"""MkDocs hooks, so that the pages can link to the rest of the repository as plain Markdown does."""

import re
import subprocess
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
AT_THE_ROOT = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
LINK = re.compile(r"(?ms)^```.*?^```|`[^`\n]*`|\]\((?!https?:|#)(?P<target>[^)#]+)")


def on_config(config):
    """Makes the menu from the README's table of pages."""
    manual = (ROOT / "README.md").read_text().partition("\n## Manual\n")[2]
    linked = [match["target"] for match in LINK.finditer(manual) if match["target"]]
    config.nav = [{"Overview": "index.md"}, *(page_name(path) for path in linked if path.endswith(".md"))]
    return config


def page_name(path):
    return AT_THE_ROOT.get(path, path.removeprefix("docs/"))


def on_files(files, config):
    """Adds the pages at the root, and a page for each example or benchmark that some page links to."""
    pages = {file.src_uri: ROOT / "docs" / file.src_uri for file in files.documentation_pages()}
    pages |= {name: ROOT / path for path, name in AT_THE_ROOT.items()}
    sources = set()

    def relink(match, page):
        if not match["target"]:
            return match[0]
        path = (page.parent / match["target"]).resolve(strict=True).relative_to(ROOT).as_posix()
        if path.startswith("docs/") or path in AT_THE_ROOT:
            return "](" + page_name(path)
        sources.add(path)
        return f"](source/{path}.md"

    def add(name, text):
        if old := files.get_file_from_path(name):
            files.remove(old)
        files.append(File.generated(config, name, content=text))

    for name, page in pages.items():
        add(name, LINK.sub(lambda match, page=page: relink(match, page), page.read_text()))
    for path in sources:
        add(f"source/{path}.md", listing(path))
    return files


def listing(path):
    names = subprocess.check_output(["git", "ls-files", path], cwd=ROOT, text=True).splitlines()
    blocks = (
        f'````{Path(name).suffix[1:] or "text"} title="{name}"\n{(ROOT / name).read_text()}````'
        for name in names
    )
    return "\n\n".join((f"---\nsearch: {{exclude: true}}\n---\n\n# `{path}`", *blocks))
