import pytest

from everyrank._core.model.errors import UsageError
from everyrank._tools.ci.config import RunnerConfig, load, parse

RUNNER = "[[tool.everyrank.ci.runners]]\n"


def test_no_table_means_one_cpu_runner(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[project]\nname = 'a'\n")
    (tmp_path / "deep").mkdir()
    config = load(tmp_path / "deep")
    assert (config.root, config.runners) == (tmp_path, (RunnerConfig(name="cpu", device="cpu"),))


def test_runners_inherit_the_table_and_merge_its_environment():
    config = parse(f"""
        [tool.everyrank.ci]
        setup = "make"
        env = {{ A = "1", B = "2" }}
        {RUNNER} label = ["self-hosted", "A100 x4"]
        device = "cuda"
        devices = 4
        env = {{ B = 3 }}
        {RUNNER} setup = []
    """)
    gpu, cpu = config.runners
    assert (gpu.name, gpu.setup, gpu.env) == ("self-hosted-A100-x4", ("make",), {"A": "1", "B": "3"})
    assert (cpu.setup, config.by_cost) == ((), [cpu, gpu])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RUNNER + "shard = 2", "Did you mean 'shards'"),
        (RUNNER + "shards = 0", "`shards` must be a whole number from 1 to 256, not 0"),
        (RUNNER + "shards = true", "`shards` must be"),
        (RUNNER + "shards = 2\nminutes = 5", "both `shards` and `minutes`"),
        (RUNNER + "minutes = nan", "a number above 0"),
        (RUNNER + "python = 3.10", "a version in quotes"),
        (RUNNER + "always = 'no'", "true or false"),
        (RUNNER + "device = 'cuda'\nlabel = 'a'", "how many cuda devices"),
        (RUNNER + "device = 'cuda'\ndevices = 2", "needs the `label`"),
        (RUNNER + "device = 'auto'", "a type of device"),
        (RUNNER + "label = []", "`label` must be"),
        (RUNNER + "name = '$(x)'", "`name` must be"),
        (RUNNER + "env = { 'A B' = 'c' }", "`env` must be"),
        (RUNNER + RUNNER, "Two runners are called 'cpu'"),
        ("[tool.everyrank.ci.runners]\nlabel = 'a'", r"\[\[tool.everyrank.ci.runners\]\]"),
        ("[tool.everyrank.ci]\nrunners = []", "one or more"),
        ("[tool.everyrank.ci]\nargs = '-m slow'", "a list of strings"),
        ("[tool.everyrank.ci]\nbranch = 'a;b'", "`branch` must be"),
        ("[tool.everyrank.ci]\ndirectory = '../a'", "`directory` must be"),
        ("[tool.everyrank.CI]", "'CI' must be spelt 'ci'"),
        ("[tool.everyrank]\nci = 3", "'ci' must be a table"),
        ("[tool.everyrank.ci", "not valid TOML"),
    ],
)
def test_a_mistake_names_the_file_and_the_fix(tmp_path, text, message):
    (tmp_path / "pyproject.toml").write_text(text)
    with pytest.raises(UsageError, match=f"pyproject.toml: .*{message}"):
        load(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, encoding):
    (tmp_path / "pyproject.toml").write_text(RUNNER + "label = 'büro'\n", encoding, newline="\r\n")
    (runner,) = load(tmp_path).runners
    assert (runner.label, runner.name) == (("büro",), "buro")
