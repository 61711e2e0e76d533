"""Adds a rewrite's calls to one of Inductor's graphs, in the form that the graph has at that hook."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from fxfusion.capturing.compiled import fake_of
from fxfusion.errors import Refused, first_line
from fxfusion.ir import effects
from fxfusion.ir.desc import same_shape
from fxfusion.ir.graph import create_node
from fxfusion.ir.literals import SYMBOLIC, leaves, map_leaves
from fxfusion.ir.ops import op_name, parameters
from fxfusion.rewriting.replacement import Rewrite
from fxfusion.rewriting.session import Session
from fxfusion.shapes import rules
from fxfusion.shapes.symbols import evaluate, solve_linear
from fxfusion.support.torch_internals import NewGuardError, OpOverload, enable_python_dispatcher, storage_id
from fxfusion.torch_compile.recorded_stretch import RecordedStretch


class Inserter:
    """Inserts at the graph's insertion point. Arguments hold nodes of that graph, literals and dynamic sizes."""

    key: str  # where the graph keeps its fake tensors

    def __init__(self, stretch: RecordedStretch) -> None:
        self.stretch, self.graph, self.inference = stretch, stretch.host, stretch.inference
        self.marks: dict[str, Any] = {}

    def check(self, session: Session, rewrite: Rewrite) -> None:
        """Refuses a rewrite that could not be written back."""
        if rewrite.condition:
            raise Refused(
                f"it depends on a dynamic size: it holds where {rewrite.condition}, and Inductor's graph cannot choose"
            )
        for node in rewrite.new_nodes:
            if node.op == "call_module" or not torch.is_tensor(node.meta.get("attribute", torch.empty(0))):
                raise Refused("the replacement holds a module or an object, which Inductor's graph cannot")

    def constant(self, held: torch.Tensor) -> fx.Node:
        raise NotImplementedError

    def call(self, op: str, target: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def call_on_copies(self, op: OpOverload, args: Any, kwargs: Any) -> tuple[Any, list[fx.Node]]:
        """The op's own results, and the new contents of each operand that it would write."""
        raise NotImplementedError

    def val(self, node: fx.Node) -> Any:
        return fake_of(node)

    def _add(self, op: str, target: Any, args: Any, kwargs: Any, val: Any) -> fx.Node:
        node = create_node(self.graph, op, target, tuple(args), dict(kwargs), None)
        node.meta |= self.marks | ({} if val is None else {self.key: val})
        return node

    def _vals(self, tree: Any) -> Any:
        return map_leaves(tree, lambda leaf: self.val(leaf) if isinstance(leaf, fx.Node) else leaf)

    def size(self, size: Any) -> Any:
        """The node that computes a dynamic size. Anything else stays as it is."""
        if not isinstance(size, SYMBOLIC):
            return size
        expression, before = size.node.expr, set(self.graph.nodes)
        result = evaluate(expression, {symbol: self._symbol(symbol) for symbol in expression.free_symbols})
        for node in self.graph.nodes:
            if node not in before and self.key not in node.meta:
                node.meta[self.key] = node.target(*self._vals(node.args))
        return result.node if isinstance(result, fx.Proxy) else result

    def _symbol(self, symbol: Any) -> Any:
        for node in self.graph.find_nodes(op="placeholder"):
            val = fake_of(node)
            for axis, size in enumerate(val.shape if isinstance(val, torch.Tensor) else [val]):
                linear = solve_linear(size.node.expr) if isinstance(size, torch.SymInt) else None
                if linear and linear[0] == symbol:
                    if isinstance(val, torch.Tensor):
                        node = self._add("call_function", torch.ops.aten.sym_size.int, (node, axis), {}, size)
                    proxy: Any = fx.Proxy(node, fx.proxy.GraphAppendingTracer(self.graph))
                    return proxy if linear[1:] == (1, 0) else (proxy - linear[2]) // linear[1]
        raise Refused(f"the dynamic size {symbol} cannot be read from any input")


class PreGradInserter(Inserter):
    """Before AOTAutograd any torch call will do."""

    key = "example_value"

    def constant(self, held: torch.Tensor) -> fx.Node:
        # AOTAutograd has already collected the module's tensors, so the values go into the graph.
        options = {"dtype": held.dtype, "device": held.device}
        flat = self._add(
            "call_function",
            torch.tensor,
            (held.flatten().tolist(),),
            options,
            self.inference.fake(held.flatten()),
        )
        return self.call("call_function", torch.ops.aten.reshape.default, (flat, list(held.shape)), {})

    def call(self, op: str, target: Any, args: Any, kwargs: Any) -> Any:
        vals, val = self._vals((tuple(args), dict(kwargs))), None
        known = all(self.val(node) is not None for node in effects.nodes_in((args, kwargs)))
        if known and (isinstance(target, OpOverload) or target is operator.getitem):
            val, _ = self.inference.infer(
                target, vals[0], vals[1], self.stretch.graph.autocast, may_guard=False
            )
        args, kwargs = map_leaves((args, kwargs), self.size)
        return self._add(op, target, args, kwargs, val)


@dataclass
class _Written:
    """A tensor before and after a call on copies, and the parts of it that the call wrote."""

    old: fx.Node
    new: fx.Node
    parts: set[fx.Node]


def _lie_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    return same_shape(*((*x.shape, *x.stride(), x.storage_offset()) for x in (one, other)))


class PostGradInserter(Inserter):
    """After AOTAutograd, calls must be functional and decomposed, and their fakes must alias as real tensors do."""

    key = "val"

    def __init__(self, stretch: RecordedStretch) -> None:
        super().__init__(stretch)
        self._written: dict[fx.Node, _Written] = {}  # by the new contents of a slice, or its tensor's scatter

    def check(self, session: Session, rewrite: Rewrite) -> None:
        super().check(session, rewrite)
        for node in filter(effects.is_call, rewrite.new_nodes):
            name = op_name(node)
            if name == "updated" or "on_copies" in node.meta:
                continue
            if effects.written_operands(node) or not (
                isinstance(node.target, OpOverload) or node.target is operator.getitem
            ):
                raise Refused(f"the replacement's `{name}` is not functional, as a post-grad graph must be")
            if node.target is operator.getitem or effects.is_collective(node):
                continue
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta.get("val"))
            try:
                if name not in rules.CONVOLUTIONS:  # their guards only pick a kernel
                    self._decomposed(node.target, args, kwargs)
            except NewGuardError:
                raise
            except Exception as error:
                raise Refused(
                    f"Inductor cannot decompose the replacement's `{name}`: {first_line(error)}"
                ) from error

    def constant(self, held: torch.Tensor) -> fx.Node:
        module = self.graph.owning_module
        assert module is not None
        name = f"_fxfusion_constant{len(module._buffers)}"
        module.register_buffer(name, held)
        return self._add("get_attr", name, (), {}, self.inference.mode.from_tensor(held, static_shapes=True))

    def call(self, op: str, target: Any, args: Any, kwargs: Any) -> Any:
        with self.inference.symbols.unguarded():
            if target is torch.ops.aten.slice_scatter.default and (done := self._put_back(*args)):
                return done
            if not isinstance(target, OpOverload) or effects.reaches_outside(target):
                return self._run(target, *map_leaves((args, kwargs), self.size))
            traced = self._decomposed(target, *self._vals((args, kwargs)))
            operands = [self.size(x) for x in leaves((args, kwargs)) if isinstance(x, (fx.Node, *SYMBOLIC))]
            copies: dict[fx.Node, Any] = dict(zip(traced.graph.find_nodes(op="placeholder"), operands))
            for node in traced.graph.nodes:
                given = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
                if node.op == "get_attr":
                    copies[node] = self.constant(getattr(traced, node.target))
                elif node.op == "call_function":
                    copies[node] = self._run(node.target, *given)
            return given[0][0]

    def call_on_copies(self, op: OpOverload, args: Any, kwargs: Any) -> tuple[Any, list[fx.Node]]:
        given = dict(zip((parameter.name for parameter in parameters(op)), args)) | dict(kwargs)
        given = {parameter.name: given.get(parameter.name, parameter.default) for parameter in parameters(op)}
        # Inductor can copy a view only by way of the tensor that it lies in.
        paths = {p.name: self._views_to(given.pop(p.name)) for p in parameters(op) if p.written}
        bases = list({path[0]: None for path in paths.values() if path})
        for name, path in paths.items():
            given[f"_{name}_base_index"] = bases.index(path[0]) if path else None
            if len(path) > 1:
                val = self.val(path[-1])
                place = {"size": val.shape, "stride": val.stride(), "storage_offset": val.storage_offset()}
                given |= {
                    f"_{name}_{key}": list(x) if isinstance(x, tuple) else x for key, x in place.items()
                }
        count, contents = len(op._schema.returns), []
        with self.inference.symbols.unguarded():
            call = self._run(
                auto_functionalized_v2, (op,), map_leaves(given, self.size) | {"_all_bases": bases}
            )
            slots = [*range(count), *range(max(count, 1), max(count, 1) + len(bases))]
            results = [self._run(operator.getitem, (call, slot), {}) for slot in slots]
            written = {base: _Written(base, new, set()) for base, new in zip(bases, results[count:])}
            for base, *views in filter(None, paths.values()):
                new = written[base].new
                for view in views:
                    new = self._run(view.target, (new, *view.args[1:]), view.kwargs)
                contents.append(new)
                written[base].parts.add(new)
                self._written[new] = written[base]
        return results[0] if count == 1 else results[:count], contents

    def _views_to(self, operand: fx.Node | None) -> list[fx.Node]:
        """The tensor that owns an operand's memory, and each view from there to the operand."""
        if operand is None:
            return []
        path, val = [operand], self.val(operand)
        while isinstance(source := next(iter(path[0].args), None), fx.Node):
            call = source if path[0].target is operator.getitem else path[0]
            whole = leaves(self.val(source))[0]
            if not getattr(call.target, "is_view", False) or (storage_id(whole), whole.dtype) != (
                storage_id(val),
                val.dtype,
            ):
                break
            path.insert(0, source)
        return path

    def _put_back(self, whole: fx.Node, part: fx.Node, *place: Any) -> fx.Node | None:
        """Once all that a call wrote in a tensor is back in its place, that is the tensor as the call gives it."""
        if (written := self._written.get(part)) is None or part not in written.parts:
            return None
        before = self._written.get(whole) if whole is not written.old else written
        with self._faking():
            wanted = torch.ops.aten.slice.Tensor(self.val(written.new), *self._vals(place))
        if before is None or before.new is not written.new or not _lie_alike(wanted, self.val(part)):
            return None
        if not (missing := before.parts - {part}):
            return written.new
        scatter = self._run(
            torch.ops.aten.slice_scatter.default, *map_leaves(((whole, part, *place), {}), self.size)
        )
        self._written[scatter] = _Written(written.old, written.new, missing)
        return scatter

    def _run(self, target: Any, args: Any, kwargs: Any) -> fx.Node:
        if target is torch.ops.aten.view.default:
            target = torch.ops.aten.reshape.default  # as Inductor has spelled the graph's own views by now
        with self._faking():
            val = target(*self._vals(args), **self._vals(kwargs))
        return self._add("call_function", target, args, kwargs, val)

    def _decomposed(self, op: Any, args: Any, kwargs: Any) -> fx.GraphModule:
        """The call in Inductor's ops, with a placeholder for each tensor and dynamic size among the arguments."""
        variable = (torch.Tensor, *SYMBOLIC)

        def call(*operands: Any) -> Any:
            remaining = iter(operands)
            given = map_leaves((args, kwargs), lambda x: next(remaining) if isinstance(x, variable) else x)
            return op(*given[0], **given[1])

        with self._faking():
            # The tracer tells its inputs apart by identity.
            operands = [
                x.detach() if torch.is_tensor(x) else x
                for x in leaves((args, kwargs))
                if isinstance(x, variable)
            ]
            traced = make_fx(call, select_decomp_table())(*operands)
        traced.graph.eliminate_dead_code()
        return traced

    @contextmanager
    def _faking(self) -> Iterator[None]:
        with self.inference.mode, torch.no_grad(), enable_python_dispatcher():
            yield
