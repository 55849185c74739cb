"""Libraries that tests import in their bodies come from the fork server, unless that would change a test."""

import mmap
import sys

import psutil
import pytest
from support.project import Project

from everyrank._core.system import import_log, oscalls

SLOW = """
import os, time
IMPORTED_BY = os.getpid()
began = time.thread_time()
while time.thread_time() - began < 0.25:
    pass
"""
LIBRARIES = {
    "plain": """FLAVOUR = os.environ.get('FLAVOUR')
os.environ['SET_ON_IMPORT'] = 'yes'
os.getenv('SET_ON_IMPORT')
import copier""",
    "reads_rank": "RANK = os.environ.get('RANK')",
    "joined": "import torch.distributed as dist\nJOINED = dist.is_initialized()",
    "draws": "import random\nrandom.random()",
    "threaded": "import threading\nthreading.Thread(target=time.sleep, args=[600], daemon=True).start()",
}
# It is begun a second time, and must then have a new folder.
SETS = "(tmp_path / 'made').mkdir(); monkeypatch.setenv('FLAVOUR', 'sour')"
AS_CYTHON = "import sys; sys.modules.setdefault('runtime', type(sys)('runtime'))"
HEAD = "import os, pytest\npytestmark = pytest.mark.ranks(1)\n"
LOOKS = """import sys, torch
def test_looks():
    assert 'plain' not in sys.modules and 'SET_ON_IMPORT' not in os.environ
    assert not hasattr(torch.distributed, 'checkpoint')
"""


def imports(module, preloaded, *, name="it", more="pass"):
    """A test for each item of `preloaded`, which says whether that test finds the module imported."""
    return f"""
@pytest.mark.parametrize("preloaded", {preloaded})
def test_{name}(preloaded, monkeypatch, tmp_path):
    {more}
    import {module} as module
    assert (module.IMPORTED_BY != os.getpid()) is preloaded
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preloading")
    (folder / "site-packages").mkdir()
    for name, text in LIBRARIES.items():
        (folder / "site-packages" / f"{name}.py").write_text(SLOW + text)
    (folder / "site-packages" / "copier.py").write_text("import os\nCOPY = dict(os.environ)")
    (folder / "site-packages" / "salted.py").write_text(SLOW + "os.getenv('SALT')")
    (folder / "site-packages" / "sound.py").write_text(SLOW)
    (folder / "site-packages" / "outer.py").write_text(
        "import reads_rank, sound\nIMPORTED_BY = sound.IMPORTED_BY"
    )
    (folder / "site-packages" / "tabled.py").write_text(SLOW + "import torch\nTABLE = torch.zeros(1)")
    (folder / "site-packages" / "compiled.py").write_text(SLOW + AS_CYTHON)
    (folder / "site-packages" / "vendor").mkdir()
    (folder / "site-packages" / "vendor" / "test_utils.py").touch()
    (folder / "site-packages" / "vendors.py").write_text(
        SLOW + "import sys\nsys.path.append(os.path.dirname(__file__) + '/vendor')\nimport test_utils"
    )
    checks = (
        "    assert os.environ['SET_ON_IMPORT'] == 'yes' and module.FLAVOUR == os.environ.get('FLAVOUR')\n"
    )
    project = Project(
        folder,
        own=SLOW,
        helper="import os\ndef sweeten(): os.environ['FLAVOUR'] = 'sweet'",
        test_a=HEAD + imports("plain", [False, True]) + checks.replace("'FLAVOUR'", "'FLA' + 'VOUR'"),
        test_b_another_file=HEAD + imports("plain", [True], name="other"),
        test_c_sets=HEAD + imports("plain", [False, False], name="sets", more=SETS) + checks,
        test_d_marker=HEAD
        + "pytestmark = pytest.mark.ranks(1, env={'FLA' + 'VOUR': 'sour'})"
        + imports("plain", [False], name="marker"),
        test_d_prefix=HEAD
        + imports("plain", [False], name="prefix", more="monkeypatch.setenv('COPIER_X', '1')"),
        test_e_looks=HEAD + LOOKS,
        test_f_helper=HEAD + "import helper\ndef test_helper(): helper.sweeten()",
        test_i_what_a_refused_library_needs=HEAD + imports("outer", [False, True], name="outer"),
        test_j_dtype=HEAD
        + "import torch"
        + imports("tabled", [False, True], name="tabled")
        + imports("tabled", [False], name="wide", more="torch.set_default_dtype(torch.float64)")
        + "    assert module.TABLE.dtype == torch.float64",
        test_k_compiled=HEAD
        + imports("compiled", [False], name="compiled")
        + imports("compiled", [True], name="after_another", more=AS_CYTHON),
        test_l_vendors=HEAD + imports("vendors", [False, True], name="vendors"),
        test_m_unset_again=HEAD
        + "@pytest.mark.ranks(1, env={'SALT': '1'})"
        + imports("salted", [False, True], name="salted")
        + imports("salted", [False], name="unsalted"),
        test_g_own=HEAD + imports("own", [False, False], name="own"),
        **{
            f"test_h_{name}": HEAD + imports(name, [False, False], name=name)
            for name in LIBRARIES.keys() - {"plain"}
        },
    )
    project.configure("pythonpath = site-packages")
    run = project.pytest()
    assert not project.survivors()
    return run


def test_each_test_gets_what_it_would_have_imported_itself(run):
    run.expect_all_passed(31)


def test_a_library_that_read_a_variable_is_kept_from_tests_that_lack_it(run):
    assert "test_m_unset_again.py was begun again" not in run.output


@pytest.mark.parametrize(
    "line",
    [
        "preloaded plain, which had taken a test 0.",
        "ranks import reads_rank themselves, because RANK changed, which reads_rank reads as it is imported.",
        "ranks import draws themselves, because draws uses a random generator",
        "ranks import threaded themselves, because an import started the thread",
        "`ranks_preload = own` would save about 0.",
        "ranks import joined themselves, because joined looks at the process group",
        "test_c_sets.py was begun again on the spawn engine, because FLAVOUR changed, which plain reads",
    ],
)
def test_the_user_is_told(run, line):
    assert line in run.output, run.output


def test_a_late_part_of_a_library_is_not_called_the_library(tmp_path):
    package = tmp_path / "site-packages" / "parted"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "late.py").write_text(SLOW)
    project = Project(tmp_path, test_it="import parted\n" + HEAD + imports("parted.late", [False, True]))
    project.configure("pythonpath = site-packages")
    run = project.pytest()
    run.expect_all_passed(2)
    assert "preloaded more of parted, which" in run.output, run.output


def test_what_a_library_has_vendored_cannot_be_imported_without_it(tmp_path):
    """fsspec tries `backports`, which setuptools vendors. A run that began again would find its own files."""
    vendor = tmp_path / "site-packages" / "vendor"
    (vendor / "lent").mkdir(parents=True)
    (vendor / "lent" / "__init__.py").touch()
    (vendor / "lent" / "part.py").touch()
    (vendor.parent / "vendors.py").write_text(
        SLOW + f"import sys\nsys.path.append({str(vendor)!r})\nimport lent.part"
    )
    without = """
def test_without():
    with pytest.raises(ModuleNotFoundError):
        import lent.part
    import vendors, lent.part
    assert vendors.lent is lent and vendors.IMPORTED_BY != os.getpid()
"""
    project = Project(tmp_path, test_it=HEAD + imports("vendors", [False, True]) + without)
    project.configure("pythonpath = site-packages")
    run = project.pytest()
    run.expect_all_passed(3)
    assert "begun again" not in run.output


def test_a_restart_that_cannot_be_forked_gets_its_folder_as_the_stop_left_it(tmp_path):
    resumes = """
import builtins, torch, everyrank
from everyrank._core.system import hidden_modules

def train(world, folder):
    torch.manual_seed(0)
    model, done = torch.nn.Linear(2, 1), 0
    if (folder / "last.pt").exists():
        done, weights = torch.load(folder / "last.pt")
        model.load_state_dict(weights)
        (folder / "restarted").mkdir()
        plain = builtins.__import__
        builtins.__import__ = lambda *arguments, **keywords: plain(*arguments, **keywords)
        __import__(next(filter(hidden_modules.holds, hidden_modules.bundles), "os"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(done, 4):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.save((step + 1, model.state_dict()), folder / "last.pt")

def test_resumes():
    everyrank.assert_resumes(train, 1)
"""
    run = Project(tmp_path, test_it=resumes).pytest()
    run.expect_all_passed(1)
    assert "begun again on the spawn engine, because the program has replaced __import__" in run.output


def test_the_log_tells_libraries_from_the_users_modules(tmp_path, monkeypatch):
    (tmp_path / "site-packages" / "logged_library").mkdir(parents=True)
    (tmp_path / "site-packages" / "logged_library" / "__init__.py").touch()
    (tmp_path / "site-packages" / "logged_library" / "part.py").touch()
    (tmp_path / "logged_outer.py").write_text("import logged_inner")
    (tmp_path / "logged_inner.py").write_text(SLOW + "import logged_library.part")
    for folder in (tmp_path, tmp_path / "site-packages"):
        monkeypatch.syspath_prepend(folder)
    logs = []
    with import_log.recording(logs.append):
        import logged_outer  # noqa: F401
    for name in [name for name in sys.modules if name.startswith("logged_")]:
        del sys.modules[name]
    [log] = logs
    assert [step.name for step in log.steps] == ["logged_library", "logged_library.part"]
    assert list(log.own_seconds) == ["logged_outer"] and log.own_seconds["logged_outer"] >= 0.25
    assert import_log.preload_hint([log.own_seconds]) == ""
    assert "ranks_preload = logged_outer" in import_log.preload_hint([log.own_seconds] * 2)


@pytest.mark.skipif(not oscalls.LINUX, reason="only Linux forks")
def test_huge_pages_keep_the_data_and_do_not_fill_sparse_regions():
    with mmap.mmap(-1, 1 << 29, flags=mmap.MAP_PRIVATE) as sparse:
        sparse[:: 1 << 21] = b"x" * 256
        before = psutil.Process().memory_info().rss
        oscalls.use_huge_pages()
        grown = psutil.Process().memory_info().rss - before
        assert sparse[:: 1 << 21] == b"x" * 256 and grown < 1 << 28
