"""Folding into a weight that something else reads leaves two copies of it. This keeps count."""

from __future__ import annotations

from collections.abc import Iterable

from fxfusion import Graph, Value
from fxfusion.builtin.folding.numerics import frozen
from fxfusion.errors import Refused
from fxfusion.ir.sharing import is_read_elsewhere

SPARE_SHARE = 0.05  # of the graph's constants, for each pass that may copy
SPARE_BYTES = 1 << 15  # for a model so small that no copy matters


class Copies:
    """What one pass has copied in one run."""

    def __init__(self) -> None:
        self.copied_bytes = 0
        self._allowance = 0.0

    def cost(self, weights: Iterable[Value], readers: int = 1) -> int:
        """The bytes that new versions of these weights, each for so many readers, would add. Refuses too many."""
        shared = [weight for weight in weights if is_read_elsewhere(weight, readers)]
        if added := sum(frozen(weight).nbytes for weight in shared):
            self._allowance = self._allowance or max(SPARE_BYTES, SPARE_SHARE * _held_bytes(shared[0].graph))
            if self.copied_bytes + added > self._allowance:
                raise Refused(f"`{shared[0].name}` is shared, and too big to copy")
        return added


def _held_bytes(graph: Graph) -> int:
    stored = (graph.value(node).constant for node in graph.calls("get_attr"))
    buffers = (known.untyped_storage() for known in stored if known is not None)
    return sum({buffer.data_ptr(): buffer.nbytes() for buffer in buffers}.values())
