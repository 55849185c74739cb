"""The manual's examples run. `make docs` checks its links."""

import re
import sys
from pathlib import Path

from support.project import Project

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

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


def test_the_architecture_page_lists_the_declared_layers():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    (layers,) = [contract["layers"] for contract in contracts if contract["type"] == "layers"]
    packages = [layer for layer in layers if (ROOT / "src" / "everyrank" / layer).is_dir()]
    assert re.findall(r"(?m)^\| `(\w+)` \|", (ROOT / "docs" / "architecture.md").read_text()) == packages


def test_the_manual_is_short():
    pages = [page.read_text() for page in (ROOT / "docs").rglob("*.md")]
    assert len(pages) <= 26
    assert sum(len(page.split()) for page in pages) <= 26_000
