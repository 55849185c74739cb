"""A rank that dies in a subprocess is never a silent pass, unless the test expects that or causes it."""


def test_strict_fails_those_that_overlook_it_and_no_other(project):
    run = project.pytest("--ranks-fast-spawn", "--ranks-check=strict", "test_deaths.py")
    overlooked = {
        "test_overlooked_in_a_shell[raise]": ["Rank 1 exited with code 1, and the test passed"],
        "test_overlooked_in_a_shell[crash]": ["Rank 1 was killed by SIGSEGV", "in string_at"],
        "test_overlooked_in_a_shell[kill]": ["Rank 1 was killed by SIGKILL"],
        "test_overlooked_popen": ["Rank 1 exited with code 1"],
        "test_overlooked_in_a_pipe": ["Rank 1 exited with code 1"],
    }
    assert len(run.cases) == 11
    for name in run.cases:
        run.expect(name, "failed" if name in overlooked else "passed", *overlooked.get(name, ()))
