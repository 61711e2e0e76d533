"""The built-in targets, each in one folder with its passes, ops and packing."""

# isort: off
from fxfusion.targets import native as native
from fxfusion.targets import onnxruntime as onnxruntime
