"""What it takes to load the plugin."""

from support.project import Project

TESTS = """
    import everyrank._core.model.names

    def test_only_the_users_asserts_are_rewritten():
        assert "@py_builtins" in globals()
        assert "@py_builtins" not in vars(everyrank._core.model.names)
"""


def test_pytest_does_not_compile_the_package_again(tmp_path):
    Project(tmp_path, test_it=TESTS).pytest().expect_all_passed(1)


def test_a_program_may_import_the_package_before_it_starts_pytest(tmp_path):
    program = "import everyrank, pytest; raise SystemExit(pytest.main(['-p', 'everyrank', '-W', 'error']))"
    run = Project(tmp_path, test_it=TESTS).python("-c", program)
    assert run.code == 0 and "1 passed" in run.output, run.output
