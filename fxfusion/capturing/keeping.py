"""``keep``: a call in a replacement that stays whole, with its state and its backward."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from fxfusion.capturing.recorder import Recorder, replacement_in_progress
from fxfusion.errors import ConfigError, Refused, first_line
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import SYMBOLIC, leaves, map_leaves
from fxfusion.ir.value import Value
from fxfusion.shapes.inference import CannotInfer
from fxfusion.shapes.layouts import axis_order
from fxfusion.shapes.propagation import infer_node
from fxfusion.support.module_copies import isolated_copy
from fxfusion.support.randomness import own_draws
from fxfusion.support.torch_internals import DisableTorchFunction, pytree


def keep(module: nn.Module) -> Callable[..., Any]:
    """In a replacement, ``keep(module)(x)`` calls this very module each time that the result runs."""
    if not isinstance(module, nn.Module):
        raise ConfigError(f"keep takes an nn.Module, not {type(module).__name__}")
    return lambda *args, **kwargs: record_kept(replacement_in_progress("keep"), module, args, kwargs)


def record_kept(recorder: Recorder, callee: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The callee gets copies, so whatever it writes to them or holds on to, the graph's own values are safe."""
    args, kwargs = map_leaves((args, kwargs), partial(_copied, recorder))
    meta = {"opaque": True, "kind": "any"}
    if isinstance(callee, nn.Module):
        node = recorder.graph.create(
            "call_module", "kept", args, kwargs, meta | {"attribute": callee, "kept": True}
        )
    else:
        node = recorder.graph.create("call_function", callee, args, kwargs, meta)
    recorder.created.append(node)
    try:
        with DisableTorchFunction():
            infer_node(recorder.graph, node, may_guard=False)
    except CannotInfer:
        node.meta["val"] = _tried_for_real(recorder.graph, callee, node)
    return _items(recorder, recorder.graph.value(node))


def _copied(recorder: Recorder, item: Any) -> Any:
    if isinstance(item, (Value, torch.Tensor)):
        item = recorder.graph.value(recorder.unwrap(item)).clone()
    return recorder.unwrap(item)


def _items(recorder: Recorder, whole: Value) -> Any:
    """The result with the nesting that the callee gives it."""
    val = whole.node.meta.get("val")
    if not isinstance(val, (tuple, list, dict)):
        return whole
    items = {}
    for key in val if isinstance(val, dict) else range(len(val)):
        meta = {"kind": "any"} if val[key] is None else {"val": val[key]}
        item = recorder.graph.create("call_function", operator.getitem, (whole.node, key), {}, meta)
        recorder.created.append(item)
        items[key] = None if val[key] is None else _items(recorder, recorder.graph.value(item))
    if isinstance(val, dict):
        return items
    return getattr(val, "_make", type(val))(items.values())


def _tried_for_real(graph: Graph, callee: Callable[..., Any], node: fx.Node) -> Any:
    """The fake result of code that reads its data, as an observer does, from runs of a copy on two sets of sizes."""
    inference = graph.inference
    assert inference is not None
    given = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    sizes = [
        size
        for leaf in leaves(given)
        for size in getattr(leaf, "shape", [leaf])
        if isinstance(size, SYMBOLIC)
    ]
    symbols = sorted({symbol for size in sizes for symbol in size.node.expr.free_symbols}, key=str)
    if any(size.node.hint is None for size in sizes):
        raise Refused("the sizes that the kept call gets depend on data")
    hints = {symbol: int(inference.symbols.env.backed_var_to_val[symbol]) for symbol in symbols}
    trials = [hints, {symbol: hint * (2 + place) for place, (symbol, hint) in enumerate(hints.items())}]
    with DisableTorchFunction():
        results = [_run(callee, inference.with_sizes(given, trial)) for trial in trials[: 1 + bool(symbols)]]

    def size_of(*found: int) -> Any:
        fitting = (
            size for size in sizes if found == tuple(size.node.expr.xreplace(trial) for trial in trials)
        )
        if (size := found[0] if len(set(found)) == 1 else next(fitting, None)) is None:
            raise Refused("the shape that the kept call gives cannot be told from those of its operands")
        return size

    def fake(*found: Any) -> Any:
        if not torch.is_tensor(first := found[0]):
            return first
        order = axis_order(first)
        return inference.dense(
            [*map(size_of, *(each.shape for each in found))], order, first.dtype, first.device
        )

    return pytree.tree_map(fake, *results)


def _run(callee: Callable[..., Any], given: Any) -> Any:
    def sample(fake: Any) -> Any:
        if not torch.is_tensor(fake):
            return fake
        real = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
        return real.uniform_(0.5, 1.5) if real.is_floating_point() else real.zero_()

    try:
        with torch.no_grad(), own_draws(), ExitStack() as stack:
            if isinstance(callee, nn.Module):
                callee = stack.enter_context(isolated_copy(callee, torch.clone)).module
            args, kwargs = map_leaves(given, sample)
            return callee(*args, **kwargs)
    except Exception as error:
        raise Refused(f"the kept call fails on values like its operands: {first_line(error)}") from error
