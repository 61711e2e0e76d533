"""The built-in targets, each in one folder with its passes, ops and packing. Importing them registers them."""

# isort: off
from fxfusion import builtin as builtin  # targets list some of its passes
from fxfusion.targets import portable as portable
from fxfusion.targets import native as native
from fxfusion.targets import codegen as codegen
from fxfusion.targets import onnxruntime as onnxruntime
from fxfusion.targets import inductor as inductor
from fxfusion.targets import auto as auto
