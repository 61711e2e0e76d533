"""Whether a new version of a weight would replace the old one, or be stored beside it."""

from __future__ import annotations

from typing import Any

from fxfusion.ir.constants import has_data
from fxfusion.ir.traits import ops
from fxfusion.ir.value import Value
from fxfusion.support.torch_internals import storage_id


def is_read_elsewhere(weight: Value, readers: int = 1) -> bool:
    """True if a frozen weight's memory would stay in use once this many of its users were gone.

    Tied weights can be different views of one buffer. Separate pieces of a buffer are not tied.
    """
    while len(weight.node.users) <= readers:
        if (source := _viewed(weight)) is None:
            return _is_tied(weight)
        weight, readers = source, 1
    return True


def _viewed(view: Value) -> Value | None:
    """The operand whose memory this constant lies in."""
    if view.op == "getitem":
        whole = view["input"]
        return whole["input"] if whole.op in ops.SPLIT else whole
    known = view.constant
    for source in view.inputs:
        if known is None or (
            (given := source.constant) is not None and storage_id(given) == storage_id(known)
        ):
            return source
    return None


def _is_tied(stored: Value) -> bool:
    """Tensors overlap if together they hold more bytes than their buffer has."""
    held: Any = stored.node.meta.get("attribute")
    if not has_data(held):
        return False
    return stored.graph.viewed_bytes[storage_id(held)] > max(held.untyped_storage().nbytes(), held.nbytes)
