import contextlib
import gc
import importlib
import sys
import weakref

import pytest

from relight.trainer.imports import hasten_import


@pytest.mark.parametrize("collecting", [True, False])
@pytest.mark.parametrize("ending", ["", "raise ImportError"])
def test_a_hastened_import_leaves_the_collector_as_it_found_it(collecting, ending, tmp_path, monkeypatch, capsys):
    (tmp_path / "slow_module.py").write_text(f"import gc\nprint(gc.isenabled())\n{ending}")
    monkeypatch.syspath_prepend(tmp_path)
    finders = list(sys.meta_path)
    hasten_import("slow_module")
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
    hasten_import("slow_module")
    importlib.import_module("slow_module")
    del sys.modules["slow_module"]
    assert dropped() is None
