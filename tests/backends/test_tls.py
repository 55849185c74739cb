"""gloo over TLS. The tests that need the transport skip without it; `make conform-tls` runs them."""

import os
import shutil
import ssl
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from everyrank._core.model.errors import UsageError
from everyrank._rank.platform import tls

KEY, CERTIFICATE = "GLOO_DEVICE_TRANSPORT_TCP_TLS_PKEY", "GLOO_DEVICE_TRANSPORT_TCP_TLS_CERT"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="gloo has TLS on Linux only")


@pytest.mark.skipif(shutil.which("openssl") is None, reason="needs the openssl command")
def test_each_world_has_its_own_private_key_and_leaves_none():
    with tls.environment() as first, tls.environment() as second:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(first[CERTIFICATE], first[KEY])
        assert Path(first[KEY]).read_text() != Path(second[KEY]).read_text()
        assert Path(first[KEY]).parent.stat().st_mode & 0o077 == 0
    assert not Path(first[KEY]).parent.exists()


def test_a_missing_openssl_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match=r"openssl command.*not on PATH"), tls.environment():
        pass


@pytest.mark.ranks(1, backend="gloo", init=False)
def test_the_probe_agrees_with_gloo(world):
    os.environ["GLOO_DEVICE_TRANSPORT"] = "TCP_TLS"
    try:
        dist.ProcessGroupGloo.create_device(interface="lo")
    except RuntimeError as error:
        assert "unsupported gloo device" in str(error)
        assert "no TLS transport" in tls.probe()
    else:
        assert "no TLS transport" not in (tls.probe() or "")


@pytest.mark.ranks(1, backend="gloo", init=False)
def test_a_process_that_has_used_plain_gloo_is_refused(world):
    tls.require_transport()
    dist.init_process_group("gloo")
    with pytest.raises(UsageError, match="would run without TLS"):
        tls.require_transport()


@pytest.mark.ranks(3, backend="gloo-tls")
def test_ranks_talk(world):
    x = torch.tensor([world.rank + 1.0])
    dist.all_reduce(x)
    assert x.item() == 6


@pytest.mark.ranks(2, backend="gloo-tls", init=False, check="off")
def test_a_rank_with_another_certificate_cannot_join(world):
    """Over plain TCP it could, so this shows that TLS is really in use."""
    with tls.environment() as other:
        if world.rank == 1:
            os.environ.update(other)
        with pytest.raises(RuntimeError, match=r"SSL|handshake|certificate"):
            dist.init_process_group("gloo", timeout=timedelta(seconds=20))
            dist.barrier()
