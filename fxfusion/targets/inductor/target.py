"""``target="inductor"``. Inductor takes seconds to import, so that waits until there is a region."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from fxfusion import REG_TARGET, Reject, Target, TensorDesc, Value
from fxfusion.targets.inductor import allowed


@REG_TARGET("inductor")
class Inductor(Target):
    guarded = False
    _uses_onednn = True

    def supports(self, node: Value) -> Any:
        if (verdict := allowed.supports(node)) and allowed.needs_plain_kernel(node):
            self._uses_onednn = False
        return verdict

    def compile(self, region: fx.GraphModule, inputs: Sequence[TensorDesc]) -> Any:
        from fxfusion.targets.inductor.region import InductorRegion

        if (examples := region.meta["example_inputs"]) is None:
            return Reject("Inductor compiles by running, and there are no values that it may run on")
        dynamic = [[axis for axis, size in enumerate(x.shape) if isinstance(size, str)] for x in inputs]
        compiled = InductorRegion(region, dynamic, self._uses_onednn)
        compiled(*examples)
        return compiled
