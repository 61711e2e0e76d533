"""``target="inductor"``. Inductor takes seconds to import, so that waits until there is a region."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from fxfusion import REG_TARGET, Reject, Target, TensorDesc, Value
from fxfusion.targets.inductor import allowed
from fxfusion.targets.inductor.keeping_nan import keep_nan


@REG_TARGET("inductor")
class Inductor(Target):
    guarded = False
    takes_unfrozen = True
    fuses_with = "inductor"

    def supports(self, node: Value) -> Any:
        return allowed.supports(node)

    def compile(self, region: fx.GraphModule, inputs: Sequence[TensorDesc]) -> Any:
        from fxfusion.targets.inductor.region import InductorRegion
        from fxfusion.targets.inductor.trainable import TrainableRegion

        if not self.context.frozen:
            return TrainableRegion(region, allowed.dynamic_axes(inputs))
        if (examples := region.meta["example_inputs"]) is None:
            return Reject("Inductor compiles by running, and there are no values that it may run on")
        keep_nan(region)
        compiled = InductorRegion(region, allowed.dynamic_axes(inputs))
        compiled(*examples)
        return compiled
