"""Holds an embedding's table once, also where a linear has the same weights."""

from __future__ import annotations

import torch
from torch import fx

from fxfusion.ir.ops import op_name
from fxfusion.targets.codegen.formats import FORMATS, SCALE_BYTES, missing
from fxfusion.targets.codegen.ir.expressions import Scalar
from fxfusion.targets.codegen.ir.jobs import Panels
from fxfusion.targets.codegen.ir.memory import Address
from fxfusion.targets.codegen.ir.sizes import Index
from fxfusion.targets.codegen.schedule.body import Body
from fxfusion.targets.codegen.schedule.lazy import Rule


def is_table(plain: torch.Tensor, node: fx.Node) -> bool:
    lookups = "embedding", "fxfusion::grouped_embedding"
    return plain.is_contiguous() and all(op_name(user) in lookups for user in node.users)


def is_tied(plain: torch.Tensor, node: fx.Node) -> bool:
    """A linear's weight that another op reads too, as an embedding does."""
    linear = "linear" if plain.ndim == 2 and plain.is_floating_point() else "fxfusion::grouped_linear"
    as_weight = [op_name(user) == linear and user.args[1] is node is not user.args[0] for user in node.users]
    return any(as_weight) and not all(as_weight)


def is_packed(plain: torch.Tensor, node: fx.Node) -> bool:
    """A guess that compiled code will read it from a linear's panels alone."""
    as_weight = (op_name(user) == "linear" and user.args[1] is node for user in node.users)
    return plain.is_contiguous() and any(as_weight)


def from_panels(panels: Panels, depth: int) -> Rule:
    """Reads the elements of the plain weight from where the linear has them."""
    assert panels.data
    elements, width, stored = panels.data.buffer, panels.width, FORMATS[panels.format]
    together = stored.together
    depth += missing(depth, elements.dtype) if together > 1 else 0

    def weight(body: Body, index: Index) -> Scalar:
        row, k = index
        word = row // width * (depth // together - 1) * width + k // together * width + row
        return body.load(Address(elements, (word - k // together) * together + k))

    def byte_of_block(body: Body, index: Index) -> Scalar:
        row, group, byte = index
        panel = row // width
        start, column = (panel * depth + group) * stored.block_bytes * width, row - panel * width
        if body.is_below(byte, SCALE_BYTES):
            return body.load(Address(elements, start + column * SCALE_BYTES + byte))
        word = (byte - SCALE_BYTES) // 4
        return body.load(
            Address(elements, start + (SCALE_BYTES + 4 * word) * (width - 1) + 4 * column + byte)
        )

    return byte_of_block if stored.bits else weight
