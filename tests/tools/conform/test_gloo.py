"""Real gloo through the suite, as a vendor would run it. A new gap fails, and so does one that has closed."""

from importlib.metadata import version

import pytest

from everyrank.conformance import suite

ALWAYS = [
    "wrong: broadcast|all_reduce|reduce|scatter strided",
    "crashed: reduce_scatter_tensor* scalar",
    "unsupported: *broadcast|*reduce*|*gather*|scatter|*all_to_all* int16",
    "unsupported: *broadcast|*gather*|scatter|*all_to_all* float8_e4m3fn",
    "unsupported: gather|group.allgather|functional.all_to_all complex64",
    "unsupported: all_gather_into_tensor* scalar",
    "unsupported: reduce_scatter|reduce_scatter_tensor|isend_irecv *future",
    "unsupported: all_to_all_single*|send_recv|*isend_irecv transposed|strided",
    # Every list must hold tensors of one size, which it does in a group of one rank.
    "unsupported: all_to_all_uneven world",
    "unsupported: all_to_all_uneven ranks3|ranks4",
]
INDIVISIBLE = "wrong: invalid_argument all_to_all_single-indivisible ranks2|ranks4"
BY_RELEASE = {
    "2.14": ["wrong: reduce_scatter strided"],
    "2.13": ["wrong: reduce_scatter strided", INDIVISIBLE],
    "2.6": [
        INDIVISIBLE,
        "wrong: gather transposed|strided",
        # It adds, whatever it is asked to do. For booleans, and in a group of one rank, that may be right.
        "wrong: reduce_scatter_tensor*|functional.reduce_scatter product|min|max|avg|band|bor|bxor",
        "crashed: invalid_argument reduce_scatter_tensor-size",
        "unsupported: reduce_scatter|all_to_all|all_to_all_uneven",
        "unsupported: invalid_argument reduce_scatter-list-length|all_to_all-list-length",
        "unsupported: all_reduce*|reduce|functional.all_reduce avg",
        "unsupported: *broadcast|reduce|reduce_scatter_tensor*|group.*|functional.* complex64",
        "unsupported: functional.all_gather|functional.all_to_all transposed|strided",
    ],
}
RELEASE = ".".join(version("torch").split(".")[:2])

pytestmark = pytest.mark.skipif(RELEASE not in BY_RELEASE, reason=f"gloo's gaps in {RELEASE} are not listed")

TestGloo = suite("gloo", device="cpu", ranks=[2, 3], gaps=ALWAYS + BY_RELEASE.get(RELEASE, []))
