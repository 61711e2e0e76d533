"""What export records wrongly, or in a form that no pass could read."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

from fxfusion.capturing.recurrent import stand_in_for
from fxfusion.shapes.symbols import quietly
from fxfusion.support.module_copies import TRACING_LOCK
from fxfusion.support.patching import Patches
from fxfusion.support.torch_internals import FakeImplCtx, prims


class Respelling(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.masked_select or func is torch.Tensor.masked_select:
            # Export asserts that the result is no longer than the operand, which the mask may broadcast.
            given = dict(zip(("input", "mask"), args)) | kwargs
            given["input"], _ = torch.broadcast_tensors(given["input"], given["mask"])
            return torch.masked_select(**given)
        return stand_in_for(func, args, kwargs)(*args, **kwargs)


def _min(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 2 and not kwargs and any(isinstance(arg, torch.SymInt) for arg in args):
        for smaller, larger in (args, args[::-1]):
            if statically_known_true(smaller <= larger):
                return smaller
    return min(*args, **kwargs)


CORRECTIONS = Patches(
    {
        # Ops such as torchvision's nms declare their result's size by an old call, which takes it for 2 or more.
        (FakeImplCtx, "create_unbacked_symint"): FakeImplCtx.new_dynamic_size,
        # For the strides of a reshape, torch 2.11 cannot tell that min(2 * n, 4 * n) is 2 * n.
        (prims, "min"): _min,
    }
)


def without_vmap(program: ExportedProgram, has_gradients: bool) -> ExportedProgram:
    """Export records ``torch.vmap`` as calls that set a global state, after which no value would have a shape.

    A second trace leaves the batched ops. It also forgets ``no_grad`` and moves writes to inputs and buffers to the
    end, so a model in which either could show stays as it is.
    """
    graphs = [part.graph for part in program.graph_module.modules() if isinstance(part, fx.GraphModule)]
    called = {getattr(node.target, "__name__", "") for graph in graphs for node in graph.nodes}
    stops_gradients = has_gradients and not called.isdisjoint(
        {"wrap_with_set_grad_enabled", "detach.default"}
    )
    if "_vmap_increment_nesting" not in called or stops_gradients:
        return program
    with TRACING_LOCK, torch.inference_mode(False), quietly(), CORRECTIONS, Respelling():
        plain = program.run_decompositions({})
    only_results = all(spec.kind == OutputKind.USER_OUTPUT for spec in plain.graph_signature.output_specs)
    return plain if only_results else program
