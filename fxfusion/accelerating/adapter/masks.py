"""Checks that a mask of ones means the same to a decoder as no mask."""

from __future__ import annotations

import copy
import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from fxfusion.accelerating.adapter.decoders import IDS, MASK, Respelt, with_mask_cut
from fxfusion.ir.literals import leaves
from fxfusion.support.comparison import difference
from fxfusion.support.randomness import own_draws
from fxfusion.support.reach import ATOMS
from fxfusion.support.torch_internals import QuietMode, pytree, storage_id

_TOKENS_TRIED = 4  # of a prompt
_TENSORS = (torch.Tensor, nn.Parameter)
_WARNER = "warn_if_padding_and_no_attention_mask"  # which looks for padding and does nothing else


class MaskCheck:
    """For the calls that one graph takes. Eager has to answer alike, and to read its inputs alike.

    A model that finds its padding itself may answer alike on one call, but it reads its inputs to do so.
    Where the graph gives the answer of eager without a mask, a run with one can add only its reads.
    """

    def __init__(self) -> None:
        self._agreed: dict[bool, list[Any]] = {}  # by whether the call was a prompt
        self._reads_with_mask: list[Any] | None = None  # the same in all calls, since one trace holds for all

    def note_agreement(self, is_prompt: bool, reads: list[Any]) -> None:
        """The graph has given the answer of a run without a mask, which made those reads."""
        self._agreed[is_prompt] = reads

    def passes(
        self, module: nn.Module, call: Respelt, is_prompt: bool, graphs_answer: Callable[[], Sequence[Any]]
    ) -> bool:
        left_out = max(0, call.given[IDS].shape[1] - _TOKENS_TRIED)
        kwargs = {
            name: x[..., : x.shape[-1] - left_out] if torch.is_tensor(x) else x
            for name, x in (call.given | {MASK: with_mask_cut(call.kwargs)[MASK]}).items()
        }

        @functools.cache
        def with_mask() -> tuple[list[Any], list[torch.Tensor]]:
            self._reads_with_mask, _ = found = _run(module, kwargs)
            return found

        if is_prompt in self._agreed and self._agreed[is_prompt] == with_mask()[0]:
            return True
        reads, answer = _run(module, kwargs | {MASK: None})
        if not left_out and reads == self._reads_with_mask and difference(answer, graphs_answer()) is None:
            return True
        return reads == with_mask()[0] and difference(answer, with_mask()[1]) is None


def _run(module: nn.Module, kwargs: dict[str, Any]) -> tuple[list[Any], list[torch.Tensor]]:
    given = {name: x.clone() if torch.is_tensor(x) else copy.deepcopy(x) for name, x in kwargs.items()}
    reads = InputReads()
    reads.watch(given)
    with torch.no_grad(), _Noting(reads):
        answer = type(module).forward(module, **given)
    return reads.ops, [*filter(torch.is_tensor, pytree.tree_leaves(answer))]


class InputReads:
    """Notes each op that reads one of the inputs, or a copy of one."""

    def __init__(self) -> None:
        self.watch({})

    def watch(self, kwargs: dict[str, Any]) -> None:
        """Starts afresh, for a call with these keywords."""
        self.ops: list[tuple[Any, list[str]]] = []
        self._names: dict[int, str] = {}  # by storage
        self._kept: list[torch.Tensor] = []  # so that no other tensor takes the place of one
        self._dtypes: set[torch.dtype] = set()
        for name, x in kwargs.items():
            if torch.is_tensor(x) and name != MASK:
                self._add(x, name)

    def _add(self, tensor: torch.Tensor, name: str) -> None:
        self._names.setdefault(storage_id(tensor), name)
        self._kept.append(tensor)
        self._dtypes.add(tensor.dtype)

    def _may_hold_one(self, operands: Any) -> bool:
        """Rules out most ops by their dtypes. It makes few calls, since a profiling hook may see each."""
        for x in operands:
            if type(x) in _TENSORS:
                if x.dtype in self._dtypes:
                    return True
            elif type(x) not in ATOMS and (type(x) is not list or self._may_hold_one(x)):
                return True
        return False

    def note(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        if not (kwargs or self._may_hold_one(args)):
            return
        keys = map(storage_id, filter(torch.is_tensor, leaves((args, kwargs))))
        names = [self._names[key] for key in keys if key in self._names]
        if names and not any(frame.f_code.co_name == _WARNER for frame, _ in traceback.walk_stack(None)):
            self.ops.append((op, names))
            if torch.is_tensor(result) and (
                not result.is_floating_point() or storage_id(result) in self._names
            ):
                self._add(result, names[0])


class _Noting(QuietMode):
    """Its draws are its own."""

    def __init__(self, reads: InputReads) -> None:
        super().__init__()
        self._reads, self._draws = reads, own_draws()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._draws.call(func, args, kwargs)
        self._reads.note(func, args, kwargs, result)
        return result
