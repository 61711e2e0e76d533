"""Without gradients an eval nn.TransformerEncoder skips the padded positions and gives zeros there.

It never does so while it is traced. So its copy is made to write those zeros, in the calls in which it would.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

_LIBRARY = torch.library.Library("fxfusion", "FRAGMENT")
_LIBRARY.define("without_gradients(Tensor mask) -> Tensor")
_LIBRARY.impl(
    "without_gradients", lambda mask: mask & (not torch.is_grad_enabled()), "CompositeImplicitAutograd"
)
_WITHOUT_GRADIENTS = torch.ops.fxfusion.without_gradients.default
_REGION = torch.ops.higher_order.wrap_with_set_grad_enabled


def zero_padded_positions(twin: nn.Module) -> None:
    for part in twin.modules():
        if isinstance(part, nn.TransformerEncoder) and getattr(part, "use_nested_tensor", False):
            _add_hooks(part)


def settle_in_no_grad_regions(program: ExportedProgram) -> None:
    """Such a region becomes plain calls on detached operands, in which the op would see the caller's mode."""
    for module in program.graph_module.modules():
        regions = (
            module.graph.find_nodes(op="call_function", target=_REGION) if hasattr(module, "graph") else ()
        )
        for region in regions:
            body = module.get_submodule(region.args[1].target)
            for node in body.graph.find_nodes(op="call_function", target=_WITHOUT_GRADIENTS):
                if not region.args[0]:
                    node.target = torch.ops.aten.alias.default


def _add_hooks(encoder: Any) -> None:
    first = encoder.layers[0]
    skipped: list[torch.Tensor] = []  # the positions, during a call in which eager would skip them

    def before(_: nn.Module, args: Any, kwargs: Any) -> None:
        given = dict(zip(("src", "mask", "src_key_padding_mask"), args)) | kwargs
        skipped.clear()
        src, padding = given.get("src"), given.get("src_key_padding_mask")
        if src is None or padding is None or given.get("mask") is not None or src.dim() != 3:
            return
        if first.training or not torch.backends.mha.get_fastpath_enabled() or torch.is_autocast_enabled():
            return
        padding = padding != 0
        padding = padding & ((padding.cumsum(1) > 0) == padding).all()  # only at the ends of all rows
        has_gradients = any(x.requires_grad for x in (*first.parameters(), src))
        skipped.append(_WITHOUT_GRADIENTS(padding) if has_gradients else padding)

    def after(_: nn.Module, args: Any, output: Any) -> Any:
        return output.masked_fill(skipped.pop()[..., None], 0) if skipped else None

    encoder.register_forward_pre_hook(before, with_kwargs=True)
    encoder.layers[-1].register_forward_hook(after)
