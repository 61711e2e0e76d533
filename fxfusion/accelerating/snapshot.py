"""The copies of a model's tensors that an accelerated model gets."""

from __future__ import annotations

import copy
from functools import cached_property

import torch
from torch import nn

from fxfusion.capturing.python_state import class_words
from fxfusion.ir.constants import has_data
from fxfusion.runtime.weight_watch import leave_unsealed, seal
from fxfusion.support.reach import Reach
from fxfusion.support.torch_internals import storage_id


def may_resize(reach: Reach) -> bool:
    """Whether the code of the modules in it names a way to grow a tensor in place."""
    modules = (item for item in reach.objects.values() if issubclass(type(item), nn.Module))
    return not {"resize_", "resize_as_"}.isdisjoint(reach.words | class_words(modules))


class Snapshot:
    """Gives the copy of each tensor, in memory of our own. Those that share memory still do."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._storages: dict[int, torch.UntypedStorage] = {}

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        if not has_data(tensor) or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
            return tensor if tensor.is_mkldnn else copy.deepcopy(tensor)
        twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        twin.set_(self._storage(tensor), tensor.storage_offset(), tensor.shape, tensor.stride())
        if isinstance(tensor, nn.Parameter):
            twin = nn.Parameter(twin, requires_grad=False)
        vars(twin).update(vars(tensor))  # libraries mark tensors, as already initialised for example
        return twin.requires_grad_(tensor.requires_grad)

    @cached_property
    def _resizes(self) -> bool:
        return may_resize(Reach(self._model, through_code=True))

    def _storage(self, tensor: torch.Tensor) -> torch.UntypedStorage:
        if (key := storage_id(tensor)) not in self._storages:
            whole = (
                torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).clone()
            )
            if not isinstance(tensor, nn.Parameter) and self._resizes:
                leave_unsealed(whole)
            seal(whole)
            self._storages[key] = whole.untyped_storage()
        return self._storages[key]
