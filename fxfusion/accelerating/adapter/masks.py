"""Checks that a mask of ones means the same to a decoder as no mask."""

from __future__ import annotations

import copy
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from fxfusion.accelerating.adapter.decoders import IDS, MASK, Respelt, with_mask_cut
from fxfusion.ir.literals import leaves
from fxfusion.support.comparison import difference
from fxfusion.support.randomness import own_draws
from fxfusion.support.torch_internals import QuietMode, pytree, storage_id

_TOKENS_TRIED = 4  # of a prompt
_WARNER = "warn_if_padding_and_no_attention_mask"  # which looks for padding and does nothing else


class MaskCheck:
    """For the calls that one graph takes."""

    def __init__(self) -> None:
        self._reads_with_mask: list[Any] | None = (
            None  # the same in all of them, since one trace holds for all
        )

    def passes(self, module: nn.Module, call: Respelt, graphs_answer: Callable[[], Sequence[Any]]) -> bool:
        """A model that finds its padding itself may answer alike on this call, but it reads its inputs to do so."""
        left_out = max(0, call.given[IDS].shape[1] - _TOKENS_TRIED)
        kwargs = {
            name: x[..., : x.shape[-1] - left_out] if torch.is_tensor(x) else x
            for name, x in (call.given | {MASK: with_mask_cut(call.kwargs)[MASK]}).items()
        }
        reads, answer = _run(module, kwargs | {MASK: None})
        if not left_out and reads == self._reads_with_mask and difference(answer, graphs_answer()) is None:
            return True
        self._reads_with_mask, answer_with_mask = _run(module, kwargs)
        return reads == self._reads_with_mask and difference(answer, answer_with_mask) is None


def _run(module: nn.Module, kwargs: dict[str, Any]) -> tuple[list[Any], list[torch.Tensor]]:
    given = {name: x.clone() if torch.is_tensor(x) else copy.deepcopy(x) for name, x in kwargs.items()}
    inputs = {storage_id(x): name for name, x in given.items() if torch.is_tensor(x) and name != MASK}
    with torch.no_grad(), _Reading(inputs) as reading:
        answer = type(module).forward(module, **given)
    return reading.reads, [*filter(torch.is_tensor, pytree.tree_leaves(answer))]


class _Reading(QuietMode):
    """Notes each op that reads one of the inputs, or a copy of one. Its draws are its own."""

    def __init__(self, inputs: dict[int, str]) -> None:
        super().__init__()
        self._inputs, self._copies = inputs, []  # type: ignore[var-annotated]
        self._draws = own_draws()
        self.reads: list[tuple[Any, list[str]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._draws.call(func, args, kwargs)
        keys = [
            storage_id(x) for x in leaves((args, kwargs) if kwargs else args) if isinstance(x, torch.Tensor)
        ]
        names = [self._inputs[key] for key in keys if key in self._inputs]
        if names and not any(frame.f_code.co_name == _WARNER for frame, _ in traceback.walk_stack(None)):
            self.reads.append((func, names))
            if torch.is_tensor(result) and not result.is_floating_point():
                self._copies.append(result)  # so that no other tensor takes its place
                self._inputs.setdefault(storage_id(result), names[0])
        return result
