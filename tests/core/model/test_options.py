"""The table of options, and that every interface follows it."""

import dataclasses
import json
import math

import pytest

import everyrank
from everyrank._core.model.options import OPTIONS, At, default_of, options_at
from everyrank._core.model.spec import WorldSpec
from everyrank._core.model.virtual_hardware import HARDWARE_OPTIONS, VirtualHardware
from everyrank._front.cli.arguments import Parser
from everyrank._front.cli.main import main

SCRIPT = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.Linear(2, 2)
torch.nn.init.ones_(model.weight), torch.nn.init.zeros_(model.bias)
ddp = torch.nn.parallel.DistributedDataParallel(model)
ddp(torch.ones(2, 2)).mean().backward()
torch.optim.SGD(model.parameters(), lr=0.1).step()
dist.destroy_process_group()
"""


def test_each_keyword_has_a_field_to_fill():
    fields = {field.name for field in dataclasses.fields(WorldSpec)} | set(HARDWARE_OPTIONS)
    assert {option.name for option in options_at(At.MARKER | At.CALL | At.COMMANDS)} <= {
        *fields,
        "shared_gpus",
    }


@pytest.mark.parametrize("place", [At.RUN, At.EXEC, At.COMPARE], ids=str)
def test_the_commands_agree(place, tmp_path):
    parser = Parser(place, "")
    line = "--ignore advice --ignore deadlock --timeout 9 --virtual-gpus 2 --virtual-gpu-memory 1KiB --trace"
    choices = parser.choices(parser.parse_args([*line.split(), str(tmp_path)]))
    assert choices.pop("device", ("auto",)) == ("auto",)
    assert choices == {
        "ignore": ("advice", "deadlock"),
        "timeout": 9.0,
        "virtual_gpus": 2,
        "virtual_gpu_memory": 1024,
        "trace": tmp_path,
    }


def test_each_interface_keeps_its_own_time_limit():
    places = At.MARKER, At.RUN, At.EXEC, At.COMPARE, At.CONFORM, At.DOCTOR
    assert [default_of("timeout", place) for place in places] == [300, math.inf, math.inf, math.inf, 20, 120]


@pytest.mark.parametrize("command", ["run", "exec", "compare"])
@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--timeout", "0"], "--timeout must be a positive number"),
        (["--check", "stict"], "Did you mean 'strict'?"),
        (["--virtual-gpus", "65"], "--virtual-gpus must be a whole number from 1 to 64"),
        (["--trace", __file__], "is a file"),
    ],
)
def test_a_bad_value_is_refused_alike(command, flags, phrase, capsys):
    assert main([command, *flags, __file__]) == 2
    assert phrase in capsys.readouterr().err


def test_a_command_and_a_call_write_traces(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    assert main(["run", "--trace", str(tmp_path / "command"), str(script)]) == 0
    everyrank.run_script(script, 2, trace=tmp_path / "call")
    for folder in ("command", "call"):
        [trace] = (tmp_path / folder).iterdir()
        assert "all_reduce" in {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}


def test_hardware_passes_through_the_environment_and_a_choice_wins():
    environment = VirtualHardware(3, 4096).variables()
    assert VirtualHardware.inherited(environment) == VirtualHardware(3, 4096)
    assert VirtualHardware.chosen({"virtual_gpus": 2}, environment) == VirtualHardware(2, 4096)
    assert VirtualHardware.chosen({"virtual_gpu_memory": 1}, {}) is None


@pytest.mark.parametrize("option", OPTIONS.values(), ids=OPTIONS)
def test_a_default_passes_its_own_check(option):
    for default in (option.default, *option.other_defaults.values()):
        if default is not None:
            option.kind.check(option.name, [default] if option.kind.written is list else default)
