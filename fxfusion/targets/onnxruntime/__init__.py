"""Lowering for ``target="onnxruntime"``: the forms for which ONNX Runtime has its best CPU kernels."""

# isort: off
from fxfusion.targets.onnxruntime import own_ops as own_ops
from fxfusion.targets.onnxruntime import attention as attention
from fxfusion.targets.onnxruntime import dense_layers as dense_layers
from fxfusion.targets.onnxruntime import target as target
