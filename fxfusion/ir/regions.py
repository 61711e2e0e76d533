"""The functions that run a graph's bodies where torch has no op for it. Saved modules refer to them by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, noop_context_fn


def choose(
    condition: Any, chosen: Callable[..., Any], other: Callable[..., Any], operands: Sequence[Any]
) -> Any:
    """``torch.cond`` on sizes, which costs nothing and lets the bodies write. An exporter gets the real one."""
    if isinstance(condition, torch.SymBool):
        return torch.ops.higher_order.cond(condition, chosen, other, tuple(operands))
    return (chosen if condition else other)(*operands)


def checkpointed(context: Any, body: Callable[..., Any], *operands: Any) -> Any:
    """Outside a compiler, torch's own op for this would draw other random numbers when it recomputes."""
    return checkpoint(body, *operands, use_reentrant=False, context_fn=context or noop_context_fn)
