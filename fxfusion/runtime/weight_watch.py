"""Notices every change to some tensors, whatever made it.

Version counters miss writes through ``.data``, NumPy, fused optimisers and batch norm, so this goes by the bytes. A
watch takes a digest of each tensor, and then has two proofs that the digest still holds:

- Memory of our own is *sealed*: marked as copy-on-write, with nobody to share it with. torch takes the mark off before
  it lets anything write, which neither copies nor moves the memory. An op of another thread that was already writing
  leaves the mark on, but raises the tensor's version when it ends.
- Any other memory is compared with a copy. That is the caller's memory, shared memory, and memory that someone
  such as NumPy holds a pointer to.

A proof may fail although nothing was written, as when a tensor is saved. The digests of a new watch tell.
"""

from __future__ import annotations

import ctypes
import hashlib
import operator
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from fxfusion.support.forks import at_fork
from fxfusion.support.torch_internals import DisableTorchFunctionSubclass, copy_on_write, is_copy_on_write

# Comparing so few bytes costs next to nothing. It also leaves buffers free to grow: in torch 2.14, memory that
# was sealed when ``resize_`` made it larger refuses all writes.
MAX_UNSEALED_BYTES = 1 << 14
BYTES_PER_THREAD = 1 << 22  # that make it worth starting one for digests
_address: Any = torch._C._data_address  # type: ignore[attr-defined]
_Guards: Any = torch._C._dynamo.guards.TensorGuards
_offset = torch.Tensor.storage_offset
_version = operator.attrgetter("_version")
_LOCK = threading.RLock()


def _renew_lock() -> None:
    global _LOCK
    _LOCK = threading.RLock()


at_fork(after_in_child=_renew_lock)


class _Seal:
    """What is known of a storage for as long as it keeps its mark, and its tensors their versions."""

    def __init__(self, counters: Sequence[torch.Tensor]) -> None:
        self.counters, self.versions = counters, [*map(_version, counters)]
        self.digests: dict[tuple[int, int], bytes] = {}  # by the span of bytes
        self.is_lent = False  # someone took a pointer just before the mark was set
        self.watches: weakref.WeakSet[WeightWatch] = weakref.WeakSet()

    @property
    def is_sound(self) -> bool:
        return not self.is_lent and [*map(_version, self.counters)] == self.versions


class _Copy(bytearray):
    """Unlike its base, it can be weakly referenced."""


_SEALS: weakref.WeakKeyDictionary[torch.UntypedStorage, _Seal] = weakref.WeakKeyDictionary()
_GROWING: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_COPIES: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()  # all watches share equal ones


def can_watch(tensor: torch.Tensor) -> bool:
    """True for a dense tensor that holds its own data."""
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)
    )


def leave_unsealed(tensor: torch.Tensor) -> None:
    """For a tensor that may be resized."""
    _GROWING.add(tensor.untyped_storage())


def _may_seal(storage: torch.UntypedStorage) -> bool:
    return storage.nbytes() > MAX_UNSEALED_BYTES and storage not in _GROWING


def seal(tensor: torch.Tensor, counters: Sequence[torch.Tensor] = ()) -> bool:
    """For memory that nobody holds a pointer to. False if it has to be compared instead.

    ``counters`` have the versions of the tensors through which other threads may be writing.
    """
    storage = tensor.untyped_storage()
    if not _may_seal(storage):
        return False
    with _LOCK:
        for watch in _SEALS[storage].watches if storage in _SEALS else ():
            watch.is_stale = True  # the new mark says nothing of what happened since the old one
        try:
            copy_on_write(tensor.detach())
        except RuntimeError:  # torch does not own this memory alone
            _SEALS.pop(storage, None)
            return False
        _SEALS[storage] = _Seal(counters)
    return True


class WeightWatch:
    """Holds the tensors weakly. Of those that were never sealed, it seals only the ones in ``own``."""

    def __init__(self, tensors: Sequence[torch.Tensor], own: Iterable[torch.Tensor] = ()) -> None:
        self.is_stale = False
        # Kept so that no other takes their addresses.
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        self._sealed: list[int] = []
        self._lent: list[list[int]] = []  # tensors on one storage, to be sealed once nobody else holds it
        self._views: list[memoryview] = []
        self._copies: list[_Copy] = []
        self._on_devices: list[tuple[int, torch.Tensor]] = []
        # Equal for tensors that give equal answers.
        self.contents: list[Any] = [None] * len(tensors)
        owned, groups = {*map(id, own)}, defaultdict(list)
        for position, storage in enumerate(self._storages):
            groups[storage].append(position)
        with _LOCK, DisableTorchFunctionSubclass():
            self._addresses, self._offsets = [*map(_address, tensors)], [*map(_offset, tensors)]
            self._guards = _guards(tensors)
            seals: dict[int, _Seal] = {}
            for storage, group in groups.items():
                is_own = storage in _SEALS or all(id(tensors[position]) in owned for position in group)
                if is_own and (held := self._seal_of(tensors, group)):
                    seals |= dict.fromkeys(group, held)
            distinct = dict.fromkeys(seals.values())
            self._counters = [counter for held in distinct for counter in held.counters]
            self._versions = [version for held in distinct for version in held.versions]
            _digest_ahead([(held, tensors[position]) for position, held in seals.items()])
            for position, x in enumerate(tensors):
                held = seals.get(position)
                digest = self._read_sealed(x, position, held) if held else self._read_open(x, position)
                self.contents[position] = _layout(x), digest

    def _seal_of(self, tensors: Sequence[torch.Tensor], group: list[int]) -> _Seal | None:
        first, storage = tensors[group[0]], self._storages[group[0]]
        if storage in _SEALS and _SEALS[storage].is_sound and is_copy_on_write(first):
            return _SEALS[storage]
        if not _may_seal(storage):
            return None
        counters = _counters([tensors[position] for position in group])
        if not counters and threading.active_count() > 1:
            return None  # nothing would show a write that is under way
        if _are_alone(tensors, group):
            if not seal(first, counters):
                return None
            if _are_alone(tensors, group):
                return _SEALS[storage]
            _SEALS[storage].is_lent = True
        self._lent.append(group)
        return None

    def _read_sealed(self, tensor: torch.Tensor, position: int, held: _Seal) -> bytes:
        held.watches.add(self)
        self._sealed.append(position)
        if (span := _span(tensor)) not in held.digests:
            held.digests[span] = _digest(_view(tensor) if tensor.is_cpu else _bytes(tensor))
        return held.digests[span]

    def _read_open(self, tensor: torch.Tensor, position: int) -> bytes:
        copy: Any = _Copy(_view(tensor)) if tensor.is_cpu else _bytes(tensor).clone()
        digest = _digest(copy)
        copy = _COPIES.setdefault((digest, tensor.device), copy)
        if tensor.is_cpu:
            self._views.append(_view(tensor))
            self._copies.append(copy)
        else:
            self._on_devices.append((position, copy))
        return digest

    def holds(self, tensors: Sequence[torch.Tensor]) -> bool:
        """True only if nothing has changed. It runs before every call, so its loops are in C."""
        try:
            if [*map(_address, tensors)] != self._addresses or [*map(_offset, tensors)] != self._offsets:
                return False
        except RuntimeError:  # one has been swapped for a tensor without a storage
            return False
        # The guards also fail for what does not matter, such as inference mode.
        if not self._guards.check(*tensors):
            if [*map(_layout, tensors)] != [layout for layout, _ in self.contents]:
                return False
            self._guards = _guards(tensors)
        return (
            all(map(is_copy_on_write, map(tensors.__getitem__, self._sealed)))
            and not self.is_stale
            and [*map(_version, self._counters)] == self._versions
            and all(map(operator.eq, self._copies, self._views))
            and all(torch.equal(_bytes(tensors[position]), copy) for position, copy in self._on_devices)
            and not any(_are_alone(tensors, group) for group in self._lent)
        )


def _layout(tensor: torch.Tensor) -> Any:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg()


def _guards(tensors: Sequence[torch.Tensor]) -> Any:
    """Dynamo's check of the layouts of many tensors, in one call."""
    return _Guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


@torch.inference_mode(False)
def _counters(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Empty tensors that share their versions. There are none if one has no version, as an inference tensor has not."""
    if any(x.is_inference() for x in tensors):
        return []
    counters = [x.detach() for x in tensors]
    try:
        for counter in counters:
            _version(counter)
            counter.data = counter.new_empty(0)
    except RuntimeError:  # it was an inference tensor before it got other data
        return []
    return counters


def _are_alone(tensors: Sequence[torch.Tensor], group: list[int]) -> bool:
    """Whoever keeps a pointer, such as NumPy or DLPack, keeps the storage or a tensor on it too.

    So does a running op, unless it was handed the tensor as a plain argument.
    """
    members = {id(tensors[position]): tensors[position] for position in group}.values()
    return all(map(_is_alone, members)) and storage_users(tensors[group[0]]) == len(members)


def storage_users(tensor: torch.Tensor) -> int:
    """How many tensors, or slices of the storage, are on this one's memory."""
    storage = tensor.untyped_storage()  # which is one more
    return torch._C._storage_Use_Count(storage._cdata) - 1  # type: ignore[no-any-return]


def _is_alone(tensor: Any) -> bool:
    if tensor._use_count() == 1:
        return True
    if not (tensor.requires_grad and tensor.is_leaf) or tensor.is_inference():
        return False
    with torch.inference_mode(False):
        edge = get_gradient_edge(tensor)  # autograd's one reference, which is now sure to exist
    return edge is not None and tensor._use_count() == 2


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """Where the tensor starts and ends in its storage, which may have been shrunk under it."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    start, width = int(tensor.storage_offset()), tensor.element_size()
    end = min((start + last + 1) * width if tensor.numel() else 0, tensor.untyped_storage().nbytes())
    return min(start * width, end), end


def _view(tensor: torch.Tensor) -> memoryview:
    """Unlike NumPy, this leaves the seal on and the storage resizable."""
    start, end = _span(tensor)
    return memoryview((ctypes.c_char * (end - start)).from_address(_address(tensor) + start))


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    start, end = _span(tensor)
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())[start:end]


def _digest_ahead(sealed: Sequence[tuple[_Seal, torch.Tensor]]) -> None:
    """Takes the missing digests on as many threads as torch may use, since hashing releases the GIL."""
    views = {(held, _span(x)): _view(x) for held, x in sealed if x.is_cpu and _span(x) not in held.digests}
    pending = iter(sorted(views.items(), key=lambda pair: -len(pair[1])))

    def work() -> None:
        for (held, span), view in pending:
            held.digests[span] = _digest(view)

    count = min(torch.get_num_threads(), sum(map(len, views.values())) // BYTES_PER_THREAD)
    others = []
    try:
        with suppress(RuntimeError):  # no thread can be started, as at exit
            for _ in range(count - 1):
                others.append(thread := threading.Thread(target=work))
                thread.start()
        work()
    finally:
        for thread in filter(threading.Thread.is_alive, others):
            thread.join()


def _digest(data: Any) -> bytes:
    if torch.is_tensor(data):
        data = data.cpu().numpy().data
    return hashlib.sha256(data).digest()
