"""Spares export the work whose results nobody reads."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch.fx.experimental import proxy_tensor

from fxfusion.support.patching import Patches
from fxfusion.support.torch_internals import (
    extract_tensor_metadata,
    graph_module_class,
    lazy_graph_module,
)

_is_exporting = ContextVar("is_exporting", default=False)


def _graph_module_class() -> Any:
    """Export generates and compiles the graph's Python code after each of its passes, and never runs it."""
    return lazy_graph_module._LazyGraphModule if _is_exporting.get() else graph_module_class()


def _tensor_metadata(*args: Any, **kwargs: Any) -> Any:
    """A node's ``tensor_meta`` repeats what its ``val`` says."""
    return None if _is_exporting.get() else extract_tensor_metadata(*args, **kwargs)


_PATCHES = Patches(
    {
        (lazy_graph_module, "_get_graph_module_cls"): _graph_module_class,
        (proxy_tensor, "_extract_tensor_metadata"): _tensor_metadata,
    }
)


@contextmanager
def shortcuts() -> Iterator[None]:
    """Goes around an export. Other threads trace as ever."""
    token = _is_exporting.set(True)
    try:
        with _PATCHES:
            yield
    finally:
        _is_exporting.reset(token)
