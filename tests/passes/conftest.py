from pathlib import Path

import pytest

import fxfusion


@pytest.fixture
def folder():
    return Path(__file__).parents[2] / "passes"


@pytest.fixture(autouse=True)
def loaded(isolated_registry, folder):
    return fxfusion.load_passes(folder)
