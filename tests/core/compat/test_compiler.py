"""What holds for any test that calls `torch.compile`, and what we assume of torch's compiler."""

import os
import shlex
import subprocess
import sys

import psutil
import pytest
import torch
from support.project import wait_for

import everyrank
from everyrank._core.compat import torch_compiler
from everyrank._core.system import hidden_modules


@pytest.mark.ranks(1)
def test_a_build_that_is_cut_short_leaves_no_library(tmp_path):
    from torch._inductor import cpp_builder

    (tmp_path / "kernel.cpp").write_text("int answer() { return 42; }")
    options = cpp_builder.CppOptions()
    builder = cpp_builder.CppBuilder("kernel", [str(tmp_path / "kernel.cpp")], options, str(tmp_path))
    command, library = builder.get_command_line(), builder.get_target_file_path()
    dying = "import sys; open(sys.argv[sys.argv.index('-o') + 1], 'w').write('half'); sys.exit(1)"
    builder.get_command_line = lambda: shlex.join([sys.executable, "-c", dying, *shlex.split(command)])
    with pytest.raises(torch._inductor.exc.CppCompileError):
        builder.build()
    assert not os.path.exists(library)

    del builder.get_command_line
    builder.build()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kernel.cpp", os.path.basename(library)]


def test_builds_are_atomic_when_inductor_is_imported_later(tmp_path):
    package = tmp_path / "torch" / "_inductor"
    package.mkdir(parents=True)
    for folder in (package, package.parent):
        (folder / "__init__.py").touch()
    (package / "cpp_builder.py").write_text("def run_compile_cmd(cmd_line, cwd): ...")
    code = (
        "from everyrank._core.compat import torch_compiler; torch_compiler.install(); "
        "from torch._inductor import cpp_builder; assert cpp_builder.run_compile_cmd.__wrapped__"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, timeout=60)


@pytest.mark.ranks(1)
def test_pytests_log_capture_does_not_turn_on_the_compilers_trace(caplog):
    torch.compile(doubled, backend="eager")(torch.ones(2))
    assert [record for record in caplog.records if record.name == "torch.__trace"] == []


def doubled(x):
    return x * 2


GRAPHS = []


def counting(graph, inputs):
    GRAPHS.append(graph)
    return graph


def compile_and_leave_a_mess(world):
    dynamo, inductor = torch._dynamo, torch._inductor.config
    found = dynamo.config.suppress_errors, inductor.cpp.simdlen, torch_compiler.graph_count()
    before = len(GRAPHS)
    torch.compile(doubled, backend=counting)(torch.ones(2))
    dynamo.config.suppress_errors, inductor.cpp.simdlen = True, 1
    return os.getpid(), found, len(GRAPHS) - before


def test_a_pooled_rank_forgets_compiled_code_and_options():
    first, second = (everyrank.run(compile_and_leave_a_mess, 1, engine="pool")[0] for _ in range(2))
    assert first == second
    assert second[1:] == ((False, None, 0), 1)


def test_compile_workers_end_with_a_rank_that_dies(tmp_path):
    def start_workers_and_die(world):
        from torch._inductor.compile_worker.subproc_pool import SubprocPool

        worker = psutil.Process(SubprocPool(1).process.pid)
        # So that it cannot notice by itself that its parent has gone.
        worker.suspend()
        (tmp_path / "pid").write_text(str(worker.pid))
        os._exit(3)

    with pytest.raises(everyrank.RankCrashedError, match="exited with code 3"):
        everyrank.run(start_workers_and_die, 1)
    assert wait_for(lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())), seconds=30)


def test_which_files_look_as_if_they_compile(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "torch._inductor.compile_fx", raising=False)
    for name, text in {
        "yes": "@torch.compile\n",
        "no": "re.compile('x'); torch.compiler.is_compiling()",
    }.items():
        (tmp_path / name).write_text(text)
    assert torch_compiler.wanted([str(tmp_path / name) for name in ("gone", "no", "yes")])
    assert not torch_compiler.wanted([str(tmp_path / name) for name in ("gone", "no")])


@pytest.mark.ranks(1)
def test_the_fork_server_has_done_the_first_compiles_work():
    assert all(map(hidden_modules.peek, torch_compiler._FIRST_COMPILE_IMPORTS))
    assert hidden_modules.peek("torch._inductor.cpu_vec_isa").valid_vec_isa_list.cache_info().currsize == 1


def test_a_step_of_warming_that_fails_is_left_to_the_rank(monkeypatch):
    tried = []
    monkeypatch.setattr(torch_compiler, "install", lambda: None)
    monkeypatch.setattr(torch_compiler, "import_module", lambda name: tried.append(name) or 1 / 0)
    torch_compiler.warm()
    assert tried[-1] == "torch._inductor.cpu_vec_isa"
