import contextlib
import gc
import importlib
import sys
import weakref

import pytest

from relight.util.entrypoints import EntryPoint
from relight.util.import_hooks import import_without_gc


@pytest.mark.parametrize("collecting", [True, False])
@pytest.mark.parametrize("ending", ["", "raise ImportError"])
def test_a_hastened_import_leaves_the_collector_as_it_found_it(collecting, ending, tmp_path, monkeypatch, capsys):
    (tmp_path / "slow_module.py").write_text(f"import gc\nprint(gc.isenabled())\n{ending}")
    monkeypatch.syspath_prepend(tmp_path)
    finders = list(sys.meta_path)
    import_without_gc("slow_module")
    (gc.enable if collecting else gc.disable)()
    try:
        with contextlib.suppress(ImportError):
            importlib.import_module("slow_module")
        assert (capsys.readouterr().out, gc.isenabled(), sys.meta_path) == ("False\n", collecting, finders)
    finally:
        gc.enable()
        sys.modules.pop("slow_module", None)


def test_a_hastened_import_frees_what_the_script_has_dropped(tmp_path, monkeypatch):
    class Model:
        def __init__(self):
            self.itself = self

    (tmp_path / "slow_module.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    model = Model()
    dropped = weakref.ref(model)
    gc.collect()  # Into the oldest generation.
    del model
    import_without_gc("slow_module")
    importlib.import_module("slow_module")
    del sys.modules["slow_module"]
    assert dropped() is None


@pytest.mark.parametrize("entry_point", EntryPoint)
def test_each_entry_point_has_a_main(entry_point):
    assert callable(importlib.import_module(entry_point.value).main)


def test_protection_starts_without_importing_torch(project):
    """A script may set variables that torch reads as it is imported, so relight must not import it first."""
    result = project.relight("run", project.write("import sys; print('torch' in sys.modules)"))
    assert result.stdout == "False\n", result.stderr
