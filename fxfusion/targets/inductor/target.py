"""``target="inductor"``. Inductor takes seconds to import, so that waits until there is a region."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx, nn

from fxfusion import REG_TARGET, Reject, Target, TensorDesc, Value
from fxfusion.ir import effects
from fxfusion.targets.samples import dynamic_axes, fake_inputs, tracing_inputs


@REG_TARGET("inductor")
class Inductor(Target):
    guarded = False

    def supports(self, node: Value) -> Any:
        return effects.is_aten(node.node) or Reject("it is not an ATen op")

    def compile(self, region: fx.GraphModule, inputs: Sequence[TensorDesc]) -> nn.Module:
        from fxfusion.targets.inductor.region import InductorRegion

        fakes = fake_inputs(region)
        compiled = InductorRegion(region, [dynamic_axes(fake) for fake in fakes])
        compiled(*tracing_inputs(fakes))
        return compiled
