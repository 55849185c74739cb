import mmap
import os
import resource
import socket
import sys

import pytest

from everyrank._core.system import written_pages

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]

PAGES = 2000
WRITTEN = range(0, PAGES * mmap.PAGESIZE, 2 * mmap.PAGESIZE)


def in_a_fork(action):
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.write(writer, repr(action()).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as answer:
        os.waitpid(pid, 0)
        return eval(answer.read())


@pytest.mark.parametrize("has_job", [False, True])
def test_a_fork_copies_what_the_sample_wrote_until_its_job_comes(has_job):
    memory = mmap.mmap(-1, PAGES * mmap.PAGESIZE, mmap.MAP_PRIVATE)
    try:
        memory.madvise(23)
    except OSError:
        pytest.skip("needs Linux 5.14")
    memory[:] = b"s" * len(memory)
    pages = written_pages.WrittenPages()

    def faults_of_writing():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for at in WRITTEN:
            memory[at] = 0
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    def sample():
        pages.take_as_sample()
        faults_of_writing()
        written_pages.record()

    def later():
        ours, theirs = socket.socketpair()
        if has_job:
            theirs.send(b"job")
        pages.copy_until_readable(ours.fileno())
        return memory[:] == b"s" * len(memory), faults_of_writing()

    in_a_fork(sample)
    unchanged, faults = in_a_fork(later)
    assert unchanged
    assert faults >= len(WRITTEN) if has_job else faults < len(WRITTEN) / 10
