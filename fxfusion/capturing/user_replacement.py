"""Records a user's replacement, whose Python may do more than compute: hold state, train, or bring a backward."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any

import torch
from torch import fx, nn
from torch.autograd.function import FunctionCtx, FunctionMeta

from fxfusion.capturing.keeping import record_kept
from fxfusion.capturing.recorder import Recorder
from fxfusion.errors import Refused
from fxfusion.ir import aliasing, effects
from fxfusion.ir.constants import written_arguments
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import leaves, map_leaves
from fxfusion.ir.value import Value, active_recorder
from fxfusion.support.module_copies import has_hooks, isolated_copy
from fxfusion.support.patching import Patches
from fxfusion.support.torch_internals import (
    DisableTorchFunction,
    OpOverload,
    any_autocast_enabled,
    storage_id,
)

_LOOKS_ONLY = (
    "__get__",
    "__getitem__",
    "size",
    "dim",
    "numel",
    "view",
    "reshape",
    "split",
    "chunk",
    "unbind",
)


class _WritesState(Refused):
    def __init__(self) -> None:
        super().__init__(
            "the replacement writes to a tensor that outlives it; hold that in a module, and call keep(module)"
        )


class UserReplacementRecorder(Recorder):
    def __init__(self, graph: Graph, keeps_draws: bool) -> None:
        super().__init__(graph, "replacement", keeps_draws)
        self._made: set[int] = set()  # the memory of the real tensors that the code being recorded has made
        self._blank: set[int] = set()  # of those, what torch.empty gave and nothing has been done with
        self._in_module = False
        # By id, each real tensor that was computed from a parameter: it, its call, and its place among the results.
        self._recipes: dict[int, tuple[torch.Tensor, Callable[..., Any], Any, Any, int]] = {}
        self._replayed: dict[int, fx.Node] = {}

    @contextmanager
    def active(self) -> Iterator[Recorder]:
        # With gradients on, a no_grad block in the replacement shows.
        with nullcontext() if self.graph.frozen else torch.enable_grad(), _CALLS_WATCHED, super().active():
            yield self

    def run_at_once(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self._in_module and any(map(self._outlives, written_arguments(function, args, kwargs))):
            raise _WritesState
        result = function(*args, **kwargs)
        given = [leaf for leaf in leaves((args, kwargs)) if torch.is_tensor(leaf)]
        trains = not self.graph.frozen and torch.is_grad_enabled() and any(map(self._has_gradient, given))
        with DisableTorchFunction():
            old, name = {storage_id(tensor) for tensor in given}, getattr(function, "__name__", "")
            self._blank -= set() if name in _LOOKS_ONLY else old
            self._blank |= {storage_id(result)} if function is torch.empty and not given else set()
            for place, tensor in enumerate(leaves(result)):
                if torch.is_tensor(tensor):
                    self._made |= {storage_id(tensor)} - old
                    if trains and tensor.grad_fn is not None and not any(tensor is each for each in given):
                        self._recipes[id(tensor)] = tensor, function, args, kwargs, place
        return result

    def _outlives(self, item: Any) -> bool:
        with DisableTorchFunction():
            return torch.is_tensor(item) and storage_id(item) not in self._made

    def _has_gradient(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or id(tensor) in self._recipes

    def must_record(self, function: Any, args: Any, kwargs: Any) -> bool:
        changed = not self.graph.frozen and any(
            id(x) in self._recipes for x in written_arguments(function, args, kwargs)
        )
        return changed or super().must_record(function, args, kwargs)

    def tensor(self, held: torch.Tensor) -> fx.Node:
        """What was computed from a parameter is computed again in the graph, or the parameter would not train."""
        if id(held) not in self._recipes:
            return super().tensor(held)
        if id(held) not in self._replayed or self._replayed[id(held)] not in self.graph:
            _, function, args, kwargs, place = self._recipes[id(held)]
            args, kwargs = map_leaves(
                (args, kwargs), lambda x: self.graph.value(self.unwrap(x)) if torch.is_tensor(x) else x
            )
            with torch.enable_grad():
                self._replayed[id(held)] = leaves(self.call(function, args, kwargs))[place].node
        return self._replayed[id(held)]

    def new_copy(self, whole: torch.Tensor) -> fx.Node:
        with DisableTorchFunction():
            is_blank, sizes = storage_id(whole) in self._blank, (list(whole.shape), list(whole.stride()))
            options = {"dtype": whole.dtype, "device": whole.device}
        return (
            self.record(torch.ops.aten.empty_strided.default, sizes, options).node
            if is_blank
            else super().new_copy(whole)
        )

    def own(self, target: Any) -> Any:
        node = target if isinstance(target, fx.Node) else self.unwrap(target)
        if isinstance(node, fx.Node) and node.op == "get_attr" and self._outlives(node.meta["attribute"]):
            raise _WritesState
        return super().own(target)

    def record(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any_autocast_enabled():
            raise Refused(
                "the replacement enters torch.autocast, which is not recorded; cast its operands instead"
            )
        if not (self.graph.frozen or torch.is_grad_enabled() or op is torch.ops.aten.detach.default):
            if op._schema.is_mutable:
                raise Refused("the replacement writes to a value under no_grad; compute a new one instead")
            args, kwargs = map_leaves((args, kwargs), self._detached)
        return super().record(op, args, kwargs)

    def _detached(self, leaf: Any) -> Any:
        is_tensor = isinstance(leaf, fx.Node) and (
            torch.is_tensor(leaf.meta.get("val")) or leaf.meta.get("kind") == "tensor"
        )
        return self.record(torch.ops.aten.detach.default, (leaf,), {}).node if is_tensor else leaf

    def call_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Traces a module that only computes. One that has hooks, or changes itself, stays whole."""
        if self._in_module:
            return _MODULE_CALL(module, *args, **kwargs)
        if not any(map(has_hooks, module.modules())):
            mark, outer, self._made, self._in_module = len(self.created), self._made, set(), True
            try:
                return self._trace_copy(module, args, kwargs, mark)
            except _WritesState:
                self.undo(mark)
            finally:
                self._made, self._in_module = outer | self._made, False
        return record_kept(self, module, args, kwargs)

    def _trace_copy(self, module: nn.Module, args: Any, kwargs: Any, mark: int) -> Any:
        with isolated_copy(module, lambda tensor: tensor) as copy:
            result = _MODULE_CALL(copy.module, *args, **kwargs)
            changed = copy.has_changed()
        written = (operand for node in self.created[mark:] for operand in effects.written_operands(node))
        if changed or any(root.op == "get_attr" for operand in written for root in aliasing.roots(operand)):
            raise _WritesState
        return result


def _recorder_for(args: Any, kwargs: Any) -> UserReplacementRecorder | None:
    recorder = active_recorder.get()
    if isinstance(recorder, UserReplacementRecorder) and any(
        isinstance(x, Value) for x in leaves((args, kwargs))
    ):
        return recorder
    return None


_MODULE_CALL = nn.Module._call_impl


def _call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    recorder = _recorder_for(args, kwargs)
    return recorder.call_module(module, args, kwargs) if recorder else _MODULE_CALL(module, *args, **kwargs)


def _attribute_of_function(function: Any, name: str) -> Any:
    """``apply`` may have been looked up long ago, but it looks ``forward`` up on each call."""
    found = type.__getattribute__(function, name)
    if name != "forward" or not isinstance(active_recorder.get(), UserReplacementRecorder):
        return found

    @wraps(found)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if (recorder := _recorder_for(args, kwargs)) is None:
            return found(*args, **kwargs)
        with torch.enable_grad():
            operands = args[1:] if isinstance(args[0], FunctionCtx) else args
            return record_kept(recorder, function.apply, operands, kwargs)

    return forward


# Neither a module's call nor an autograd.Function's goes through __torch_function__.
_CALLS_WATCHED = Patches(
    {(nn.Module, "_call_impl"): _call_module, (FunctionMeta, "__getattribute__"): _attribute_of_function}
)
