"""What the passes of this target ask before they group calls for a kernel."""

from __future__ import annotations

from typing import Any

from fxfusion import Graph, Reject, Value
from fxfusion.errors import Refused
from fxfusion.ir import effects
from fxfusion.targets.codegen.forms.calls import try_form
from fxfusion.targets.codegen.runtime.compiler import why_no_compiler


class CodegenPass:
    """A group hides its calls from the fallback's passes, so none is made unless it can be compiled."""

    def applies_to(self, graph: Graph) -> Any:
        if graph.parent is not None:
            return Reject("no region is made inside a branch")
        return Reject(reason) if (reason := why_no_compiler()) else True


def is_taken(call: Value) -> bool:
    if call.op == "getitem":
        return True
    if not (effects.is_pure(call.node) and "val" in call.node.meta and all(x.is_tensor for x in call.inputs)):
        return False
    try:
        try_form(call)
    except Refused:
        return False
    return True
