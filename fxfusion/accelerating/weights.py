"""The snapshot of a model's tensors, on which every write shows in a version counter."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from fxfusion.ir.constants import OrdinaryData, has_data
from fxfusion.support.torch_internals import copy_on_write, storage_id

MIN_LAZY_BYTES = 1 << 16
_DATA: Any = torch.Tensor.data
_GRAD: Any = torch.Tensor.grad


class Counted(OrdinaryData):
    """torch counts no write through ``.data``. These tensors do. Their copies and results are plain ones."""

    __torch_function__: Any = nn.Parameter.__torch_function__

    @property
    def data(self: Any) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self: Any, new: torch.Tensor) -> None:
        if _place(new) != _place(self):  # Module.to() assigns even where it converts nothing
            _DATA.__set__(self, new)
            torch.autograd.graph.increment_version(self)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(plain(self), memo)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)

    def __repr__(self: Any) -> str:
        return repr(plain(self))


class CountedParameter(Counted, nn.Parameter):  # type: ignore[misc]
    """Those of one model share their version counter, so one look tells whether any has changed."""

    counter: torch.Tensor | None = None
    # Fused optimisers do not count their writes, but they read the gradients first. This counts that.
    steps = torch.empty(0)

    @property
    def grad(self) -> torch.Tensor | None:
        if (gradient := _GRAD.__get__(self)) is not None:
            torch.autograd.graph.increment_version(self.steps)
        return gradient  # type: ignore[no-any-return]

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        _GRAD.__set__(self, gradient)

    @grad.deleter
    def grad(self) -> None:
        _GRAD.__delete__(self)


class CountedTensor(Counted, torch.Tensor):  # type: ignore[misc]
    pass


def _place(tensor: torch.Tensor) -> Any:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        return None
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """An ordinary tensor on the same memory."""
    if isinstance(tensor, CountedParameter):
        return nn.Parameter(tensor.detach(), tensor.requires_grad)
    return tensor.detach() if isinstance(tensor, CountedTensor) else tensor


def counters_of(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Tensors of which one has a new version whenever this one has been written."""
    if isinstance(tensor, CountedParameter):
        return tensor if tensor.counter is None else tensor.counter, tensor.steps
    return () if tensor.is_inference() else (tensor,)


def adopt(modules: Iterable[nn.Module]) -> None:
    """Counts the writes to tensors that these modules were given after the snapshot, too."""
    for module in modules:
        tables: list[dict[str, Any]] = [module._parameters, module._buffers, vars(module)]
        for held in (each for table in tables for each in table.values()):
            if has_data(held) and not isinstance(held, Counted) and not held.is_inference():
                held.__class__ = CountedParameter if isinstance(held, nn.Parameter) else CountedTensor


class Snapshot:
    """Gives the copy of each of a model's tensors. Those that share memory still do."""

    def __init__(self, model: nn.Module) -> None:
        # Matrix products and look-ups are known to read a copy-on-write tensor without copying it.
        matrices: list[Any] = [module._parameters.get("weight") for module in model.modules()]
        self._matrices = {storage_id(each) for each in matrices if _is_large_matrix(each)}
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._counter, self._steps = torch.empty(0), torch.empty(0)

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        original = plain(tensor)
        if not has_data(original) or original.is_nested or original.is_conj() or original.is_neg():
            return original if original.is_mkldnn else copy.deepcopy(original)
        data = torch.empty(0, dtype=original.dtype, device=original.device)
        data.set_(self._storage(original), original.storage_offset(), original.shape, original.stride())
        if not isinstance(original, nn.Parameter):
            twin: Any = torch.Tensor._make_subclass(CountedTensor, data, original.requires_grad)
        else:
            twin = CountedParameter(self._counter, requires_grad=False)
            _DATA.__set__(twin, data)  # which leaves the counter as it is
            twin.requires_grad_(original.requires_grad)
        vars(twin).update(vars(tensor))  # libraries mark tensors, as already initialised for example
        if isinstance(twin, CountedParameter):
            twin.counter, twin.steps = self._counter, self._steps
        return twin

    def _storage(self, tensor: torch.Tensor) -> torch.UntypedStorage:
        key, storage = storage_id(tensor), tensor.untyped_storage()
        if key not in self._storages:
            whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            # Memory that torch does not own alone, such as a file's or NumPy's, may change unseen.
            if key not in self._matrices or not storage.resizable() or storage.is_shared():
                whole = whole.clone()
            self._storages[key] = (copy_on_write(whole) if key in self._matrices else whole).untyped_storage()
        return self._storages[key]


def _is_large_matrix(weight: Any) -> bool:
    if not has_data(weight):
        return False
    return weight.is_cpu and weight.ndim == 2 and weight.nbytes >= MIN_LAZY_BYTES and not weight.is_pinned()
