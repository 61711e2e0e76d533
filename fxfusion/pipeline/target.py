"""The class that every target subclasses, ours and a vendor's alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import fx

from fxfusion.capturing.model import Captured
from fxfusion.ir.desc import TensorDesc
from fxfusion.ir.graph import Graph
from fxfusion.ir.value import Value
from fxfusion.pipeline.passes import PassContext
from fxfusion.pipeline.report import Report


class Built(NamedTuple):
    """A model, optimised for one target."""

    module: fx.GraphModule
    report: Report
    captured: Captured


class Target:
    """What a graph is lowered for. Give it ``passes``, or an engine (``supports`` and ``compile``), or both.

    Each run has its own instance, on which ``name`` and ``context`` are set before ``__init__`` runs.
    """

    passes: ClassVar[Sequence[Any]] = ()  # classes or names of passes that run for this target alone
    fallback: ClassVar[str | None] = "portable"  # the target that lowers what this one leaves
    packages: ClassVar[Sequence[str]] = ()  # what must be installed
    precisions: ClassVar[Sequence[str]] = ()  # the values of precision= for which it has passes
    tried_by_auto: ClassVar[bool] = True
    # False promises that compiled modules take any strides and give new, contiguous tensors, which saves copies.
    guarded: ClassVar[bool] = True
    # True gives a region inputs from which each dynamic size in it can be read, not only those that its calls name.
    reads_every_size: ClassVar[bool] = False
    # True promises that compile writes to no weight of a region and copies those that it keeps, which saves copies.
    borrows_weights: ClassVar[bool] = False
    # True also takes graphs that are not frozen. Its regions then take weights as inputs, and must have gradients.
    takes_unfrozen: ClassVar[bool] = False
    fuses_with: ClassVar[str | None] = None  # the target whose engine compiles what match.fuse() groups

    # What the portable passes and the timer ask about a target.
    fuses_activations: ClassVar[bool] = True  # a linear's kernel takes in the activation after it
    batches_pairs: ClassVar[bool] = True  # two small linears are faster as one batched product
    has_own_threads: ClassVar[bool] = False  # they compete with torch's for a while after a call

    name: str
    context: PassContext

    def prepare(self, graph: Graph) -> None:
        """A first step on a frozen graph with shapes. Only the check of the finished module covers it."""

    def supports(self, node: Value) -> Any:
        """True if the engine can run this call, otherwise False or Reject(why)."""
        raise NotImplementedError

    def compile(self, region: fx.GraphModule, inputs: Sequence[TensorDesc]) -> Any:
        """A module that takes the region's inputs and gives its tuple of results, or Reject(why)."""
        raise NotImplementedError

    def finish(self, graph: Graph) -> bool:
        """An unchecked last step on a frozen graph. True if it leaves the graph without a gradient."""
        return False

    def choose(self, build: Callable[[str], Built]) -> Built:
        """The result of a run. A target that stands for others, as ``auto`` does, builds those instead."""
        return build(self.name)
