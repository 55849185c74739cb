import importlib
import inspect
import sys

from everyrank._core.system import patching


def test_undo_restores_a_staticmethod_and_leaves_an_inherited_attribute_inherited():
    class Base:
        value = staticmethod(lambda: 1)

    class Child(Base): ...

    before = vars(Base)["value"]
    undos = [patching.replace(Child, "value", 3), patching.replace(Base, "value", 2)]
    assert (Base.value, Child.value) == (2, 3)
    for undo in undos:
        undo()
    assert vars(Base)["value"] is before
    assert "value" not in vars(Child)


def test_a_wrapper_keeps_the_signature():
    class Owner:
        def double(self, number):
            return 2 * number

    undo = patching.wrap(Owner, "double", lambda original: lambda *arguments: original(*arguments) + 1)
    assert Owner().double(2) == 5
    assert list(inspect.signature(Owner.double).parameters) == ["self", "number"]
    undo()
    assert Owner().double(2) == 4


def test_each_action_runs_once_after_the_import(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("seen = []")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    for word in ("first", "second"):
        patching.when_imported("imported_late", lambda module, word=word: module.seen.append(word))
    module = importlib.import_module("imported_late")
    patching.when_imported("imported_late", lambda module: module.seen.append("at once"))
    del sys.modules["imported_late"]
    assert module.seen == ["first", "second", "at once"]
    assert type(module.__loader__).__name__ == "SourceFileLoader"
