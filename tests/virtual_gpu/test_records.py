"""Holds a virtual H200 to the records of a real one, which had torch 2.11 and CUDA 13.

The scripts in `records` ask what the card was asked. Run them on another card to make its records.
"""

import gzip
import json
import re
from pathlib import Path

import pytest
import torch
from support.project import Project

from everyrank import _virtual_gpu
from everyrank._core.model.virtual_hardware import VirtualHardware

pytestmark = pytest.mark.skipif(not "2.11" <= torch.__version__ < "2.14", reason="torch has changed too much")

RECORDS = Path(__file__).with_name("records")
ASPECTS = "result", "backward", "autocast", "contiguous", "deterministic", "blocks the host"
# The shapes of their results follow from random data, or from the order of a set.
BY_CHANCE = re.compile(
    r"argwhere|bincount|masked_select|meshgrid.*|nn.functional.one_hot|nonzero|repeat_interleave"
    r"|unique|unique_consecutive"
)
# docs/virtual-gpus.md gives the reasons.
CHANGED_IN_TORCH = {
    "nn.functional.max_pool3d: deterministic",
    "nn.functional.rms_norm: autocast",
    "autocast_lists: rms_norm",
    "fused_optimizers: adagrad",
    "losses_with_other_dtypes: mse_bf16_fp32",
    "losses_with_other_dtypes: mse_fp32_double",
    "memory_figures: keys",
}
DIFFERENT = {
    "index_put: blocks the host",
    "matrix_exp: autocast",
    "device_properties: cudnn",
    "foreach: zero_version",
    "generator_relations: randn_prefix",
    "interchange: quantize",
    "memory_figures: aligned_512",
    "recurrent_modules: storages",
    "stream_pool: external_equal",
    "transformer_fast_path: zeros",
    "visible_devices: GPU-",
    "waits_storage_and_sparse: sparse_add",
}


def card(file):
    text = (RECORDS / "h200" / file).read_bytes()
    return list(map(json.loads, (gzip.decompress(text) if file.endswith(".gz") else text).splitlines()))


def ours(folder, script, *arguments):
    _virtual_gpu.build.ensure_built()
    environment = _virtual_gpu.child_environment(VirtualHardware(1, model="h200"))
    run = Project(folder).python(str(RECORDS / script), *arguments, **environment)
    assert run.code == 0, run.output[-4000:]
    return [json.loads(line) for line in run.output.splitlines() if line.startswith(('["', '{"'))]


def plain(name, answer):
    if isinstance(answer, str):
        return "raises" if answer.startswith("raises") else answer
    if isinstance(answer, list) and BY_CHANCE.fullmatch(name):
        return [each[:2] if isinstance(each, list) else each for each in answer]
    return answer


def assert_agree(real, virtual, label, least_matched):
    """A row that the card has and we lack is of a sample that torch has since changed."""
    real, virtual = ({tuple(key): answer for *key, answer in rows} for rows in (real, virtual))
    matched = real.keys() & virtual.keys()
    assert len(matched) >= least_matched * len(real)
    differing = {key for key in matched if plain(key[0], real[key]) != plain(key[0], virtual[key])}
    listed = {label(*key) for key in matched} & (CHANGED_IN_TORCH | DIFFERENT)
    new = [
        f"{key}: {real[key]} on the card, {virtual[key]} here"
        for key in differing
        if label(*key) not in listed
    ]
    assert not new, "\n".join(sorted(new))
    mended = listed - {label(*key) for key in differing}
    assert not (mended if torch.__version__ >= "2.13" else mended - CHANGED_IN_TORCH)


@pytest.fixture(scope="module")
def operators(tmp_path_factory):
    real = card("operators.jsonl.gz")
    # Under deterministic algorithms torch 2.11 has bugs of its own, which are no rule to follow.
    real = [row for row in real if row[3] != "deterministic" or "IndexError" not in row[4]]
    return real, ours(tmp_path_factory.mktemp("operators"), "operators.py")


@pytest.fixture(scope="module")
def behaviours(tmp_path_factory):
    return card("behaviours.jsonl"), ours(tmp_path_factory.mktemp("behaviours"), "behaviours.py")


@pytest.mark.parametrize("aspect", [*ASPECTS, "last tensor on the host"])
def test_operators(operators, aspect):
    real, virtual = ([row for row in rows if row[3] == aspect] for rows in operators)
    assert_agree(real, virtual, lambda name, dtype, sample, aspect: f"{name}: {aspect}", least_matched=0.97)


@pytest.mark.parametrize("topic", dict.fromkeys(row[0] for row in card("behaviours.jsonl")))
def test_behaviours(behaviours, topic):
    real, virtual = ([row for row in rows if row[0] == topic] for rows in behaviours)
    assert_agree(real, virtual, lambda topic, question: f"{topic}: {question}", least_matched=1)


@pytest.fixture(scope="module")
def peaks(tmp_path_factory):
    names = [row["name"] for row in card("memory.jsonl")]
    return {row["name"]: row for row in ours(tmp_path_factory.mktemp("memory"), "memory.py", *names)}


@pytest.mark.parametrize("real", card("memory.jsonl"), ids=lambda row: row["name"])
def test_the_peak_memory_of_training(peaks, real):
    virtual = peaks[real["name"]]
    # cuDNN's convolutions take workspaces of sizes that only it knows.
    allocated, reserved = (0.015, 0.15) if real["name"].startswith("resnet") else (0.01, 0.05)
    assert virtual["allocated"] == pytest.approx(real["allocated"], rel=allocated)
    assert virtual["reserved"] == pytest.approx(real["reserved"], rel=reserved)
