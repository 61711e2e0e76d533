"""The normaliser: records torch calls on graph values as ATen ops. Models, patterns and replacements share it."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch.distributed import _functional_collectives as functional_collectives
from torch.overrides import TorchFunctionMode

from fxfusion.capturing import queries, spellings
from fxfusion.capturing.binding import NUMBERS, bind, kind_of, resolve, result_kind
from fxfusion.capturing.functions import is_torch_code, ops_named, undispatched
from fxfusion.capturing.graph_writer import GraphWriter, Role
from fxfusion.errors import ConfigError, InferShapeError, Refused
from fxfusion.ir import effects, versions
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import SYMBOLIC, leaves, map_leaves
from fxfusion.ir.ops import overloads, overloads_named, pure_variant, registered_op, spelt_for, target_name
from fxfusion.ir.traits import ops
from fxfusion.ir.value import NotKnown, Value, active_recorder
from fxfusion.support.interrupts import interrupts_deferred
from fxfusion.support.patching import Patches
from fxfusion.support.torch_internals import (
    CustomOpDef,
    DisableTorchFunction,
    NewGuardError,
    OpOverload,
    OpOverloadPacket,
    storage_id,
)

aten = torch.ops.aten


def _waited_for(result: Any, wrap: Any = functional_collectives._maybe_wrap_tensor) -> Any:
    return torch.ops._c10d_functional.wait_tensor(result) if isinstance(result, Value) else wrap(result)


# As under torch's own tracers, a functional collective is waited for at once.
_WAITING = Patches({(functional_collectives, "_maybe_wrap_tensor"): _waited_for})


class _Interceptor(TorchFunctionMode):
    """Catches the calls that must be recorded although no graph value is among their arguments."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.recorder.must_record(func, args, kwargs):
            return self.recorder.call(func, tuple(args), kwargs)
        return self.recorder.run_at_once(func, args, kwargs)


def replacement_in_progress(what: str) -> Recorder:
    recorder = active_recorder.get()
    if recorder is None or recorder.role != "replacement":
        raise ConfigError(f"{what} makes a call in the graph, so it can be used only in a replacement")
    return recorder


class Recorder(GraphWriter):
    def __init__(self, graph: Graph, role: Role, keeps_draws: bool = True) -> None:
        super().__init__(graph, role)
        self.keeps_draws = keeps_draws
        self.inside_torch = 0
        # By storage, each real tensor that the code has written to, and the copy that each call makes of it.
        self._copies: dict[int, tuple[torch.Tensor, fx.Node]] = {}

    @contextmanager
    def active(self) -> Iterator[Recorder]:
        token = active_recorder.set(self)
        try:
            if self.role == "model":
                yield self
            else:
                with interrupts_deferred(), _WAITING, _Interceptor(self):
                    yield self
        finally:
            active_recorder.reset(token)

    def run_at_once(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A torch call on real tensors and literals alone."""
        return function(*args, **kwargs)

    def must_record(self, function: Any, args: Any, kwargs: Any) -> bool:
        given = leaves((args, kwargs))
        if any(isinstance(leaf, (Value, *SYMBOLIC)) for leaf in given):
            return True
        if self._copies and any(torch.is_tensor(leaf) and self._copy_of(leaf) for leaf in given):
            return True
        if isinstance(function, (OpOverload, OpOverloadPacket)):
            kind = registered_op(str(function))
            return kind is not None and kind.name in ops.NOT_AT_BUILD_TIME
        name = getattr(function, "__name__", "")
        if not (
            self.keeps_draws
            and inspect.isbuiltin(function)
            and function.__module__ == "torch"
            and hasattr(aten, name)
        ):
            return False
        if self.role == "model":
            return not any(map(torch.is_tensor, given))  # a factory makes a new tensor for each call
        return (
            not name.endswith("_")
            and torch.Tag.nondeterministic_seeded in overloads(getattr(aten, name))[0].tags
        )

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Records a call that torch dispatched to us, or that a graph holds."""
        if isinstance(function, CustomOpDef):
            function = function._opoverload
        if isinstance(function, OpOverload):
            call = bind(
                function, map_leaves(args, self.unwrap), map_leaves(kwargs, self.unwrap), checked=False
            )
            return self.record(*call) if call else self.foreign("call_function", function, args, kwargs)
        if isinstance(function, OpOverloadPacket):
            return self._resolve(overloads(function), "call_function", function, args, kwargs)
        if function in spellings.OPERATORS:
            return self._operator(function, args)
        if function is operator.getitem:
            return self._getitem(*args)
        if function is operator.setitem:
            return self._setitem(*args)
        if function in spellings.COLLECTIVES and self.role != "model":
            return spellings.COLLECTIVES[function](*args, **kwargs)
        if not is_torch_code(function):
            return self.foreign("call_function", function, args, kwargs)
        name = function.__name__
        if name == "__get__":
            return self.attribute(self.graph.value(self.unwrap(args[0])), function.__self__.__name__)
        if name.startswith("__") and hasattr(operator, name):
            return self.call(getattr(operator, name), args, kwargs)
        if function is torch.Tensor.unflatten:  # its body would dispatch to itself again
            return self.method(name, *args, **kwargs)
        if inspect.isfunction(function):
            by_hand = spellings.FUNCTIONALS.get(function)
            if self.role == "pattern":
                by_hand = spellings.IN_PATTERNS.get(function, by_hand)
            run = (
                (lambda: by_hand(*args, **kwargs))
                if by_hand
                else lambda: undispatched(function)(*args, **kwargs)
            )
            return self.trace(
                run, lambda: self.foreign("call_function", function, args, kwargs), intercept=not by_hand
            )
        if hasattr(function, "__objclass__") or name in queries.METHODS:
            return self.method(name, *args, **kwargs)
        return self._resolve(ops_named(name), "call_function", function, args, kwargs)

    def method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        owner = self.graph.value(self.unwrap(args[0]))

        def as_is() -> Any:
            return self.foreign("call_method", name, args, kwargs)

        if kind_of(owner.node) not in ("tensor", "any"):
            return as_is()
        if name in queries.METHODS:
            return queries.method(self, name, owner, *args[1:], **kwargs)
        if name in spellings.METHODS:
            return self.trace(lambda: spellings.METHODS[name](owner, *args[1:], **kwargs), as_is)
        function = getattr(torch.Tensor, name, None)
        if inspect.isfunction(function) and name not in ("split", "unflatten"):
            return self.trace(lambda: function(*args, **kwargs), as_is)
        return self._resolve(ops_named(name), "call_method", name, args, kwargs)

    def attribute(self, value: Value, name: str) -> Any:
        if name in spellings.PROPERTIES and kind_of(value.node) in ("tensor", "any"):
            return self._resolve(
                ops_named(spellings.PROPERTIES[name]), "call_function", getattr, (value,), {}
            )
        return queries.attribute(self, value, name)

    def unpack(self, value: Value, instruction: str, count: Any) -> list[Any]:
        return queries.unpack(self, value, instruction, count)

    def trace(self, run: Callable[[], Any], fallback: Callable[[], Any], intercept: bool = False) -> Any:
        """Runs torch's own Python code on graph values. If it cannot be followed, the call is kept whole."""
        mark = len(self.created)
        self.inside_torch += 1
        try:
            if not intercept:
                return run()
            with _Interceptor(self):
                return run()
        except (InferShapeError, Refused, NewGuardError):
            raise
        except Exception as error:
            if self.role != "model" and not isinstance(error, NotKnown):
                raise
            self.undo(mark)
        finally:
            self.inside_torch -= 1
        return fallback()

    def call_again(self, value: Value, changes: dict[str, Any]) -> Any:
        """The call that gave ``value``, with some arguments changed."""
        target, bound = value.node.target, value.arguments
        if self.role != "replacement" or not (isinstance(target, OpOverload) or target is operator.getitem):
            raise ConfigError(
                f"with_args repeats a call to an op in a replacement, which {value.name} is not"
            )
        for name in changes:
            _ = value[name]  # a wrong name gets its error
        bound = map_leaves(bound | changes, self.unwrap)
        if not isinstance(target, OpOverload):
            return self.call(operator.getitem, self.wrap((bound["input"], bound["index"])), {})
        # mm and bmm take one rank only.
        own = [] if value.op == "matmul" else [target, *overloads(target.overloadpacket)]
        for op in (*own, *overloads_named(value.op)):
            if (spelt := spelt_for(op, bound)) and (call := bind(op, *spelt)):
                return self.record(*call)
        kinds = ", ".join(f"{name}: {kind_of(bound[name])}" for name in changes)
        raise ConfigError(f"No form of {value.op} takes with_args({kinds})")

    def _resolve(
        self, candidates: Any, op: str, target: Any, args: Any, kwargs: Any, spelled: Any = None
    ) -> Any:
        options = {
            k: v
            for k, v in kwargs.items()
            if not (k in ("out", "requires_grad") and (v is None or v is False))
        }
        unwrapped = map_leaves(args, self.unwrap), options and map_leaves(options, self.unwrap)
        is_out_variant = "out" in options and all(each.namespace == "aten" for each in candidates)
        call = None if is_out_variant else resolve(candidates, *unwrapped)
        if call is None:
            return self.foreign(op, target, *(spelled or (args, kwargs)))
        # Before the call is recorded: afterwards, the target of an in-place op unwraps to the op itself.
        given = effects.nodes_in(unwrapped) if self.role == "model" else []
        unsure = [node for node in given[spelled is None :] if kind_of(node) == "any"]
        as_spelled = unsure and map_leaves(spelled or (args, kwargs), self.unwrap)
        result = self.record(*call)
        if unsure and isinstance(result, Value) and result.node.target is call[0]:
            # The operand may turn out to be a number or a list, so unless a pass rewrites the node, it runs as written.
            slots = effects.operands(result.node)
            written = map_leaves(as_spelled, lambda x: _slot(x, slots))
            result.node.meta["as_written"] = op, target, written
            if spelled and len(unsure) == len(given) and "val" not in result.node.meta:
                result.node.meta["kind"] = "any"
        return result

    def _operator(self, function: Any, args: tuple[Any, ...]) -> Any:
        name = spellings.OPERATORS[function]
        kinds = [kind_of(self.unwrap(arg)) for arg in args]
        operands = args
        if "tensor" not in kinds and "any" not in kinds:
            return self.foreign("call_function", function, args, {})
        if kinds[0] in NUMBERS:
            name = name.rstrip("_")
            if name == "div" and kinds[1] == "tensor":
                return args[1].reciprocal() * args[0]
            if name in spellings.REFLECTED:
                name, operands = spellings.REFLECTED[name], args[::-1]
        return self._resolve(ops_named(name), "call_function", function, operands, {}, spelled=(args, {}))

    def _getitem(self, whole: Any, index: Any) -> Any:
        def as_is() -> Any:
            return self.foreign("call_function", operator.getitem, (whole, index), {})

        if kind_of(self.unwrap(whole)) != "tensor":
            return as_is()
        value = self.graph.value(self.unwrap(whole))
        return self.trace(lambda: spellings.subscript(value, index, self.role), as_is)

    def _setitem(self, whole: Any, index: Any, item: Any) -> Any:
        def as_is() -> Any:
            return self.foreign("call_function", operator.setitem, (whole, index, item), {})

        if kind_of(target := self.own(whole)) != "tensor":
            return as_is()
        return self.trace(lambda: spellings.assign(self.graph.value(target), index, item, self.role), as_is)

    def own(self, target: Any) -> Any:
        """A replacement that writes to a real tensor means a new copy of it for each call."""
        node = self.unwrap(target) if not isinstance(target, fx.Node) else target
        if self.role == "model" or not isinstance(node, fx.Node) or node.op != "get_attr":
            return node
        held = node.meta["attribute"]
        if not self._copy_of(held):
            with DisableTorchFunction():
                is_whole = held.nbytes == held.untyped_storage().nbytes()
                whole = held if is_whole else held.new_empty(0).set_(held.untyped_storage())
                key = storage_id(held)
            self._copies[key] = whole, self.new_copy(whole)
        return self.unwrap(held)

    def new_copy(self, whole: torch.Tensor) -> fx.Node:
        return self.record(aten.clone.default, (self.tensor(whole),), {}).node  # type: ignore[no-any-return]

    def _copy_of(self, held: torch.Tensor) -> tuple[torch.Tensor, fx.Node] | None:
        with DisableTorchFunction():
            found = self._copies.get(storage_id(held))
        return found if found and found[1] in self.graph else None

    def tensor(self, held: torch.Tensor) -> fx.Node:
        if not self._copies or not (found := self._copy_of(held)):
            return super().tensor(held)
        with DisableTorchFunction():
            own, its = ((list(x.shape), list(x.stride()), x.storage_offset()) for x in (held, found[0]))
            if held.dtype != found[0].dtype:
                raise Refused("the replacement writes to a tensor that it also views as another dtype")
        whole = versions.newest(self._latest, found[1])
        return whole if own == its else self.record(aten.as_strided.default, (whole, *own), {}).node

    def record(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Adds a bound call, whose arguments are nodes and literals."""
        if op in spellings.OPS:
            args, kwargs = self.wrap((args, kwargs))
            return self.trace(
                lambda: spellings.OPS[op](*args, **kwargs),
                lambda: self.foreign("call_function", op, args, kwargs),
            )
        if (known := queries.shortcut(self, op, args, kwargs)) is not queries.NO_SHORTCUT:
            return known
        if self.graph.has_versions and target_name(op) in ops.READS_NO_ELEMENT:
            args = fx.map_arg(args, versions.oldest)  # type: ignore[assignment]
        twin = pure_variant(op)
        if twin is None or not isinstance(args[0], fx.Node):
            for written in (
                effects.nodes_in(effects.written_values(op, args, kwargs)) if self.role != "model" else ()
            ):
                if (own := self.own(written)) is not written:
                    args, kwargs = map_leaves((args, kwargs), lambda x: own if x is written else x)  # noqa: B023
            return self.add_write(op, args, kwargs, {"kind": result_kind(op)})
        local_view = torch.Tag.inplace_view in op.tags and effects.is_call(args[0])
        idle = target_name(op) in ops.DROPOUT and args[2] is False
        meta: dict[str, Any] = {"kind": "tensor"}
        if self.role == "pattern" or local_view or idle:
            meta |= {} if idle or torch.Tag.inplace_view in op.tags else {"in_place": True}
            op = twin
        else:
            args = (self.own(args[0]), *args[1:])
        result = self.add_write(op, args, kwargs, meta)
        self._latest.setdefault(args[0], result.node)
        return result

    def add_write(self, op: OpOverload, args: Any, kwargs: Any, meta: dict[str, Any]) -> Any:
        """Adds a call that may write, with the new versions if the graph has those."""
        first = len(self.created)
        result = self.add("call_function", op, args, kwargs, meta)
        self.show_writes(self.created[first])
        return result

    def show_writes(self, call: fx.Node) -> None:
        if self.graph.has_versions:
            self.created += versions.show_writes(self.graph, call, self._latest)


class Slot(int):
    """The position of a node among another node's operands."""


def _slot(leaf: Any, operands: list[fx.Node]) -> Any:
    return Slot(operands.index(leaf)) if isinstance(leaf, fx.Node) else leaf
