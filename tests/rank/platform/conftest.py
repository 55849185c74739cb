import sys

import pytest
from support.platforms import forget, write_vendor

from everyrank._rank.platform import torch_build


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a vendor's package for one test."""
    packages = []

    def install(source, *, package="acme", **rows):
        write_vendor(tmp_path, source, package=package, **rows)
        packages.append(package)
        monkeypatch.syspath_prepend(tmp_path)
        forget()

    yield install
    for package in packages:
        sys.modules.pop(package, None)
    forget()


@pytest.fixture
def built_for(monkeypatch):
    """Pretends that torch was built for other hardware. By default, for none."""

    def built_for(**facts):
        monkeypatch.setattr(torch_build, "_facts", lambda: {"__version__": "2.13.0", **facts})
        forget()

    yield built_for
    forget()


@pytest.fixture
def acme(install, monkeypatch):
    """Three devices that exist only in the table, with a backend that needs nothing."""
    monkeypatch.delenv("ACME_VISIBLE", raising=False)
    install(
        """
        def count():
            listed = os.environ.get("ACME_VISIBLE", "0,1,2")
            return len(listed.split(",")) if listed else 0

        # Leases are machine-wide, so two runs of these tests must not mean the same devices.
        KIND = f"acme{os.getpid()}"
        ACME = Device("acme", backend="accl", torch_type=KIND, count=count, visible=("ACME_VISIBLE",))
        ACCL = Backend("accl", devices=(KIND,), probe=lambda: None, ops=["all_reduce"], dtypes=["float32"])
        SOLO = Backend("solo", devices=(KIND,), probe=lambda: None, shares_devices=False)
        """,
        devices=["acme"],
        backends=["accl", "solo"],
    )
