"""The methods of ``generate()`` that an accelerated model has in a quicker form. Its class is not touched."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from fxfusion.accelerating.adapter import caches, loop, processors
from fxfusion.accelerating.adapter.decoders import Decoder
from fxfusion.accelerating.adapter.stock import GENERATION, has_own_hooks, has_stock_methods
from fxfusion.accelerating.adapter.versions import knows_caches, knows_loops

_DISPATCH = ("generate", "_extract_generation_mode_kwargs", "_get_deprecated_gen_repo")


def methods_for(module: nn.Module) -> dict[str, Callable[..., Any]]:
    found: dict[str, Callable[..., Any]] = {}
    if not (knows_caches() and hasattr(type(module), "_get_logits_processor")):
        return found
    if "_get_logits_processor" not in vars(module):
        found["_get_logits_processor"] = _get_logits_processor
    if knows_loops() and not hasattr(module, "_reorder_cache"):
        found["_reorder_cache"] = _reorder_cache
    if knows_loops() and Decoder.of(module) and has_stock_methods(module, _DISPATCH):
        ours: tuple[Any, ...] = _generate_of(type(module)), _mode_kwargs, _deprecated_repo
        found |= zip(_DISPATCH, ours)
    return found


def _get_logits_processor(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A loop of the caller's gets transformers' own processors, which it may tell by their types."""
    found, caller = type(model)._get_logits_processor(model, *args, **kwargs), sys._getframe(1)
    is_stock = caller.f_globals.get("__name__") == GENERATION
    has_known_loop = is_stock and _callers(caller.f_locals.get("custom_generate")) is None
    return processors.with_masks_kept(found) if has_known_loop else found


def _reorder_cache(model: Any, cache: Any, beam_idx: Any) -> Any:
    """Whoever else has the cache might write to one beam, and the store would not know."""
    is_private = not (getattr(cache, "_is_user_defined", False) or has_own_hooks(model))
    is_pair = type(cache) is sys.modules[caches.CACHES].EncoderDecoderCache
    for each in (cache.self_attention_cache, cache.cross_attention_cache) if is_pair else (cache,):
        if not (is_private and caches.reorder_in_place(each, beam_idx.tolist())):
            each.reorder_cache(beam_idx)
    return cache


def _generate_of(cls: Any) -> Callable[..., Any]:
    @functools.wraps(cls.generate)
    def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) <= 2 and kwargs.get("custom_generate") is None and "cache_implementation" not in kwargs:
            kwargs["custom_generate"] = _decode
        return type(model).generate(model, *args, **kwargs)

    return generate


# generate() prepares less for a loop of the caller's than for its own. Ours is to get all that its own would.
def _mode_kwargs(model: Any, custom_generate: Any, *args: Any) -> Any:
    return type(model)._extract_generation_mode_kwargs(model, _callers(custom_generate), *args)


def _deprecated_repo(model: Any, mode: Any, trusts: bool, custom_generate: Any = None) -> Any:
    return type(model)._get_deprecated_gen_repo(model, mode, trusts, _callers(custom_generate))


def _callers(custom_generate: Any) -> Any:
    return None if custom_generate is _decode else custom_generate


def _decode(model: Any, input_ids: Any, *, inputs_tensor: Any, **given: Any) -> Any:
    mode = given["generation_config"].get_generation_mode(given.get("assistant_model"))
    name = sys.modules[GENERATION].GENERATION_MODES_MAPPING[mode]
    if "assistant_model" not in given:  # which picks among the processors by their types
        given["logits_processor"] = processors.with_quick_minimum(given["logits_processor"])
    if name == "_sample" and loop.takes(model, input_ids, given):
        return loop.sample(model, input_ids, **given)
    theirs = getattr(type(model), name)
    if "inputs_tensor" in inspect.signature(theirs).parameters:
        given["inputs_tensor"] = inputs_tensor
    return theirs(model, input_ids, **given)
