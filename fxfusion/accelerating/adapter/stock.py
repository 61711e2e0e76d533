"""Tells transformers' own code, which is known to leave the model alone, from the caller's."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

GENERATION = "transformers.generation.utils"
_HARMLESS = {
    "logits_process": """
        MinLengthLogitsProcessor MinNewTokensLengthLogitsProcessor TemperatureLogitsWarper TopKLogitsWarper
        TopPLogitsWarper MinPLogitsWarper TypicalLogitsWarper EpsilonLogitsWarper EtaLogitsWarper
        RepetitionPenaltyLogitsProcessor NoRepeatNGramLogitsProcessor NoBadWordsLogitsProcessor
        SequenceBiasLogitsProcessor ForcedBOSTokenLogitsProcessor ForcedEOSTokenLogitsProcessor LogitNormalization
        InfNanRemoveLogitsProcessor SuppressTokensAtBeginLogitsProcessor
    """,
    "stopping_criteria": "MaxLengthCriteria EosTokenCriteria MaxTimeCriteria StopStringCriteria ConfidenceCriteria",
    "streamers": "TextStreamer TextIteratorStreamer",
}


def is_harmless(callback: Any) -> bool:
    """For a logits processor, a stopping criterion or a streamer."""
    package, _, module = type(callback).__module__.rpartition(".")
    if package == __package__:
        return True
    names = _HARMLESS.get(module, "").split() if package == "transformers.generation" else ()
    # An instance may have been given a method of the caller's.
    return type(callback).__name__ in names and vars(callback).keys().isdisjoint(dir(type(callback)))


def has_stock_methods(model: Any, names: Iterable[str]) -> bool:
    """Neither the model, its class nor a patch has put others in their place."""
    scope = vars(sys.modules[GENERATION])
    return all(
        name not in vars(model)
        and (function := getattr(type(model), name)) is getattr(scope["GenerationMixin"], name)
        and function.__module__ == GENERATION
        for name in names
    )


def has_own_hooks(model: Any) -> bool:
    if type(model).__call__ is not nn.Module.__call__:
        return True
    return bool(model._forward_hooks or model._forward_pre_hooks or model._compiled_call_impl)
