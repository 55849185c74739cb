from pathlib import Path

import pytest
from support.project import Project

SUITES = Path(__file__).parent / "suites"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Suites that know nothing of everyrank, each under a name that pytest collects."""
    sources = {f"test_{path.stem}": path.read_text() for path in SUITES.glob("*.py")}
    return Project(tmp_path_factory.mktemp("project"), **sources)
