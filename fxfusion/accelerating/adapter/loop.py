"""Greedy search and sampling for a decoder, with the results of transformers' own loop.

A step streams the weights through the processor's caches, after which every small tensor op takes about ten
microseconds. So this loop keeps its books in lists and NumPy arrays.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fxfusion.accelerating.adapter import caches
from fxfusion.accelerating.adapter.decoders import CACHE, KEPT, MASK, POSITIONS
from fxfusion.accelerating.adapter.steps import Steps
from fxfusion.accelerating.adapter.stock import GENERATION, has_stock_methods, is_harmless

_STANDS_FOR = (
    "_sample", "_has_unfinished_sequences", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation",
)  # fmt: skip
_KNOWN = {
    "logits_processor", "stopping_criteria", "generation_config", "synced_gpus", "streamer", "use_cache",
    CACHE, KEPT, MASK, POSITIONS,
}  # fmt: skip


def takes(model: Any, input_ids: torch.Tensor, given: dict[str, Any]) -> bool:
    """``given`` has the keywords for transformers' loop."""
    theirs, config = sys.modules[GENERATION], given["generation_config"]
    processors, criteria = given["logits_processor"], given["stopping_criteria"]
    return (
        given.keys() <= _KNOWN
        and not (given.get("synced_gpus") or config.compile_config or model.is_remote_code())
        and given["use_cache"] is True
        and caches.is_cache(given.get(CACHE))
        and (
            input_ids.is_cpu and input_ids.dtype is torch.long and input_ids.ndim == 2 and len(input_ids) > 0
        )
        and (type(processors), type(criteria)) == (theirs.LogitsProcessorList, theirs.StoppingCriteriaList)
        and all(len(inspect.signature(each.__call__).parameters) <= 2 for each in processors)
        and not (config._pad_token_tensor is None and _pads(criteria))
        and has_stock_methods(model, _STANDS_FOR)
    )


def sample(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Sequence[Any],
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Any:
    config, input_ids = generation_config, input_ids.clone()  # NumPy would pin the caller's
    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    raw: Any = () if config.return_dict_in_generate and config.output_logits else None
    callbacks = [*logits_processor, *stopping_criteria, *([] if streamer is None else [streamer])]
    endings = _Endings(stopping_criteria, len(input_ids), config._pad_token_tensor)
    with Steps(model, model_kwargs, is_watched=not all(map(is_harmless, callbacks))) as steps:
        logits = steps.first(input_ids, config)
        while True:
            processed = logits
            for processor in logits_processor:
                processed = processor(input_ids, processed)
            scores = scores if scores is None else (*scores, processed)
            raw = raw if raw is None else (*raw, logits)
            tokens = endings.padded(_drawn(processed) if config.do_sample else _best(processed))
            column = np.array(tokens, np.int64)
            input_ids = torch.from_numpy(np.concatenate([input_ids.numpy(), column[:, None]], 1))
            is_over = endings.are_reached(input_ids, tokens, scores)
            if streamer is not None:
                streamer.put(torch.from_numpy(column))
            if is_over:
                break
            logits = steps.next(input_ids)
    if streamer is not None:
        streamer.end()
    input_ids = input_ids.clone()  # in torch's own memory, which can be resized
    if not config.return_dict_in_generate:
        return input_ids
    output = sys.modules[GENERATION].GenerateDecoderOnlyOutput
    return output(sequences=input_ids, scores=scores, logits=raw, **{CACHE: steps.cache})


def _drawn(scores: torch.Tensor) -> list[int]:
    return torch.multinomial(scores.softmax(-1), 1)[:, 0].tolist()


def _best(scores: torch.Tensor) -> list[int]:
    """NumPy is several times as quick. It too gives the first of equals, and takes a NaN for the highest."""
    is_plain = type(scores) is torch.Tensor and scores.dtype is torch.float32 and not scores.requires_grad
    return (scores.numpy() if is_plain else scores).argmax(-1).tolist()  # type: ignore[no-any-return]


def _pads(criteria: Sequence[Any]) -> bool:
    return any(hasattr(each, "eos_token_id") for each in criteria)


class _Endings:
    """Which rows have ended."""

    def __init__(self, criteria: Any, rows: int, pad: torch.Tensor | None) -> None:
        self._criteria, self._ended = criteria, [False] * rows
        self._pad = int(pad) if pad is not None and _pads(criteria) else None
        theirs = sys.modules[GENERATION]
        self._by_token = [each for each in criteria if type(each) is theirs.EosTokenCriteria]
        self._by_length = [each for each in criteria if type(each) is theirs.MaxLengthCriteria]

    def padded(self, tokens: list[int]) -> list[int]:
        if self._pad is None:
            return tokens
        return [self._pad if has_ended else token for token, has_ended in zip(tokens, self._ended)]

    def are_reached(self, input_ids: torch.Tensor, tokens: list[int], scores: Any) -> bool:
        limits = (min(x.max_length, x.max_position_embeddings or x.max_length) for x in self._by_length)
        has_others = len(self._criteria) > len(self._by_token) + len(self._by_length)
        if not has_others and all(input_ids.shape[1] < limit for limit in limits):
            last = [end for each in self._by_token for end in each.eos_token_id.numpy().flat]
            ends = [token in last for token in tokens]
        else:
            # As transformers reads them: by the lowest bit, and a column is broadcast.
            ends = (self._criteria(input_ids, scores) & 1).reshape(len(tokens), -1).all(1).tolist()
        self._ended = [before or bool(now) for before, now in zip(self._ended, ends, strict=True)]
        return all(self._ended)
