"""Keeps the ops in ``ops.NOT_AT_BUILD_TIME``, and by default those with lasting effects, from running."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from fxfusion.errors import FxFusionError
from fxfusion.ir import effects
from fxfusion.ir.graph import Graph
from fxfusion.ir.ops import op_name, overloads, target_name
from fxfusion.ir.traits import ops
from fxfusion.rewriting.replacement import Rewrite
from fxfusion.support.torch_internals import OpOverload, OpOverloadPacket

# The modules that a rewrite has put in the place of such an op, as an engine's region is.
_STANDS_FOR: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()


class MustNotRun(FxFusionError):
    def __init__(self, op: str) -> None:
        super().__init__(f"{op} must not run at build time")
        self.op = op


def check_ops(names: Iterable[str]) -> None:
    for name in names:
        if name in ops.NOT_AT_BUILD_TIME:
            raise MustNotRun(name)


def check_nodes(nodes: Iterable[fx.Node]) -> None:
    """Looks into branches and regions too."""
    for node in nodes:
        check_ops([op_name(node)])
        held = node.meta.get("attribute")
        if isinstance(held, Graph):
            check_nodes(held.fx.nodes)
        elif isinstance(held, nn.Module):
            check_module(held)


def check_module(module: nn.Module) -> None:
    for part in module.modules():
        if part in _STANDS_FOR:
            raise MustNotRun(_STANDS_FOR[part])
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                if node.op == "call_function":
                    _check_function(node.target)
                else:
                    check_ops([op_name(node)])


def _check_function(func: Any) -> None:
    op = overloads(func)[0] if isinstance(func, OpOverloadPacket) else func
    check_ops([target_name(op), getattr(func, "__name__", "")])


def check_rewrite(rewrite: Rewrite) -> None:
    """Checks both sides, and remembers the new modules that may have the op inside."""
    try:
        check_nodes(rewrite.boundary.members)
    except MustNotRun as refusal:
        calls = [node for node in rewrite.new_nodes if node.op == "call_module"]
        _STANDS_FOR.update({node.meta["attribute"]: refusal.op for node in calls})
        raise
    check_nodes(rewrite.new_nodes)


def outside_effect(nodes: Iterable[fx.Node]) -> str | None:
    """Why these nodes cannot be run on copies without anyone noticing, if they cannot."""
    for node in nodes:
        if isinstance(held := node.meta.get("attribute"), Graph):
            if found := outside_effect(held.fx.nodes):
                return found
        elif effects.is_opaque(node) and "bodies" not in node.meta and "made_by" not in node.meta:
            return f"{op_name(node)} is opaque, and may have any effect"
        elif isinstance(node.target, OpOverload) and effects.reaches_outside(node.target):
            return str(MustNotRun(op_name(node)))
    return None


def runs_python(node: fx.Node) -> bool:
    """True for an opaque call, and for a module that is not an engine's region."""
    return effects.is_opaque(node) or (node.op == "call_module" and "allocates" not in node.meta)


class _Watch(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Dynamo cannot trace the checks. They are made when its graph runs.
        if not torch.compiler.is_dynamo_compiling():
            _check_function(func)
            # The branches of a torch.cond run without modes.
            for body in (each for each in args if isinstance(each, fx.GraphModule)):
                check_module(body)
        return func(*args, **(kwargs or {}))


def watched() -> AbstractContextManager[Any]:
    """Goes around Python code, which has no nodes to check. Raises just before such an op would run."""
    return _Watch() if any(ops.NOT_AT_BUILD_TIME) else nullcontext()
