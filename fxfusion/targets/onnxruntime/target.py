"""``target="onnxruntime"``. Its packages are optional and slow to import, so that waits until they are needed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import fx, nn
from torch._decomp import decomposition_table

from fxfusion import REG_TARGET, Reject, Target, TensorDesc, Value
from fxfusion.ir.literals import leaves
from fxfusion.shapes.symbols import example_value

# Its CPU kernels for the other floating-point types are few.
_DTYPES = frozenset({torch.float32, torch.int64, torch.int32, torch.bool})


@REG_TARGET("onnxruntime")
class OnnxRuntime(Target):
    passes = ["builtin.SelfAttention", "builtin.LinearsAsConvs"]
    packages = ["onnxruntime", "onnx", "onnxscript"]
    batches_pairs = False  # apart, their weights are packed
    has_own_threads = True
    guarded = False

    @cached_property
    def _exportable(self) -> Any:
        from fxfusion.targets.onnxruntime.region import exporter_registry

        return exporter_registry()

    def supports(self, node: Value) -> Any:
        from fxfusion.targets.onnxruntime.forms import FORMS

        op: Any = node.node.target
        vals = leaves([each.node.meta["val"] for each in (node, *node.inputs)])
        if not all(val.dtype in _DTYPES and val.device.type == "cpu" for val in vals):
            return Reject("ONNX Runtime takes only float32, int32, int64 and bool, on the CPU")
        if any(example_value(val.numel()) == 0 for val in vals):
            return Reject("on empty tensors some of ONNX Runtime's kernels fail, and some give other answers")
        composite = op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
        exports = self._exportable.is_registered(op) or composite or op in decomposition_table
        return op in FORMS or (op.namespace == "aten" and exports) or Reject("it does not export to ONNX")

    def compile(self, region: fx.GraphModule, inputs: Sequence[TensorDesc]) -> nn.Module:
        from fxfusion.targets.onnxruntime.region import export_region

        return export_region(region)
