from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from everyrank._core.model.errors import UsageError
from everyrank._core.model.spec import WorldSpec
from everyrank._front.api.conditions import Conditions, evaluate

BOTH = "cpu:gloo,cuda:nccl"


def mark(name, *args, **kwargs):
    return SimpleNamespace(name=name, args=args, kwargs=kwargs)


@pytest.mark.parametrize(
    ("where", "device", "backend", "matches"),
    [
        ({"device": "cpu"}, "cpu", "gloo", True),
        ({"device": ["xpu", "cuda"]}, "cuda", "gloo", True),
        ({"device": "cuda"}, "cpu", "gloo", False),
        ({"device": "cuda", "backend": "gloo"}, "cuda", "gloo", True),
        ({"device": "cuda", "backend": "gloo"}, "cuda", "nccl", False),
        ({"device": "cuda", "backend": "gloo"}, "cpu", "gloo", False),
        ({"device": ["npu", "not_installed"], "backend": ["cncl", "npu:hccl"]}, "cpu", "gloo", False),
        ({"backend": "gloo"}, "cpu", "gloo-tls", True),
        ({"backend": "gloo-tls"}, "cpu", "gloo", False),
        ({"backend": "nccl"}, "cuda", BOTH, True),
        ({"backend": "gloo"}, "cuda", BOTH, False),
        ({"backend": "gloo"}, "cpu", BOTH, True),
        ({"backend": BOTH}, "cuda", BOTH, True),
    ],
)
def test_where_a_condition_holds(where, device, backend, matches):
    marks = [mark("ranks_skip", reason="s", **where), mark("ranks_xfail", reason="x", strict=True, **where)]
    expected = Conditions(skip="s", xfail={"reason": "x", "strict": True}) if matches else Conditions()
    assert evaluate(marks, WorldSpec(device=device, backend=backend)) == expected


@pytest.mark.parametrize(("facts", "reason"), [({"hip": "6.4"}, "AMD"), ({"cuda": "12.8"}, "any GPU")])
def test_rocm_is_told_apart_and_the_closest_mark_wins(built_for, facts, reason):
    built_for(**facts)
    marks = [
        mark("slow"),
        mark("ranks_skip", reason="AMD", device="rocm"),
        mark("ranks_skip", reason="any GPU", device="cuda"),
    ]
    assert evaluate(marks, WorldSpec(device="cuda", backend="nccl")).skip == reason


@pytest.mark.parametrize(
    ("needs", "device", "backend", "lacks"),
    [
        ([{"ops": "send", "dtypes": torch.half}], "cpu", "gloo", None),
        ([{"ops": [dist.send, "reduce"]}], "cuda", "gloo", "needs send, which gloo lacks on cuda"),
        ([{"ops": "send"}], "cuda", BOTH, None),
        ([{"dtypes": "short"}], "cpu", "gloo", "needs int16, which gloo lacks on cpu"),
        ([{"ops": "all_gather_single"}], "cuda", "nccl", None),
        ([{"ops": "all_reduce", "dtypes": "float"}], "acme", "accl", None),
        (
            [{"ops": "send"}, {"dtypes": ["half"]}],
            "acme",
            "accl",
            "needs send, float16, which accl lacks on acme",
        ),
        ([{"ops": "send", "dtypes": "int16"}], "acme", "solo", None),
    ],
)
def test_needs(acme, needs, device, backend, lacks):
    marks = [mark("ranks_need", **need) for need in needs]
    assert evaluate(marks, WorldSpec(device=device, backend=backend)).lacks == lacks


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (mark("ranks_skip", "why", device="cpu"), "takes keywords only: reason=, device=, backend="),
        (mark("ranks_skip", device="cuda"), "needs a reason"),
        (mark("ranks_xfail", reason="r"), "For every world, use pytest.mark.xfail"),
        (mark("ranks_skip", reason="r", devices="cuda"), "Did you mean 'device'"),
        (mark("ranks_skip", reason="r", device="cuda", strict=True), "Unknown keyword 'strict'"),
        (
            mark("ranks_skip", reason="r", device="rcom"),
            "ranks_skip: Unknown device 'rcom'. Did you mean 'rocm'",
        ),
        (mark("ranks_xfail", reason="r", device="cuda", backend="ncl"), "Did you mean 'nccl'"),
        (mark("ranks_skip", reason="r", device=[]), "empty device="),
        (mark("ranks_skip", reason="r", device=0), "takes the name of a device"),
        (mark("ranks_skip", reason="r", device="cuda:0"), "takes the name of a device"),
        (mark("ranks_skip", reason="r", backend="gloo,nccl"), "several backends as a list"),
        (mark("ranks_need"), "names nothing"),
        (mark("ranks_need", ops="allreduce"), "Did you mean 'all_reduce'"),
        (mark("ranks_need", dtypes="bflaot16"), "Did you mean 'bfloat16'"),
    ],
)
def test_misuse_is_an_error_even_where_the_mark_would_not_apply(bad, message):
    with pytest.raises(UsageError, match=message):
        evaluate([bad], WorldSpec())
