"""The hooks with which transformers collects hidden states and attentions. It leaves them on the layers."""

from __future__ import annotations

import sys
from typing import Any

OUTPUT_CAPTURING = "transformers.utils.output_capturing"


def has_effects(hooks: dict[int, Any]) -> bool:
    """False if all that they do is to fill the outputs of a model around them."""
    if _collector() is None:  # then they count as any others
        return bool(hooks)
    return any(getattr(hook, "__module__", None) != OUTPUT_CAPTURING for hook in [*hooks.values()])


def is_collecting_outputs() -> bool:
    """True while a model that runs eagerly waits for what those hooks see."""
    return (collector := _collector()) is not None and bool(collector.get())


def _collector() -> Any:
    return getattr(sys.modules.get(OUTPUT_CAPTURING), "_active_collector", None)
