"""A rank outside a mesh's group takes a short cut, which must change nothing that it can see."""

import re

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import everyrank


def test_groups_have_the_names_that_they_have_in_processes():
    def names(world):
        groups = [*init_device_mesh("cpu", (2, 2)).get_all_groups(), dist.new_group()]
        return [(group.group_name, dist.get_process_group_ranks(group)) for group in groups]

    assert everyrank.run(names, 4, engine="thread") == everyrank.run(names, 4, engine="fork")


def test_ranks_that_make_different_meshes_are_found():
    def body(world):
        init_device_mesh("cpu", (2, 3) if world.rank == 5 else (3, 2))

    with pytest.raises(everyrank.WorldError, match="group-mismatch"):
        everyrank.run(body, 6, engine="thread")


def test_a_finding_cites_the_mesh_that_differs_and_not_the_one_before():
    def body(world):
        init_device_mesh("cpu", (3, 2))
        init_device_mesh("cpu", (2, 3) if world.rank == 5 else (3, 2))

    with pytest.raises(everyrank.WorldError, match="group-mismatch") as caught:
        everyrank.run(body, 6, engine="thread")
    lines = set(re.findall(r"test_meshes\.py:(\d+) in body", str(caught.value.findings[0])))
    assert lines == {str(body.__code__.co_firstlineno + 2)}
