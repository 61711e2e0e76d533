"""The ops that ONNX Runtime may take, each with the ONNX that gives eager's answer and the cases that it refuses.

An op joins the list when tests/conformance exercises it and agrees with eager.
"""

from fxfusion.targets.onnxruntime.forms import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    creation,
    indexing,
    layers,
    layout,
    norms,
    pooling,
    reductions,
)
from fxfusion.targets.onnxruntime.forms.table import FORMS, supports, write

__all__ = ["FORMS", "supports", "write"]
