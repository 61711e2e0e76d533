"""transformers sorts the vocabulary at every step to find the tokens to suppress, which is slow."""

from __future__ import annotations

import sys
from typing import Any

import torch

_PROCESSORS = "transformers.generation.logits_process"


class _OneMask:
    """Asks the processor once, and keeps its answer for the rest of one call of ``generate``."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._mask: torch.Tensor | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._mask is None:
            self._mask = self._processor(input_ids, scores.new_zeros(1, scores.shape[-1])).isinf()
        return scores.masked_fill(self._mask, -torch.inf)


def _get_logits_processor(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the method of this name."""
    processors = type(model)._get_logits_processor(model, *args, **kwargs)
    slow = getattr(sys.modules.get(_PROCESSORS), "SuppressTokensLogitsProcessor", None)
    if not any(type(each) is slow for each in processors):
        return processors
    return type(processors)(_OneMask(each) if type(each) is slow else each for each in processors)
