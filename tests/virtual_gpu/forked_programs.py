"""What only virtual GPUs do. test_device.py runs this file, whose process serves as a fork server."""

import contextlib
import copy
import ctypes
import functools
import gc
import importlib
import itertools
import multiprocessing
import os
import subprocess
import sys
import sysconfig
import traceback
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import everyrank
from everyrank import _virtual_gpu as virtual_gpu

torch.set_num_threads(1)
KERNEL = "template <typename T> T same(T x) { return x; }"
fork = multiprocessing.get_context("fork")


def in_forks(body, ranks=1):
    errors = fork.SimpleQueue()

    def run(rank):
        try:
            body(rank)
        except BaseException:
            errors.put(traceback.format_exc())

    children = [fork.Process(target=run, args=(rank,)) for rank in range(ranks)]
    for child in children:
        child.start()
    for child in children:
        child.join(240)
        child.kill()
    assert errors.empty(), errors.get()
    assert [child.exitcode for child in children] == [0] * ranks


def forked(test):
    @functools.wraps(test)
    def wrapper(**fixtures):
        in_forks(lambda rank: test(**fixtures))

    return wrapper


def backward_on(device):
    x = torch.ones(2, device=device, requires_grad=True)
    (x * 3).sum().backward()
    assert x.grad.tolist() == [3, 3]


def threads():
    return len(os.listdir("/proc/self/task"))


# A process's life


@forked
def test_no_thread_starts_before_a_backward_pass_on_a_gpu():
    virtual_gpu.install(2)
    assert torch.cuda.is_available()
    backward_on("cpu")
    assert threads() == 1
    backward_on("cuda:1")


@forked
def test_installing_after_a_backward_pass():
    backward_on("cpu")
    virtual_gpu.install(2)
    backward_on("cuda:1")


@forked
def test_installing_again_changes_nothing_and_more_gpus_work():
    virtual_gpu.install(2)
    torch.cuda.set_device(1)
    backward_on("cuda")
    virtual_gpu.install(2)
    assert (torch.cuda.current_device(), virtual_gpu.installed()) == (1, 2)
    virtual_gpu.install(4)
    assert (torch.cuda.current_device(), torch.cuda.device_count()) == (0, 4)
    backward_on("cuda:3")


@forked
def test_a_rank_starts_afresh_in_a_fork_of_a_server_that_used_cuda():
    virtual_gpu.install(2)
    torch.cuda.set_stream(torch.cuda.Stream(1))
    inherited = torch.ones(2, device="cuda:0")

    def rank(_):
        with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess"):
            inherited + 1
        virtual_gpu.begin_rank(8, 1 << 20)
        os.environ["CUDA_VISIBLE_DEVICES"] = "5,2,7"
        assert not torch.cuda.is_initialized()
        torch.manual_seed(5)
        drawn = torch.rand(2, device="cuda")
        assert (torch.cuda.device_count(), drawn.device.index, torch.cuda.initial_seed()) == (3, 0, 5)
        assert torch.cuda.current_stream(1) == torch.cuda.default_stream(1)
        assert torch.cuda.get_device_properties(1).total_memory == 1 << 20
        assert (inherited + 1).tolist() == [2, 2]
        backward_on("cuda:2")

    in_forks(rank)


@pytest.mark.parametrize(
    ("visible", "count"), [("", 0), ("-1", 0), ("3", 1), ("1,4,0", 1), ("0, 2", 2), ("1,1", 0), ("GPU-x", 0)]
)
@forked
def test_visible_devices(visible, count):
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    virtual_gpu.install(4)
    assert (torch.cuda.device_count(), torch.cuda.is_available()) == (count, count > 0)
    with pytest.raises(
        RuntimeError, match="invalid device ordinal" if count else "No CUDA GPUs are available"
    ):
        torch.ones(1, device=f"cuda:{count}")


@pytest.mark.parametrize(("model", "major", "gib"), [(None, 8, 80), ("h100", 9, 79), ("h200", 9, 139)])
@forked
def test_models(model, major, gib):
    virtual_gpu.install(1, None, model)
    assert (torch.cuda.get_device_capability(), torch.cuda.mem_get_info()[1] >> 30) == ((major, 0), gib)
    assert f"virtual {(model or 'a100').upper()}" in torch.cuda.get_device_name()


@pytest.mark.skipif(
    torch.__version__ < "2.9", reason="before, the meta kernel checks less, and cuDNN is last"
)
@pytest.mark.parametrize("model", ["a100", "h100"])
@forked
def test_float8_and_attention_depend_on_the_model(model):
    virtual_gpu.install(1, None, model)
    query = torch.ones(1, 1, 8, 8, device="cuda", dtype=torch.half, requires_grad=True)
    node = nn.functional.scaled_dot_product_attention(query, query, query).grad_fn.name()
    assert {"a100": "Flash", "h100": "Cudnn"}[model] in node
    x, scales = torch.randn(16, 32).to(torch.float8_e4m3fn).cuda(), torch.rand(16, 1).cuda()

    def product(x):
        return torch._scaled_mm(x, x.T, scales, scales.T, out_dtype=torch.bfloat16)

    with pytest.raises(RuntimeError, match="compute capability" if model == "a100" else "divisible by 16"):
        product(x[:, :24])
    if model == "h100":
        assert_close(product(x), ((x.float() * scales) @ (x.float() * scales).T).bfloat16())


@pytest.mark.skipif(torch.__version__ < "2.9", reason="before, only the H100 has it")
@forked
def test_only_an_a100_waits_for_the_ends_of_grouped_products():
    for model in ("a100", "h100"):
        virtual_gpu.install(1, None, model)
        x, ends = torch.ones(2, 8, 8, device="cuda").bfloat16(), torch.tensor([3, 8], device="cuda").int()
        torch.cuda.set_sync_debug_mode("error")
        with pytest.raises(RuntimeError, match="synchronizing") if model == "a100" else nullcontext():
            torch._grouped_mm(x[0], x, ends)
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.skipif(torch.__version__ < "2.9", reason="before, the CPU has no such product")
@forked
def test_grouped_products_against_torchs_for_the_cpu():
    virtual_gpu.install(1, None, "h100")
    for cuts_left, cuts_right in itertools.product((True, False), repeat=2):
        left, right = (torch.randn((48, 48) if cut else (2, 48, 48)) for cut in (cuts_left, cuts_right))
        left, right = left.to(torch.float8_e4m3fn), right.to(torch.float8_e4m3fn).mT
        ends = torch.tensor([16, 48]).int() if cuts_left or cuts_right else None
        on_gpu = left.cuda(), right.cuda(), None if ends is None else ends.cuda()
        expected = torch._grouped_mm(left.float(), right.float(), ends)
        plain = torch._grouped_mm(on_gpu[0].bfloat16(), on_gpu[1].bfloat16(), on_gpu[2])
        assert_close(plain.cpu(), expected.bfloat16())

        rows, columns = torch.rand(left.shape[:-1]), torch.rand(right.shape[:-1])
        expected = torch._grouped_mm(
            left.float() * rows[..., None], right.float() * columns[..., None, :], ends
        )
        if cuts_left and cuts_right:
            # Each group has scales of its own.
            rows, columns, expected[1] = torch.cat([rows, 2 * rows]), columns.repeat(2), 2 * expected[1]
        scaled = torch._scaled_grouped_mm(*on_gpu[:2], rows.cuda(), columns.cuda(), on_gpu[2])
        assert_close(scaled.cpu(), expected.bfloat16())


@forked
def test_the_real_driver_is_out_of_reach():
    virtual_gpu.install(1)
    driver = ctypes.CDLL("libcuda.so.1")
    assert hasattr(driver, "everyrank_install") and not hasattr(driver, "cuInit")


# Memory


@forked
def test_each_gpu_has_its_own_limit():
    virtual_gpu.install(2, 4096)
    kept = [torch.ones(768, device=index) for index in (0, 1)]
    for grow in (
        lambda: kept[0].exp(),
        lambda: torch.empty(257, device="cuda"),
        lambda: kept[0].resize_(2000),
        lambda: kept[0].untyped_storage().resize_(5000),
        lambda: torch.cat(kept[:1] * 2, out=torch.empty(0, device="cuda")),
    ):
        with pytest.raises(torch.OutOfMemoryError, match=r"GPU 0 allows this process 4\.00 KiB"):
            grow()
    assert kept[0].sum().item() == 768 and torch.cuda.memory_stats()["num_ooms"] == 5
    assert torch.cuda.mem_get_info(1) == (1024, 4096)
    torch.cuda.set_per_process_memory_fraction(0.75, 1)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1, device="cuda:1")


@forked
def test_training_gives_all_memory_back():
    virtual_gpu.install(1)
    model = nn.TransformerEncoderLayer(8, 2, 8).cuda()
    model(torch.ones(3, 2, 8).cuda()).sum().backward()
    assert torch.cuda.memory_allocated() > 0
    del model
    gc.collect()
    # cuBLAS keeps a workspace for the forward pass's thread, and one for the backward's.
    assert torch.cuda.memory_allocated() == 2 * (8320 << 10)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_allocated() == torch.cuda.memory_reserved() == 0


@pytest.mark.parametrize(
    ("settings", "fits"), [("", False), ("expandable_segments:True", True), ("max_split_size_mb:64", True)]
)
@forked
def test_fragments_can_use_up_the_memory(settings, fits):
    virtual_gpu.install(1, "512MiB")
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = settings

    def mebibytes(count):
        return torch.empty(count << 20, dtype=torch.uint8, device="cuda")

    mebibytes(300)
    kept = [mebibytes(20)]
    with (
        contextlib.nullcontext()
        if fits
        else pytest.raises(torch.OutOfMemoryError, match=r"280\.00 MiB is reserved")
    ):
        kept.append(mebibytes(400))


@forked
def test_a_tensor_may_be_larger_than_the_hosts_memory():
    virtual_gpu.install(1, "4TiB")
    x = torch.empty(1 << 40, dtype=torch.uint8, device="cuda")
    assert x[-2:].fill_(3).tolist() == [3, 3]


@forked
def test_a_graphs_pool_stays_reserved_until_the_graph_is_deleted():
    virtual_gpu.install(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.ones(8 << 20, device="cuda")
    torch.cuda.empty_cache()
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (0, 32 << 20)
    del graph
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


@forked
def test_a_freed_storage_raises_and_does_not_crash():
    virtual_gpu.install(1)
    x = torch.ones(64, device="cuda")
    for size in (8, 0):
        x.untyped_storage().resize_(size)
        with pytest.raises(RuntimeError, match="storage"):
            x.sum()


@pytest.mark.parametrize(
    ("rank", "gpus", "used", "foreign"),
    [
        (1, 8, [1, 0], [0]),
        (1, 2, [0, 1, 0], [0]),
        (0, 2, [0, 1], [1]),
        (1, 2, [1], []),
        (1, 2, [0], []),  # The ranks share one GPU.
        (0, 4, [0, 1], []),  # Each has two.
        (1, 4, [2, 3], []),
        (1, 4, [1, 3], []),
    ],
)
@forked
def test_memory_on_the_gpu_of_another_rank(rank, gpus, used, foreign):
    os.environ.update(RANK=str(rank + 2), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2")
    virtual_gpu.install(gpus)
    virtual_gpu.set_reporter((found := []).append)
    for index in used:
        torch.ones(1, device=index)
    line = f"forked_programs.py:{sys._getframe().f_lineno - 1}"
    assert [(each.code, each.grade, each.ranks) for each in found] == [
        ("foreign-device", "warning", (rank + 2,)) for _ in foreign
    ]
    for finding, index in zip(found, foreign, strict=True):
        assert f"on cuda:{index}" in finding.summary and str(finding).count(line) == 2


@forked
def test_with_no_reporter_a_warning_is_pythons():
    os.environ.update(LOCAL_RANK="1", LOCAL_WORLD_SIZE="2")
    virtual_gpu.install(2)
    torch.cuda.set_device(1)
    with pytest.warns(everyrank.FindingWarning, match="foreign-device"):
        torch.ones(1, device="cuda:0")


# What cannot run


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda x: torch.cuda.CUDAGraph().raw_cuda_graph(), "Looking into a CUDA graph"),
        (lambda x: torch.cudnn_grid_sampler(x, x), "aten::cudnn_grid_sampler"),
        (lambda x: x.to_sparse_csr(), "aten::_to_sparse_csr"),
        (lambda x: torch.nested.nested_tensor([x]) + 1, "aten::"),
        (lambda x: torch.nested.as_nested_tensor([x.requires_grad_()]) + 1, "aten::"),
        (lambda x: torch.cuda.jiterator._create_jit_fn(KERNEL)(x), "jiterator"),
        (lambda x: torch.multiprocessing.reductions.reduce_tensor(x), "Sharing a CUDA tensor"),
        (lambda x: torch.cuda.tunable.get_results(), "_cuda_tunableop_get_results"),
        (lambda x: torch.cuda.nccl.all_reduce([x]), "torch.cuda.nccl.all_reduce"),
        (lambda x: torch.cuda.tunable.enable(), "TunableOp"),
        (lambda x: torch.cuda.MemPool(), "torch.cuda.MemPool"),
        (
            lambda x: importlib.import_module("torch.distributed._symmetric_memory").empty(2),
            "Symmetric memory",
        ),
    ],
)
@forked
def test_what_needs_a_real_gpu_is_refused_by_name(call, name):
    virtual_gpu.install(1)
    with pytest.raises(NotImplementedError, match=f"{name}.* cannot run on a virtual GPU"):
        call(torch.ones(2, 2, device="cuda"))


@forked
def test_the_profiler_records_the_host_alone_and_says_so(capfd):
    virtual_gpu.install(1)
    x, activity = torch.ones(2, 2, device="cuda"), torch.profiler.ProfilerActivity
    with (
        pytest.warns(UserWarning, match="only the CPU is profiled"),
        torch.profiler.profile(activities=[activity.CPU, activity.CUDA]) as profiler,
    ):
        x @ x
    assert "aten::mm" in [event.name for event in profiler.events()]
    assert "Failed to record" not in capfd.readouterr().err


EXTENSION = """
#include <Python.h>
#ifdef KERNELS
__attribute__((section(".nv_fatbin"), used)) static const char kernels[] = "device code";
#endif
static PyObject* launch(PyObject*, PyObject* argument) { return Py_NewRef(argument); }
static PyMethodDef functions[] = {{"launch", launch, METH_O}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fused", nullptr, -1, functions};
PyMODINIT_FUNC PyInit_fused() { return PyModule_Create(&module); }
"""


@pytest.mark.parametrize("has_kernels", [True, False])
@forked
def test_an_extension_with_cuda_kernels_gets_no_gpu_tensor(tmp_path, has_kernels):
    command = ["c++", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", *["-DKERNELS"] * has_kernels]
    subprocess.run(
        [*command, "-xc++", "-", "-o", tmp_path / "fused.so"], input=EXTENSION.encode(), check=True
    )
    virtual_gpu.install(1)
    sys.path.append(str(tmp_path))
    from fused import launch

    x = torch.ones(1, device="cuda")
    assert launch(x.cpu()).tolist() == [1]
    if has_kernels:
        with pytest.raises(NotImplementedError, match=r"fused\.launch.* cannot run on a virtual GPU"):
            launch([[x]])
    else:
        assert launch(x) is x


@forked
def test_a_compiled_operator_runs_its_cpu_kernel_and_a_python_one_stays():
    virtual_gpu.install(1)
    x = torch.ones(2, 4)
    packed = torch.ops.quantized.embedding_bag_byte_prepack(x)
    assert_close(torch.ops.quantized.embedding_bag_byte_unpack(packed.cuda()), x.cuda())
    library = torch.library.Library("forked", "DEF")
    library.define("which(Tensor x) -> int")
    library.impl("which", lambda x: 1, "CPU")
    library.impl("which", lambda x: 2, "CUDA")
    assert torch.ops.forked.which(x.cuda()) == 2


# Process groups


def with_gloo(folder, body):
    def rank(rank):
        virtual_gpu.begin_rank(2)
        torch.cuda.set_device(rank)
        store = dist.FileStore(str(folder / "store"), 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120))
        body(rank)
        dist.barrier()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    in_forks(rank, 2)


def test_a_mesh_selects_the_device_after_nccl_was_given_one(tmp_path):
    def rank(rank):
        os.environ["LOCAL_RANK"] = str(rank)
        virtual_gpu.begin_rank(2)
        store = dist.FileStore(str(tmp_path / "store"), 2)
        dist.init_process_group(
            "nccl", store=store, rank=rank, world_size=2, device_id=torch.device("cuda", rank)
        )
        assert not torch.cuda.is_initialized()
        dist.init_device_mesh("cuda", (2,))
        # An older mesh leaves the device alone.
        assert torch.cuda.current_device() == rank or torch.__version__ < "2.9"
        dist.barrier()
        dist.destroy_process_group()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    in_forks(rank, 2)


def test_gloo_takes_cuda_tensors(tmp_path):
    def body(rank):
        for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                x = torch.full((2,), rank + 1.0, device="cuda")
                gathered = [torch.empty_like(x) for _ in range(2)]
                dist.all_gather(gathered, x)
                assert torch.cat(gathered).tolist() == [1, 1, 2, 2]
                dist.broadcast(twin := x.clone(), 1)
                assert twin.tolist() == [2, 2]
                dist.all_reduce(sparse := x.to_sparse())
                assert sparse.is_cuda and sparse.to_dense().tolist() == [3, 3]
        # gloo's future orders only the default stream.
        (result,) = dist.all_reduce(x, async_op=True).get_future().wait()
        assert result.is_cuda and result.tolist() == [3, 3]

    with_gloo(tmp_path, body)


def test_gloo_cannot_send_from_a_gpu(tmp_path):
    def body(rank):
        with pytest.raises(RuntimeError, match="Bad address"):
            (dist.send, dist.recv)[rank](torch.ones(2, device="cuda"), 1 - rank)

    with_gloo(tmp_path, body)


def test_ddp_with_sync_batch_norm_equals_one_process(tmp_path):
    def body(rank):
        torch.manual_seed(0)
        whole = nn.Sequential(nn.Conv1d(3, 4, 1, bias=False), nn.BatchNorm1d(4))
        nn.init.normal_(whole[1].weight)
        batch = torch.randn(5, 3, 2)
        split = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole)).cuda()
        ddp = nn.parallel.DistributedDataParallel(split, device_ids=[rank])
        (2 * ddp(batch.split(3)[rank]).sin().sum()).backward()
        whole(batch).sin().sum().backward()
        for part in (lambda model: [each.grad for each in model.parameters()], nn.Module.state_dict):
            assert_close(part(split), part(whole), check_device=False, atol=1e-4, rtol=1e-4)

    with_gloo(tmp_path, body)
