"""Holds a weight once, however many of a model's graphs have it."""

from __future__ import annotations

import hashlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from fxfusion.ir.constants import has_data
from fxfusion.support.forks import awaited_by_forks

# Passes fold and merge weights anew for each graph, so only their contents tell that two are the same.
_HELD: weakref.WeakValueDictionary[Hashable, torch.Tensor] = weakref.WeakValueDictionary()
_LOCK = awaited_by_forks(threading.Lock())
_SHARING = ContextVar("sharing", default=False)


@contextmanager
def sharing_weights() -> Iterator[None]:
    """Modules that are built in this block share equal weights, so nobody may write to theirs."""
    token = _SHARING.set(True)
    try:
        yield
    finally:
        _SHARING.reset(token)


def shared(weight: torch.Tensor, form: Hashable, make: Callable[[], torch.Tensor]) -> torch.Tensor:
    """What ``make`` gives for this weight, or what an earlier call gave for an equal one in the same form."""
    if not (_SHARING.get() and has_data(weight) and weight.is_cpu):
        return make()
    # NumPy would take the seal off a watched tensor, so it reads a copy.
    dense = weight.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
    digest = hashlib.sha256(dense.view(-1).view(torch.uint8).numpy().data).digest()
    key = form, weight.dtype, weight.shape, weight.stride(), digest
    del dense
    with _LOCK:
        if (held := _HELD.get(key)) is None:
            held = _HELD[key] = make()
    return held
