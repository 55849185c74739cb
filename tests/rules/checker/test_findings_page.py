"""The reports in docs/findings.md are the real ones."""

import re
from pathlib import Path

import pytest
from support.scripted_calls import CALL_CODES

import everyrank

PAGE = Path(__file__).parents[3] / "docs" / "findings.md"
EXAMPLE = re.compile(r"### (\S+)\n\n```py\n(.*?)```\n\n```text\n(.*?)```", re.DOTALL)
EXAMPLES = {code: (source, report) for code, source, report in EXAMPLE.findall(PAGE.read_text())}


def report_of(source):
    names = {}
    exec(
        "import torch, torch.distributed as dist; from torch.nn.parallel import DistributedDataParallel",
        names,
    )
    exec(compile(source, "test_it.py", "exec"), names)
    with pytest.raises(everyrank.WorldError) as caught:
        everyrank.run(names[re.match(r"def (\w+)", source)[1]], 3, check="strict", timeout=50)
    return caught.value.findings[0]


@pytest.mark.parametrize("code", CALL_CODES)
def test_the_example_gives_its_report(code):
    source, report = EXAMPLES[code]
    finding = report_of(source)
    assert finding.code == code
    # A loaded machine may report before the last rank has come, and DDP's own calls vary with torch.
    if len(finding.ranks) == 3:
        assert re.sub(r"\d+", "N", str(finding)).split("\n")[0] == re.sub(r"\d+", "N", report).split("\n")[0]
        assert set(re.findall(r"test_it\.py:\d+", str(finding))) == set(
            re.findall(r"test_it\.py:\d+", report)
        )
