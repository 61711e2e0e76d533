"""Lowering for ``target="onnxruntime"``: the forms for which ONNX Runtime has its best CPU kernels."""

# isort: off
from fxfusion.builtin.onnx_runtime import attention as attention
from fxfusion.builtin.onnx_runtime import dense_layers as dense_layers
