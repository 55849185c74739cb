"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
from support.project import Project

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"test_{page.stem.replace('-', '_').lower()}": "\n\n".join(blocks)
    for page in PAGES
    if (blocks := re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()))
}


def test_every_example_passes(tmp_path):
    run = Project(tmp_path, **EXAMPLES).pytest("-v")
    assert run.code == 0, run.output
    for module, source in EXAMPLES.items():
        assert "def test" not in source or re.search(rf"{module}\.py::.* PASSED", run.output), run.output


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"(?ms)^```.*?^```|`[^`\n]*`", "", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists() and (not anchor or anchor in anchors(linked)), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
