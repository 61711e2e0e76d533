"""``target="portable"``: PyTorch's own ops, on any device."""

from __future__ import annotations

from fxfusion import REG_TARGET, Target


@REG_TARGET("portable")
class Portable(Target):
    passes = ["builtin.UnitNormGain"]
    fallback = None
    tried_by_auto = False
    fuses_activations = False
