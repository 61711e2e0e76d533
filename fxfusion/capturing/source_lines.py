"""Has export record the model's own lines, those inside helper functions too.

Left to itself it keeps only the frames named ``forward``, and formats the whole stack for each node to find them.
"""

from __future__ import annotations

import inspect
import linecache
from functools import cache
from typing import Any

import torch.export
from torch import fx
from torch.fx.proxy import TracerBase

from fxfusion.ir.provenance import is_library
from fxfusion.support.patching import Patches

_create_node = TracerBase.create_node
_EXPORT = inspect.unwrap(torch.export.export).__code__
_is_library = cache(is_library)
_WRAPPER = ("<string>", "<lambda>")  # torch generates it round the model


def _own_frames() -> str | None:
    """As a traceback lists them, from the call of export inwards."""
    entries, frame = [], inspect.currentframe()
    while frame is not None and (code := frame.f_code) is not _EXPORT:
        if not _is_library(file := code.co_filename) and (file, code.co_name) != _WRAPPER:
            line = linecache.getline(file, number := frame.f_lineno, frame.f_globals).strip()
            entries.append(f'File "{file}", line {number}, in {code.co_name}\n    {line}')
        frame = frame.f_back
    return "\n  ".join(reversed(entries)) or None


class _ModuleStack(dict[str, tuple[str, str]]):
    """In its final form. Export would map over a plain dict to get there, which takes longer than making the node."""


def source_of_call(tracer: Any) -> dict[str, Any]:
    """The meta that says where the model is, for a node that does not go through the tracer."""
    stack = _ModuleStack(
        (key, (path.removeprefix("_export_root").removeprefix("."), f"{cls.__module__}.{cls.__qualname__}"))
        for key, (path, cls) in tracer.module_stack.items()
    )
    return {"nn_module_stack": stack, "stack_trace": _own_frames()}


def _create_node_with_lines(tracer: TracerBase, *args: Any, **kwargs: Any) -> fx.Node:
    wanted, tracer.record_stack_traces = tracer.record_stack_traces, False
    try:
        node = _create_node(tracer, *args, **kwargs)
    finally:
        tracer.record_stack_traces = wanted
    if wanted and node.op.startswith("call_") and not node.stack_trace:
        node.stack_trace = _own_frames()
    return node


OWN_SOURCE_LINES = Patches({(TracerBase, "create_node"): _create_node_with_lines})
