"""Pickles name the module of each class, so those that saved files name still import under their old names."""

from __future__ import annotations

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Under fxfusion: each old module, and where its classes are now. A folder that is gone maps to None.
MOVED: dict[str, str | None] = {
    "engines": None,
    "engines.inductor": "targets.inductor.region",
    "engines.onnx_runtime": "targets.onnxruntime.region",
    "front": None,
    "front.explaining": "driver.explaining",
    "front.runner": "driver.runner",
    "targets.codegen.compiler": "targets.codegen.runtime.compiler",
    "targets.codegen.precision.prequantized": "targets.codegen.precision.torchao_models",
    "targets.codegen.region": "targets.codegen.runtime.region",
}


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        if package != "fxfusion" or old not in MOVED:
            return None
        return ModuleSpec(name, self, is_package=MOVED[old] is None)

    def exec_module(self, module: ModuleType) -> None:
        if new := MOVED[module.__name__.partition(".")[2]]:
            sys.modules[module.__name__] = importlib.import_module(f"fxfusion.{new}")


sys.meta_path.append(_OldPaths())
