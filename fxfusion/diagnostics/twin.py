"""Calls a throwaway copy of a module, which reads the module's large tensors where they lie."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from fxfusion.diagnostics.dry_run import DryRun
from fxfusion.diagnostics.observation import Call, Stage
from fxfusion.ir.constants import has_data
from fxfusion.ir.read_only import WritesSharedMemory
from fxfusion.support.module_copies import isolated_copy
from fxfusion.support.torch_internals import autocast_kept, pytree, storage_id

T = TypeVar("T")
_SMALL = 1 << 16  # bytes. Counters and statistics are cheaper to copy than to find out about by a first try.
# Which tensors are copied. Each rule is tried once the one before it has left out a tensor that gets written.
_COPIED: tuple[Callable[[torch.Tensor], bool], ...] = (
    lambda x: not isinstance(x, nn.Parameter) and x.untyped_storage().nbytes() <= _SMALL,
    lambda x: not isinstance(x, nn.Parameter),
    lambda x: True,
)


class Twin:
    """Unlike a Checkpoint, it never touches the module, which other threads may be using, and keeps no weights.

    A module that is known to change nothing needs no copy: pass ``is_pure``.
    """

    def __init__(self, module: nn.Module, alone: bool, is_pure: bool = False) -> None:
        self.module, self._alone, self._is_pure = module, alone, is_pure
        self._rule = 0

    def run(self, work: Callable[[Stage], T], seed: int = 0) -> T:
        while True:
            try:
                with (
                    torch.set_grad_enabled(torch.is_grad_enabled()),
                    autocast_kept(),
                    self._staged(seed) as stage,
                ):
                    return work(stage)
            except WritesSharedMemory:
                self._rule += 1

    @contextmanager
    def _staged(self, seed: int) -> Iterator[Stage]:
        tensors = _Tensors(_COPIED[self._rule])
        mode = DryRun(seed, tensors.shared, self._alone)
        if self._is_pure:
            yield Stage(self.module, mode, tensors.inputs, lambda tensor: False)
            return
        with isolated_copy(self.module, tensors.convert) as made:
            yield Stage(made.module, mode, tensors.inputs, tensors.has_changed)


class _Tensors:
    """The twin's tensors. Each is a new leaf, so the caller's get no gradient and their hooks no call."""

    def __init__(self, is_copied: Callable[[torch.Tensor], bool]) -> None:
        self._is_copied = is_copied
        self.shared: set[int] = set()
        self._memo: dict[Any, Any] = {}
        self._originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def convert(self, tensor: torch.Tensor, memo: dict[Any, Any] | None = None) -> torch.Tensor:
        if tensor.is_mkldnn:
            return tensor  # a packed weight
        twin = tensor.detach()
        if not has_data(tensor) and self._is_copied is not _COPIED[-1]:
            self.shared.add(storage_id(twin))
        elif self._is_copied(tensor):
            twin = copy.deepcopy(twin, self._memo if memo is None else memo)
        else:
            self.shared.add(storage_id(twin))
        if isinstance(tensor, nn.Parameter):
            twin = nn.Parameter(twin, requires_grad=False)
        twin.requires_grad_(tensor.requires_grad and not twin.is_inference())
        self._originals[id(twin)] = twin, tensor
        return twin

    def inputs(self, call: Call) -> Call:
        memo: dict[Any, Any] = {}
        return pytree.tree_map_only(torch.Tensor, lambda x: self.convert(x, memo), call)  # type: ignore[no-any-return]

    def has_changed(self, tensor: torch.Tensor) -> bool:
        if id(tensor) not in self._originals:
            return True
        original = self._originals[id(tensor)][1]
        if storage_id(tensor) in self.shared:
            return False
        return tensor.shape != original.shape or not torch.equal(_bytes(tensor), _bytes(original))


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """So that a NaN equals itself."""
    return tensor.detach().resolve_conj().resolve_neg().flatten().contiguous().view(torch.uint8)
