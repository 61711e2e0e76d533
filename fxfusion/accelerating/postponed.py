"""Notes the calls of parts during an eager call, so that their graphs can be built as soon as it has ended.

A first call that fills a cache or warns has to run as it is. Without the notes, the next one would wait for a build.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from fxfusion.accelerating.calls import Call

MAX_KEPT_BYTES = 1 << 28  # of the inputs of inner parts, which eager would have freed


@dataclass
class Noted:
    part: Any
    calls: Sequence[Call]  # the ways to take it
    has_gradients: bool = field(default_factory=torch.is_grad_enabled)
    inner: list[Noted] = field(default_factory=list)  # which get their turn if none of those has a graph


class Notes:
    def __init__(self, part: Any, calls: Sequence[Call]) -> None:
        self.outermost = self._current = Noted(part, calls)
        self._stores = [store for call in calls for _, store in call.caches]
        self._seen: dict[Hashable, Noted] = {}
        self._bytes = 0
        _read_caches(calls)

    @contextmanager
    def inside(self, part: Any, calls: Sequence[Call] | None) -> Iterator[None]:
        """Goes around the eager call of an inner part. ``calls`` is None if nothing in it would get a graph."""
        outer = self._current
        self._current = Noted(part, ()) if calls is None else self._noted(part, calls)
        try:
            yield
        finally:
            self._current = outer

    def _noted(self, part: Any, calls: Sequence[Call]) -> Noted:
        # A cache that is half updated is one that a layer takes, and such a part gets no graph.
        calls = [call for call in calls if all(store in self._stores for _, store in call.caches)]
        key = id(self._current), part, *((x.key, *x.numbers, *(y.shape for y in x.tensors)) for x in calls)
        if key not in self._seen:
            self._bytes += sum(x.nbytes for call in calls[:1] for x in call.tensors)
            if self._bytes > MAX_KEPT_BYTES:
                return Noted(part, ())
            _read_caches(calls)
            self._seen[key] = Noted(part, calls)
            self._current.inner.append(self._seen[key])
        return self._seen[key]


def _read_caches(calls: Sequence[Call]) -> None:
    """Before the eager call changes them."""
    for call in calls:
        _ = call.inputs
