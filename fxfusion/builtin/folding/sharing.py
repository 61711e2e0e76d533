"""Folding into a weight that something else reads leaves two copies of it. This keeps count."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from torch import Tensor

from fxfusion import Graph, Value
from fxfusion.builtin.folding.numerics import CannotFold, frozen

SPARE_SHARE = 0.05  # of the graph's constants, for each pass that may copy
SPARE_BYTES = 1 << 15  # for a model so small that no copy matters


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Copies:
    """What one pass has copied in one run."""

    def __init__(self) -> None:
        self.copied_bytes = 0
        self._graph: Graph
        self._holders: dict[int, list[Value]] | None = None
        self._allowance: float | None = None

    def look_at(self, graph: Graph) -> None:
        self._graph, self._holders = graph, None

    def is_shared(self, weight: Value, readers: Sequence[Value]) -> bool:
        """True if the weight's memory would stay in use once these nodes were gone."""
        address = _address(frozen(weight))
        while len(weight.users) <= len(readers):
            viewed = [source for source in weight.inputs if _is_at(source, address)]
            if not viewed and (weight.op != "getitem" or not weight["input"].inputs):
                return sum(not holder.erased for holder in self._index().get(address, ())) > 1
            weight, readers = (viewed or weight.inputs)[0], [weight]
        return True

    def cost(self, weights: Iterable[tuple[Value, Sequence[Value]]]) -> int:
        """The bytes that new versions of these weights, for these readers, would add. Refuses too many."""
        shared = [weight for weight, readers in weights if self.is_shared(weight, readers)]
        added = sum(frozen(weight).nbytes for weight in shared)
        if added and self._allowance is None:
            held = (frozen(first).untyped_storage().nbytes() for first in self._live_holders())
            self._allowance = max(SPARE_BYTES, SPARE_SHARE * sum(held))
        if added and self.copied_bytes + added > (self._allowance or 0):
            raise CannotFold(f"`{shared[0].name}` is shared, and too big to copy")
        return added

    def _live_holders(self) -> list[Value]:
        self._holders = None
        return [holders[0] for holders in self._index().values()]

    def _index(self) -> dict[int, list[Value]]:
        """The stored tensors by their memory: tied weights can be different views of it."""
        if self._holders is None:
            self._holders = defaultdict(list)
            for value in {source: None for node in self._graph.nodes for source in node.inputs}:
                if value.op == "get_attr" and (known := value.constant) is not None:
                    self._holders[_address(known)].append(value)
        return self._holders


def _is_at(value: Value, address: int) -> bool:
    known = value.constant
    return known is not None and _address(known) == address
