"""relu(conv(x, w) + b) * s = relu(conv(x, w * s) + b * s).

conv(relu(x * s + b), w) = conv(relu(x + b / s), w * s).
"""

from __future__ import annotations

from contextlib import suppress

from fxfusion import REG_FUSION_PASS, CustomPassStage, FusionBasePass, Graph, SubgraphRewriter, Value
from fxfusion.builtin.folding.channels import as_scale
from fxfusion.builtin.folding.copies import Copies
from fxfusion.builtin.folding.region import Region
from fxfusion.builtin.folding.span import fold_each
from fxfusion.errors import Refused


@REG_FUSION_PASS(stage=CustomPassStage.BUILTIN_FUSION, name="builtin.FoldScale")
class FoldScale(FusionBasePass):
    """A multiply or divide by a scalar or per-channel constant moves backward, or else forward, through adds,
    ReLU, leaky ReLU, pooling, zero padding, reshapes and transposes into the weights of convs, transposed
    convs, linears and matrix products: relu(conv(x, w) + b) * s is relu(conv(x, w * s) + b * s).

    The weights are frozen, and every arm and user on the way passes the scale on or absorbs it. A scale that
    crosses ReLU, leaky ReLU or max pooling is not negative, and a per-channel scale varies along the layers'
    channel axis. The new weights neither overflow nor underflow their dtype, and no big shared weight is
    copied. In float16, no value on the way grows beyond those that the model computes. Weights in 16 bits take
    only powers of two, which do not round them again.
    """

    def __init__(self) -> None:
        self.copies = Copies()

    def run(self, graph: Graph) -> None:
        # Equal scales that meet in a sum share one forward region, so one walk answers for them all.
        self.blocked: dict[Value, str] = {}
        self.rewriter = SubgraphRewriter(graph)
        scales = graph.find("mul", "div")
        while self._fold_runs(scales[::-1], forward=False):
            pass
        fold_each(self.rewriter, scales, self._fold)
        while self._fold_runs(scales, forward=True):
            pass

    def _fold_runs(self, scales: list[Value], forward: bool) -> bool:
        """Folds a run of scales in one rewrite. One by one, each would rebuild what lies between it and the layer."""
        tried: set[Value] = set()
        changed = False
        for node in scales:
            if node in tried or node.erased or not node.users:
                continue
            # The reason is reported when the scale is tried by itself.
            with suppress(Refused):
                if found := as_scale(node):
                    region = Region(node, *found, forward, greedy=True)
                    try:
                        changed |= bool(region.grow().taken) and self._apply(region)
                    finally:
                        # If the whole run cannot be folded, the half nearer to the layer is tried next.
                        tried.update(list(region.removed)[: len(region.removed) // 2 + 1])
        return changed

    def _fold(self, node: Value) -> None:
        if (found := as_scale(node)) is None:
            return
        try:
            if self._apply(Region(node, *found, forward=False).grow()):
                return
        except Refused as refusal:
            self.rewriter.reject(node, f"backward, {refusal}")
        if node not in self.blocked:
            region = Region(node, *found, forward=True)
            try:
                self._apply(region.grow())
                return
            except Refused as refusal:
                self.blocked |= dict.fromkeys(region.removed, f"forward, {refusal}")
        raise Refused(self.blocked[node])

    def _apply(self, region: Region) -> bool:
        copied = self.copies.cost(region.constants())
        done = region.replace(self.rewriter)
        self.copies.copied_bytes += copied if done else 0
        return done
