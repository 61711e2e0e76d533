import gc
import os
from pathlib import Path

import pytest
import torch

from fxfusion.driver import runner  # noqa: F401 (it registers the built-in passes)
from fxfusion.pipeline import loading, registry, target_registry

# Several workers with several threads each would spend their time waiting for one another.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Compiled kernels stay out of the user's own cache, and are shared by workers and by runs.
os.environ.setdefault("FXFUSION_CACHE_DIR", str(Path(__file__).parent.parent / "build" / "kernels"))
BUILTIN_TARGETS = target_registry.registered_targets()


def pytest_collection_finish():
    """Every trace pays for each subclass of Module, dead ones too. With the imports frozen, those go sooner."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    """Each test starts with the built-in passes and targets. A class from elsewhere still works in passes=[...]."""
    builtin = {name: info for name, info in registry.registered_passes().items() if info.builtin}
    monkeypatch.setattr(registry, "_passes", builtin)
    monkeypatch.setattr(target_registry, "_targets", dict(BUILTIN_TARGETS))
    monkeypatch.setattr(loading, "_loaded", {})
    monkeypatch.delenv(loading.PATH_VARIABLE, raising=False)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def fresh_dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()
