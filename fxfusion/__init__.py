"""fxfusion: checked graph rewriting for PyTorch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from fxfusion import old_paths as old_paths
from fxfusion.support.garbage_collection import long_lived as _long_lived

if TYPE_CHECKING:
    from fxfusion.accelerating.accelerating import accelerate as accelerate
    from fxfusion.accelerating.accelerating import acceleration_report as acceleration_report
    from fxfusion.accelerating.explaining import explain as explain
    from fxfusion.benchmarking.measure import benchmark as benchmark
    from fxfusion.benchmarking.profiling import profile as profile
    from fxfusion.capturing.keeping import keep as keep
    from fxfusion.driver.bisecting import bisect as bisect
    from fxfusion.driver.infer_shape_util import InferShapeUtil as InferShapeUtil
    from fxfusion.driver.runner import PassRunner as PassRunner
    from fxfusion.driver.runner import optimize as optimize
    from fxfusion.editor import ModelEditor as ModelEditor
    from fxfusion.errors import CaptureError as CaptureError
    from fxfusion.errors import ConfigError as ConfigError
    from fxfusion.errors import EditError as EditError
    from fxfusion.errors import FxFusionError as FxFusionError
    from fxfusion.errors import InferShapeError as InferShapeError
    from fxfusion.errors import InputError as InputError
    from fxfusion.errors import PassError as PassError
    from fxfusion.ir.desc import TensorDesc as TensorDesc
    from fxfusion.ir.desc import same_shape as same_shape
    from fxfusion.ir.graph import Graph as Graph
    from fxfusion.ir.traits import ops as ops
    from fxfusion.ir.value import Value as Value
    from fxfusion.patterns.annotations import Const as Const
    from fxfusion.patterns.annotations import Each as Each
    from fxfusion.patterns.language import call as call
    from fxfusion.patterns.language import capture as capture
    from fxfusion.patterns.language import chain as chain
    from fxfusion.patterns.language import may_outlive as may_outlive
    from fxfusion.patterns.language import maybe as maybe
    from fxfusion.patterns.language import one_of as one_of
    from fxfusion.patterns.language import only_if as only_if
    from fxfusion.patterns.match import Match as Match
    from fxfusion.patterns.state import PatternMatcherConfig as PatternMatcherConfig
    from fxfusion.patterns.traced import pattern as pattern
    from fxfusion.pipeline.loading import load_passes as load_passes
    from fxfusion.pipeline.passes import CustomPassStage as CustomPassStage
    from fxfusion.pipeline.passes import DecomposePass as DecomposePass
    from fxfusion.pipeline.passes import FusionBasePass as FusionBasePass
    from fxfusion.pipeline.passes import PatternFusionPass as PatternFusionPass
    from fxfusion.pipeline.registry import REG_DECOMPOSE_PASS as REG_DECOMPOSE_PASS
    from fxfusion.pipeline.registry import REG_FUSION_PASS as REG_FUSION_PASS
    from fxfusion.pipeline.report import Report as Report
    from fxfusion.pipeline.target import Target as Target
    from fxfusion.pipeline.target_registry import REG_TARGET as REG_TARGET
    from fxfusion.rewriting.boundary import SubgraphBoundary as SubgraphBoundary
    from fxfusion.rewriting.session import SubgraphRewriter as SubgraphRewriter
    from fxfusion.support.reject import SKIP as SKIP
    from fxfusion.support.reject import Reject as Reject
    from fxfusion.targets.codegen.library.writing import write_library as write_library
    from fxfusion.torch_compile.inductor import inductor_pass as inductor_pass

# Names are imported on first use, so that `fxfusion --help` does not wait for torch.
_HOMES = {
    "accelerating.accelerating": ["accelerate", "acceleration_report"],
    "benchmarking.measure": ["benchmark"],
    "benchmarking.profiling": ["profile"],
    "driver.bisecting": ["bisect"],
    "accelerating.explaining": ["explain"],
    "targets.codegen.library.writing": ["write_library"],
    "torch_compile.inductor": ["inductor_pass"],
    "editor": ["ModelEditor"],
    "errors": [
        "CaptureError",
        "ConfigError",
        "EditError",
        "FxFusionError",
        "InferShapeError",
        "InputError",
        "PassError",
    ],
    "ir.graph": ["Graph"],
    "ir.traits": ["ops"],
    "ir.value": ["Value"],
    "patterns.annotations": ["Const", "Each"],
    "patterns.language": ["call", "capture", "chain", "may_outlive", "maybe", "one_of", "only_if"],
    "patterns.match": ["Match"],
    "capturing.keeping": ["keep"],
    "patterns.state": ["PatternMatcherConfig"],
    "patterns.traced": ["pattern"],
    "pipeline.loading": ["load_passes"],
    "pipeline.passes": ["CustomPassStage", "DecomposePass", "FusionBasePass", "PatternFusionPass"],
    "pipeline.registry": ["REG_DECOMPOSE_PASS", "REG_FUSION_PASS"],
    "pipeline.report": ["Report"],
    "pipeline.target": ["Target"],
    "pipeline.target_registry": ["REG_TARGET"],
    "driver.runner": ["PassRunner", "optimize"],
    "rewriting.boundary": ["SubgraphBoundary"],
    "support.reject": ["SKIP", "Reject"],
    "rewriting.session": ["SubgraphRewriter"],
    "ir.desc": ["TensorDesc", "same_shape"],
    "driver.infer_shape_util": ["InferShapeUtil"],
}
_SUBMODULES = ("dataflow", "testing")
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"fxfusion.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module 'fxfusion' has no attribute {name!r}")
    with _long_lived():
        globals()[name] = getattr(importlib.import_module(f"fxfusion.{_HOME_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
