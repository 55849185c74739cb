import faulthandler
import threading

from everyrank._core.system import stacks


def test_a_real_dump_has_the_main_thread_last_and_the_innermost_frame_first(tmp_path):
    done = threading.Event()
    other = threading.Thread(target=done.wait)
    other.start()
    with open(tmp_path / "dump", "w") as file:
        faulthandler.dump_traceback(file)
    done.set()
    other.join()
    threads = stacks.parse((tmp_path / "dump").read_text())
    assert list(threads)[-1] == threading.main_thread().ident
    assert threads[other.ident][-1].function == "_bootstrap"
    assert threads[threading.get_ident()][0][:2] == (__file__, 12)


def test_a_thread_without_frames_and_a_line_that_is_unknown():
    dump = "Thread 0x1f [worker] (most recent call first):\n  <no Python frame>\n\nCurrent thread 0x2a:\n"
    dump += '  File "a b.py", line ??? in f\n  File "c.py", line 7 in g\n'
    assert stacks.parse(dump) == {31: [], 42: [("a b.py", 0, "f"), ("c.py", 7, "g")]}
