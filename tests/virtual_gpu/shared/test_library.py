"""The preloaded library, between small programs and stand-ins for NVIDIA's libraries."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from everyrank._virtual_gpu import shared

PRELUDE = """
import json, os, sys, threading
from ctypes import *
caller, runtime, driver, nvml, nccl = map(
    CDLL, ["libcaller.so", "libcudart.so.13", "libcuda.so.1", "libnvidia-ml.so.1", "libnccl.so.2"]
)
linked = CDLL(None)
nccl.ncclGetLastError.restype = c_char_p

def got(function, *more, kind=c_int):
    value = kind(-1)
    return function(byref(value), *more) or value.value

def show(*values):
    print(json.dumps(values))

class Id(Structure):
    _fields_ = [("path", c_char * 128)]

def join(name, size, rank, device):
    assert not runtime.cudaSetDevice(device)
    status = nccl.ncclCommInitRankConfig(byref(c_void_p()), size, Id(name.encode()), rank, 7)
    return status and [status, nccl.ncclGetLastError(None).decode()]
"""
INVALID_DEVICE, NO_DEVICE = 101, 100


@pytest.fixture
def start(asked, tmp_path):
    def start(source, **variables):
        environment = os.environ | shared.child_environment(shared.ensure_built(), 4, "1", os.environ)
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(command, cwd=tmp_path, env=environment | variables, **streams)

    return start


@pytest.fixture
def run(start):
    def run(source, **variables):
        process = start(source, **variables)
        output, _ = process.communicate(timeout=120)
        assert process.returncode == 0
        return json.loads(output)

    return run


def test_every_way_of_asking_counts_the_shared_gpus_of_the_leased_card(run, asked):
    counts = (
        "got(runtime.cudaGetDeviceCount), got(linked.cudaGetDeviceCount), got(nvml.nvmlDeviceGetCount_v2)"
    )
    assert run(f"show(caller.linked_count(), {counts})") == [4] * 4
    assert asked() == ["cuInit 1"]


def test_without_its_variable_it_changes_nothing(run, asked):
    source = """
        runtime.cudaSetDevice(1)
        peers = got(runtime.cudaDeviceCanAccessPeer, 0, 1)
        show(caller.linked_count(), got(runtime.cudaGetDevice), peers, got(nvml.nvmlDeviceGetCount_v2))
    """
    assert run(source, EVERYRANK_SHARED_GPUS="") == [2, 1, 1, 2]
    assert asked()[:2] == ["cuInit all", "cudaSetDevice 1"]


def test_other_lookups_are_left_alone(run):
    source = """
        missing = [hasattr(library, "cudaInitDevice") for library in (runtime, nvml)]
        linked.getenv.restype = c_char_p
        values = [linked.getenv(name) for name in (b"NCCL_HOSTID", b"CUDA_VISIBLE_DEVICES")]
        show(caller.sees_own_scope(), missing, values)
    """
    assert run(source) == [1, [False, False], [None, None]]


def test_each_thread_has_a_current_device_and_an_index_out_of_range_fails(run, asked):
    source = """
        statuses = [runtime.cudaSetDevice(device) for device in (3, 4, -1)]
        seen = [got(runtime.cudaGetDevice)]
        thread = threading.Thread(target=lambda: seen.append(got(runtime.cudaGetDevice)))
        thread.start(), thread.join()
        show(statuses, seen, [got(runtime.cudaDeviceCanAccessPeer, 0, peer) for peer in (3, 4)])
    """
    assert run(source) == [[0, INVALID_DEVICE, INVALID_DEVICE], [3, 0], [0, INVALID_DEVICE]]
    assert asked()[1] == "cudaSetDevice 0"


def test_the_card_is_asked_in_place_of_each_device(run, asked):
    source = """
        def entry(name):
            address = c_long()
            runtime.cudaGetDriverEntryPointByVersion(name, byref(address), 12000, 0, None)
            return CFUNCTYPE(c_int)(address.value)

        request, access = (c_int * 8)(1, 0, 1, 3), (c_int * 3)(1, 3, 3)
        show(
            got(runtime.cudaDeviceGetAttribute, 75, 3),
            runtime.cudaMemcpyPeerAsync(16, 2, 32, 3, c_size_t(1 << 40), 48),
            got(driver.cuDeviceGet, 3),
            got(entry(b"cuDeviceGetAttribute"), 76, 3),
            linked.cuDevicePrimaryCtxRetain(None, 3),
            driver.cuDevicePrimaryCtxGetState(3, None, None),
            entry(b"cuMemCreate")(None, 0, request, 0),
            entry(b"cuMemSetAccess")(0, 0, access, c_size_t(1)),
            request[3], access[1],
        )
    """
    assert run(source) == [75, 0, 0, 76, 0, 0, 0, 0, 3, 3]
    _, first, copy, *rest = asked()
    assert copy == f"cudaMemcpyPeerAsync 0x10 0x20 {1 << 40} 0x30"
    assert len(rest) == 8 and all(line.endswith(" 0") for line in (first, *rest))


@pytest.mark.parametrize(
    ("mask", "numbers"),
    [("2", [2]), ("3, 1", [3, 1]), ("0,9,1", [0]), ("1,1", []), ("", []), ("-1", []), ("GPU-x", [])],
)
def test_the_mask_chooses_among_them_and_is_read_once(run, asked, mask, numbers):
    source = """
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["MASK"]
        first = got(runtime.cudaGetDeviceCount)
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2,3"
        out = create_string_buffer(272)
        ends = [out.raw[-1] ^ ord("x") for at in range(4) if not runtime.cudaGetDeviceProperties(out, at)]
        show(first, ends)
    """
    assert run(source, MASK=mask) == [len(numbers) or NO_DEVICE, numbers]
    assert asked()[0] == ("cuInit 1" if numbers else "cuInit ")


def test_a_pointer_belongs_to_the_device_that_allocated_it(run):
    source = """
        def device(address):
            out = (c_int * 22)()
            runtime.cudaPointerGetAttributes(out, c_long(address))
            return out[1]

        blocks = [runtime.cudaSetDevice(at) or got(runtime.cudaMalloc, 64, kind=c_long) for at in (1, 2, 3)]
        before = [device(block + 63) for block in blocks]
        runtime.cudaFree(c_long(blocks[1]))
        show(before, [device(block) for block in blocks], device(blocks[0] + 64))
    """
    assert run(source) == [[1, 2, 3], [1, 3, 3], 3]


@pytest.mark.parametrize(("card", "handle"), [("1", 101), ("GPU-5e", 200)])
def test_nvml_has_the_cards_handle_for_each(run, card, handle):
    source = """
        by_index = nvml.nvmlDeviceGetHandleByIndex_v2
        show(*[got(lambda out: by_index(at, out), kind=c_long) for at in range(5)])
    """
    assert run(source, EVERYRANK_SHARED_CARD=card) == [handle] * 4 + [2]


def world(start, source, *variables):
    """Each rank's output. None leaves before all have written theirs."""
    source = f"{source}; sys.stdout.flush(); sys.stdin.read()"
    ranks = [start(source, RANK=str(rank), **own) for rank, own in enumerate(variables)]
    outputs = [json.loads(rank.stdout.readline()) for rank in ranks]
    for rank in ranks:
        rank.communicate(timeout=120)
    return outputs


def test_each_device_of_each_node_is_a_host_to_nccl_which_sees_the_real_cards(start, asked):
    places = [
        {"CUDA_VISIBLE_DEVICES": "2"},
        {"CUDA_VISIBLE_DEVICES": "3"},
        {"CUDA_VISIBLE_DEVICES": "3", "GROUP_RANK": "1"},
    ]
    places[1]["NCCL_SOCKET_IFNAME"] = "eth0"
    places[2] |= {"NCCL_SOCKET_IFNAME": "eth0", shared.ON_CLUSTER: "1"}
    source = "show(join('a', 3, int(os.environ['RANK']), 0), os.environ.get('NCCL_HOSTID'))"
    assert world(start, source, *places) == [[0, None]] * 3
    joined = sorted(line for line in asked() if line.startswith("nccl"))
    assert [re.sub(r"\S*-node", "node", line) for line in joined] == [
        f"ncclCommInit {rank} of 3 on {host} sees 2 cards, config 0x7, by {'eth0' if rank == 2 else 'lo'}"
        for rank, host in enumerate(["node0-gpu2", "node0-gpu3", "node1-gpu3"])
    ]


def test_two_ranks_on_one_device_are_refused_in_the_first_communicator_and_in_later_ones(start, asked):
    assert (
        world(start, "show(join('a', 2, int(os.environ['RANK']), 1))", {}, {})
        == [[[5, "NCCL's own words"]]] * 2
    )
    source = (
        "rank = int(os.environ['RANK']); devices = [rank, min(rank, 1), (rank + 1) % 3, rank]; "
        "show(*[join(name, 3, rank, at) for name, at in zip('bcde', devices)])"
    )
    refusal = [5, "Duplicate GPU detected : rank 1 and rank 2 both on CUDA device 1"]
    assert world(start, source, {}, {}, {}) == [[0, 0, 0, 0], [0, refusal, 0, 0], [0, refusal, 0, 0]]
    assert asked().count("ncclCommAbort") == 2


def test_one_process_as_several_ranks_is_refused_by_name(run, asked):
    source = """
        statuses = [nccl.ncclCommInitAll(None, count, (c_int * 2)(2, 3)) for count in (1, 2)]
        show(statuses, nccl.ncclGetLastError(None).decode(), nccl.ncclGetLastError(None).decode())
    """
    statuses, ours, theirs = run(source)
    assert statuses == [0, 5] and "DataParallel" in ours and theirs == "NCCL's own words"
    assert asked() == ["ncclCommInitAll 0"]


def test_a_script_that_replaces_ld_preload_keeps_the_gpus(run):
    assert run(
        "show(caller.linked_count(), 'libm.so.6' in os.environ['LD_PRELOAD'])", LD_PRELOAD="libm.so.6"
    ) == [4, True]


@pytest.fixture
def headers():
    if (nvcc := shutil.which("nvcc")) is None:
        pytest.skip("needs CUDA's headers")
    folders = (Path(nvcc).resolve().parents[1], Path("/usr/local/cuda"), *Path("/usr/local").glob("cuda-*"))
    return next(folder / "include" for folder in folders if (folder / "include/cuda.h").exists())


def test_the_table_marks_the_devices_where_cudas_headers_have_them(headers):
    declared = "".join((headers / name).read_text() for name in ("cuda_runtime_api.h", "cuda.h"))
    table = re.findall(r"(?m)^FORWARD\(\w+, (\w+), (.*)\)", (shared._SOURCES / "cuda.c").read_text())
    assert len(table) > 10
    for name, mask in table:
        if (found := re.search(rf"API {name}\((.*?)\);", declared)) or "Kernel" not in name:
            parameters = found[1].split(",")
            is_device = [
                re.search(r"(int \w*([dD]evice|ordinal)|CUdevice \w+)$", each) for each in parameters
            ]
            assert [f"AT({at})" for at, device in enumerate(is_device) if device] == mask.split(" | "), name
            assert len(parameters) <= 6 and not re.search(r"(struct|float|double) [\w ]*(,|$)", found[1]), (
                name
            )


def test_our_structures_and_numbers_are_those_of_cudas_headers(headers):
    facts = [
        "offsetof(struct cudaDeviceProp, uuid) == 256 && sizeof(cudaUUID_t) == 16",
        "offsetof(struct cudaPointerAttributes, device) == offsetof(Attributes, device)",
        "sizeof(CUmemAllocationProp) == sizeof(Request) && sizeof(CUmemAccessDesc) == sizeof(Access)",
        "offsetof(CUmemAllocationProp, location.id) == offsetof(Request, location.id)",
        "offsetof(CUmemAccessDesc, flags) == offsetof(Access, flags)",
        "CU_MEM_LOCATION_TYPE_DEVICE == 1 && cudaMemoryTypeUnregistered == 0",
        "CU_DEVICE_ATTRIBUTE_COMPUTE_MODE == 20",
        "cudaErrorInsufficientDriver == 35 && CUDA_ERROR_NOT_INITIALIZED == 3",
    ]
    ours = re.findall(r"(?s)typedef struct \{.*?\} \w+;", (shared._SOURCES / "memory.c").read_text())
    lines = [
        "#include <cuda.h>",
        "#include <cuda_runtime_api.h>",
        *ours,
        *(f'_Static_assert({fact}, "");' for fact in facts),
    ]
    command = ["cc", "-fsyntax-only", f"-I{headers}", "-xc", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
