"""Spells a decoder's prompts, steps and drafts alike, so that one graph takes them all.

generate() drops a mask of ones, says by a number how many logits it wants, and sometimes leaves ``return_dict`` to the
config. The respelt call always has a mask, the positions of those logits in a tensor, and ``return_dict``. Its mask
is longer than needed, and is cut inside the graph: export would take the sum of two lengths for 3 or more.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from fxfusion.accelerating.adapter import caches
from fxfusion.accelerating.adapter.versions import knows_caches
from fxfusion.support.reach import ATOMS
from fxfusion.support.signatures import signature_of

IDS, MASK, POSITIONS, KEPT = "input_ids", "attention_mask", "position_ids", "logits_to_keep"
CACHE = "cache"  # as generate() names it in the releases whose loops are known
SPARE = 4  # columns of a mask, at least
_PER_TOKEN = (IDS, POSITIONS, "token_type_ids", "cache_position")  # along their last axis


class Respelt(NamedTuple):
    kwargs: dict[str, Any]
    given: dict[str, Any]  # as the caller spelt them

    @property
    def adds_mask(self) -> bool:
        return self.given.get(MASK) is None

    def undone(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Copies of ``self.kwargs``, as the caller spelt them."""
        return {name: x if type(x) in ATOMS else kwargs[name] for name, x in self.given.items()}


class Decoder:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        is_theirs = str(type(module).forward.__module__).startswith("transformers.")
        kept = signature_of(module.forward).parameters.get(KEPT)
        self._takes_positions = is_theirs and kept is not None and "Tensor" in str(kept.annotation)
        self._reads_config = is_theirs

    @staticmethod
    def of(module: nn.Module) -> Decoder | None:
        is_decoder = (
            callable(getattr(type(module), "prepare_inputs_for_generation", None))
            and not getattr(getattr(module, "config", None), "is_encoder_decoder", True)
            and MASK in signature_of(module.forward).parameters
        )
        return Decoder(module) if is_decoder and "transformers" in sys.modules and knows_caches() else None

    def respelt(self, given: dict[str, Any]) -> Respelt | None:
        """None unless the call consists of tokens and a cache."""
        ids, found = given.get(IDS), [*filter(caches.is_cache, given.values())]
        if len(found) != 1 or type(ids) is not torch.Tensor or ids.ndim != 2:
            return None
        # This refuses another kind, which may count its length in a tensor.
        if caches.store_of(found[0]).lacks_lead:  # to try again at each step would copy it there and back
            return None
        batch, count = ids.shape
        whole = batch, found[0].get_seq_length() + count
        for name, item in given.items():
            if type(item) is torch.Tensor:
                shapes = [whole] if name == MASK else [ids.shape, (count,)] if name in _PER_TOKEN else []
                if item.shape not in shapes:
                    return None
            elif type(item) not in ATOMS and item is not found[0]:
                return None
        kwargs = dict(given)
        kwargs[MASK] = mask_of(given.get(MASK), ids, whole[1] + SPARE)
        if self._takes_positions and type(kept := given.get(KEPT)) is int and kept > 0:
            kwargs[KEPT] = torch.arange(max(count - kept, 0), count, device=ids.device)
        if self._reads_config and getattr(self._module.config, "return_dict", None) is True:
            kwargs["return_dict"] = kwargs.pop("return_dict", True)
        return Respelt(kwargs, given)


def mask_of(given: torch.Tensor | None, ids: torch.Tensor, length: int) -> torch.Tensor:
    """With ones after what is given."""
    if given is None:
        return ids.new_ones(len(ids), length, dtype=torch.long)
    return nn.functional.pad(given, (0, length - given.shape[1]), value=1)


def with_mask_cut(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords of a respelt call, as the model takes them."""
    length = next(filter(caches.is_cache, kwargs.values())).get_seq_length() + kwargs[IDS].shape[1]
    return kwargs | {MASK: kwargs[MASK].narrow(1, 0, length).clone()}


def open_axes(names: Sequence[str], tensors: Sequence[torch.Tensor], only_steps: bool) -> tuple[Any, Any]:
    """Among the tensors of a respelt call: the axes of the batch, and those of lengths."""
    is_fixed = only_steps and tensors[names.index(IDS)].shape[1] == 1
    return (
        [(index, 0) for index, x in enumerate(tensors) if x.ndim == 2],
        [(index, x.ndim - 1) for index, x in enumerate(tensors) if names[index] == MASK or not is_fixed],
    )
