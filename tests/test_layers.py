"""What import-linter cannot see: names that are imported from the package itself, and paths that have moved."""

import ast
import importlib
import tomllib
from pathlib import Path

import pytest

import fxfusion
from fxfusion import old_paths

ROOT = Path(__file__).parent.parent
CONTRACT, _ = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
LAYERS = CONTRACT["layers"]


@pytest.mark.parametrize("folder", LAYERS)
def test_a_folder_takes_no_public_name_from_a_folder_above_it(folder):
    names = {
        alias.name
        for file in (ROOT / "fxfusion" / folder).rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module == "fxfusion"
        for alias in node.names
    }
    homes = {fxfusion._HOME_OF.get(name, name).partition(".")[0] for name in names}
    assert homes <= set(LAYERS[LAYERS.index(folder) :])


@pytest.mark.parametrize(("old", "new"), [(old, new) for old, new in old_paths.MOVED.items() if new])
def test_a_module_that_moved_imports_under_its_old_name(old, new):
    assert importlib.import_module(f"fxfusion.{old}") is importlib.import_module(f"fxfusion.{new}")
