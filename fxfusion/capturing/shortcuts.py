"""Spares export the work whose results nobody reads."""

from __future__ import annotations

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from torch.export import exported_program
from torch.fx.experimental import proxy_tensor, symbolic_shapes

from fxfusion.support.patching import Patches
from fxfusion.support.torch_internals import (
    extract_tensor_metadata,
    graph_module_class,
    lazy_graph_module,
)

_torch_program_module = exported_program._create_graph_module_for_export
_torch_keeps_eager_operands = proxy_tensor._should_save_eager_input_vals
_torch_unbacked_paths = symbolic_shapes._free_unbacked_symbols_with_path
_is_exporting = ContextVar("is_exporting", default=False)


def _graph_module_class() -> Any:
    """Export generates and compiles the graph's Python code after each of its passes, and never runs it."""
    return lazy_graph_module._LazyGraphModule if _is_exporting.get() else graph_module_class()


def _tensor_metadata(*args: Any, **kwargs: Any) -> Any:
    """A node's ``tensor_meta`` repeats what its ``val`` says."""
    return None if _is_exporting.get() else extract_tensor_metadata(*args, **kwargs)


def _keeps_operands(target: Any, *args: Any) -> bool:
    """For Inductor, which gets a graph that is traced anew."""
    return not _is_exporting.get() and _torch_keeps_eager_operands(target, *args)


def _unbacked_paths(*args: Any, **kwargs: Any) -> Any:
    """Export searches each result for the sizes that depend on data, even if there are none."""
    return (
        {}
        if _is_exporting.get() and kwargs.get("pending") == set()
        else _torch_unbacked_paths(*args, **kwargs)
    )


def _program_module(root: Any, graph: Any) -> Any:
    return _graph_module_class()(root, graph) if _is_exporting.get() else _torch_program_module(root, graph)


_PATCHES = Patches(
    {
        (lazy_graph_module, "_get_graph_module_cls"): _graph_module_class,
        (exported_program, "_create_graph_module_for_export"): _program_module,
        (proxy_tensor, "_extract_tensor_metadata"): _tensor_metadata,
        (proxy_tensor, "_should_save_eager_input_vals"): _keeps_operands,
        (symbolic_shapes, "_free_unbacked_symbols_with_path"): _unbacked_paths,
    }
)


def shortcuts() -> AbstractContextManager[None]:
    """Goes around an export. Other threads trace as ever."""
    return _PATCHES.setting(_is_exporting, True)
