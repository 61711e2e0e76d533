"""``target="onnxruntime"``. Its packages are optional and slow to import, so that waits until they are needed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx, nn

from fxfusion import REG_TARGET, Target, TensorDesc, Value
from fxfusion.targets.onnxruntime import forms
from fxfusion.targets.onnxruntime.version import check_version


@REG_TARGET("onnxruntime")
class OnnxRuntime(Target):
    passes = ["builtin.SelfAttention", "builtin.LinearsAsConvs"]
    packages = ["onnxruntime", "onnx"]
    batches_pairs = False  # apart, their weights are packed
    has_own_threads = True
    guarded = False

    def __init__(self) -> None:
        check_version()

    def supports(self, node: Value) -> Any:
        return forms.supports(node)

    def compile(self, region: fx.GraphModule, inputs: Sequence[TensorDesc]) -> nn.Module:
        from fxfusion.targets.onnxruntime.gates import find_gates
        from fxfusion.targets.onnxruntime.region import OnnxRuntimeRegion
        from fxfusion.targets.onnxruntime.translation import to_onnx

        model = to_onnx(region)
        gates, serialised = find_gates(model.graph), model.SerializeToString()
        del model  # it holds a copy of the weights, and the session is about to make more
        return OnnxRuntimeRegion(serialised, region.meta["alone"], gates)
