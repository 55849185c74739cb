"""Imports libraries that test_likeness.py installs. Every test here passes without the flag too."""

import multiprocessing
import os

import pytest

import plain  # isort: skip
import reads  # isort: skip
import draws  # isort: skip
import slow_to_import  # noqa: F401  # isort: skip

seen = []


def report(queue):
    queue.put((os.getpid() == plain.IMPORTER, reads.COLOUR, draws.NUMBER))


@pytest.mark.parametrize("colour", ["red", "red", "red", "blue", "green", "black"])
def test_libraries(colour, monkeypatch, record_property):
    monkeypatch.setenv("COLOUR", colour)
    spawn = multiprocessing.get_context("spawn")
    queue = spawn.SimpleQueue()
    process = spawn.Process(target=report, args=(queue,))
    process.start()
    process.join()
    imported_itself, read, drawn = queue.get()
    record_property("preloaded", not imported_itself)
    assert read == colour
    assert drawn not in seen
    seen.append(drawn)
