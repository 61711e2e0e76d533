"""Quicker forms of the logits processors that search the whole vocabulary for a few tokens at every step."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

_PROCESSORS = "transformers.generation.logits_process"


class _OneMask:
    """Keeps the processor's answer for as long as it has the same tokens."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._known: tuple[torch.Tensor, torch.Tensor] | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        tokens = self._processor.suppress_tokens
        if self._known is None or not torch.equal(tokens, self._known[0]):
            mask = self._processor(input_ids, scores.new_zeros(1, scores.shape[-1])).isinf()
            self._known = tokens.clone(), mask
        return scores.masked_fill(self._known[1], -torch.inf)


class _NoEarlyEnd:
    """``length`` gives the least one from the processor's numbers, which a caller may change as it goes."""

    def __init__(self, processor: Any, length: Callable[[Any], int]) -> None:
        self._processor, self._length = processor, length

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores = scores.clone()
        if input_ids.shape[-1] < self._length(self._processor):
            for end in self._processor.eos_token_id.flatten().tolist():
                if 0 <= end < scores.shape[-1]:
                    scores.select(-1, int(end)).fill_(-torch.inf)
        return scores


def with_masks_kept(processors: Any) -> Any:
    return _replaced(processors, {"SuppressTokensLogitsProcessor": _OneMask})


def with_quick_minimum(processors: Any) -> Any:
    return _replaced(
        processors,
        {
            "MinLengthLogitsProcessor": partial(_NoEarlyEnd, length=lambda x: x.min_length),
            "MinNewTokensLengthLogitsProcessor": partial(
                _NoEarlyEnd, length=lambda x: x.prompt_length_to_skip + x.min_new_tokens
            ),
        },
    )


def _replaced(processors: Any, makers: dict[str, Callable[[Any], Any]]) -> Any:
    by_type = {getattr(sys.modules.get(_PROCESSORS), name, None): make for name, make in makers.items()}
    if by_type.keys().isdisjoint(map(type, processors)):
        return processors
    return type(processors)(by_type[type(x)](x) if type(x) in by_type else x for x in processors)
