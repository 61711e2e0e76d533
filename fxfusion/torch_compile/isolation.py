"""Keeps the modes that are on inside torch.compile away from passes, which compute with real constants."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch._guards import tracing
from torch._subclasses.fake_tensor import unset_fake_temporarily

from fxfusion.support.torch_internals import without_autocast


@contextmanager
def isolated() -> Iterator[None]:
    with tracing(None), unset_fake_temporarily(), without_autocast():
        yield
