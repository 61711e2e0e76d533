"""A region as plain data, which is what gets saved, and its translation into a program."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fxfusion.ir.constants import constant_of
from fxfusion.ir.graph import create_node
from fxfusion.ir.literals import SYMBOLIC, leaves, map_leaves
from fxfusion.ir.ops import arguments, op_name, parameters
from fxfusion.ir.provenance import source_line
from fxfusion.ir.value import Value
from fxfusion.runtime.module import OptimizedModule
from fxfusion.shapes.symbols import example_value, solve_linear
from fxfusion.support.torch_internals import OpOverload
from fxfusion.targets.codegen import forms as forms
from fxfusion.targets.codegen.compiler import Cpu
from fxfusion.targets.codegen.forms.table import ANY, FORMS, PLACEMENT, require
from fxfusion.targets.codegen.lowering import Lowering
from fxfusion.targets.codegen.program import symbol
from fxfusion.targets.codegen.scalars import Address, Body, Buffer, Scalar
from fxfusion.targets.codegen.sizes import Index, Size, dense_strides, example, from_sympy
from fxfusion.targets.codegen.tensors import Tensor, in_memory, moved
from fxfusion.targets.codegen.weights import Constant, shared

_WIDENED = {torch.bfloat16: "from_bfloat16({})", torch.float16: "from_float16({})"}


@dataclass(frozen=True)
class Type:
    """Sizes are ints or sympy expressions. Saved modules refer to this class by its name."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype


@dataclass
class Blueprint:
    """Saved modules refer to this class by its name. Its tables go by the names of the graph's nodes."""

    module: OptimizedModule  # takes the inputs and then the constants
    types: dict[str, Any]  # a Type, a list of them, or a size
    examples: dict[Any, int]  # the example's value for each symbol
    groups: dict[str, Any]  # equal for the calls of one match.fuse()
    sources: dict[str, str]  # the model's line

    @staticmethod
    def of(region: fx.GraphModule) -> tuple[Blueprint, list[torch.Tensor]]:
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        read = region.graph.find_nodes(op="get_attr")
        for node in sorted(
            region.graph.nodes, key=lambda node: (node.op != "placeholder", node.op != "get_attr")
        ):
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            if isinstance(node.target, OpOverload):  # with the defaults that were left out
                args += tuple(each.default for each in parameters(node.target) if not each.keyword_only)[
                    len(args) :
                ]
            op, target = ("placeholder", node.name) if node.op == "get_attr" else (node.op, node.target)
            copies[node] = create_node(graph, op, target, args, kwargs, node.name)
        vals = {copy.name: node.meta["val"] for node, copy in copies.items() if "val" in node.meta}
        blueprint = Blueprint(
            OptimizedModule({}, graph),
            {name: _described(val) for name, val in vals.items()},
            _examples(leaves([*vals.values()])),
            {copy.name: node.meta["group"] for node, copy in copies.items() if "group" in node.meta},
            {copy.name: source_line(node) for node, copy in copies.items() if node.op == "call_function"},
        )
        return blueprint, [operator.attrgetter(node.target)(region) for node in read]


def _described(val: Any) -> Any:
    if isinstance(val, (tuple, list)):
        return [*map(_described, val)]
    if isinstance(val, torch.Tensor):
        return Type(tuple(map(_described, val.shape)), tuple(map(_described, val.stride())), val.dtype)
    return val.node.expr if isinstance(val, SYMBOLIC) else val


def _examples(vals: Sequence[Any]) -> dict[Any, int]:
    found = {}
    for val in vals:
        sizes: Any = val.shape if torch.is_tensor(val) else [val]
        for size in sizes:
            for each in sorted(size.node.expr.free_symbols, key=str) if isinstance(size, SYMBOLIC) else ():
                if each not in found:
                    env = size.node.shape_env
                    found[each] = example_value(
                        env.create_symintnode(each, hint=int(env.backed_var_to_val[each]))
                    )
    return found


class Port(NamedTuple):
    """An input or an output."""

    shape: list[Size]
    strides: list[Size] | None  # None for an input that only tells a size
    dtype: torch.dtype


class Translation:
    def __init__(
        self, cpu: Cpu, examples: dict[Any, int], groups: dict[fx.Node, Any], is_trial: bool = False
    ) -> None:
        self.lowering = Lowering(cpu, groups, is_trial)
        self.symbols = {
            each: symbol(place, max(1, value)) for place, (each, value) in enumerate(examples.items())
        }
        self.constants: list[Constant] = []

    def sizes(self, given: Sequence[Any]) -> list[Size]:
        return [from_sympy(size, self.symbols) for size in given]

    def constant(self, node: fx.Node, plain: torch.Tensor) -> Tensor:
        held = Constant(
            plain if self.lowering.is_trial or not _is_table(plain, node) else shared(plain),
            self.lowering.is_trial,
        )
        self.constants.append(held)
        tensor = in_memory(Address(Buffer(plain.dtype, data=held.plain)), plain.shape, plain.stride())
        if not held.is_trial and plain.ndim == 2 and _is_tied(node):
            tensor.rule = _from_panels(held, self.lowering.cpu)
        tensor.constant = held
        return tensor

    def call(self, node: fx.Node, described: Any, operand: Callable[[Any], Any]) -> Any:
        require(op_name(node) in FORMS, "it is not on the list of ops that are tested to agree with eager")
        (function, signature, dtypes), k = FORMS[op_name(node)], self.lowering
        results = leaves(described)
        for result in results:
            require(result.dtype in dtypes, f"it is not tested in {result.dtype}")
        shapes = [self.sizes(result.shape) for result in results]
        k.begin(node, shapes if isinstance(described, list) else shapes[0], results[0].dtype)
        k.needs += [size for shape in shapes for size in shape]
        given = {
            name: map_leaves(item, operand) for name, item in arguments(node).items() if name not in PLACEMENT
        }
        try:
            signature.bind(k, **given)
        except TypeError:
            require(False, "this overload is not on the list of those that are tested to agree with eager")
        made = function(k, **given)
        require(isinstance(made, list) == isinstance(described, list), "this overload has other results")
        for tensor, shape in zip(leaves(made), shapes):
            k.equate(tensor.shape, shape)  # from here on, torch's spelling holds
        return made


def _is_tied(node: fx.Node) -> bool:
    """A linear's weight that another op reads too, as an embedding does."""
    as_weight = [
        op_name(user) == "linear" and user.args[1] is node is not user.args[0] for user in node.users
    ]
    return any(as_weight) and not all(as_weight)


def _is_table(plain: torch.Tensor, node: fx.Node) -> bool:
    return plain.is_contiguous() and all(op_name(user) == "embedding" for user in node.users)


def _from_panels(held: Constant, cpu: Cpu) -> Callable[[Body, Index], Scalar]:
    panels, depth = held.packed(cpu, (0, 1), may_narrow=True), held.plain.shape[1]

    def rule(body: Body, index: Index) -> Scalar:
        row, k = index
        offset = row // panels.width * (depth - 1) * panels.width + k * panels.width + row
        stored = body.load(Address(panels.address.buffer, offset))
        return body.let(torch.float32, _WIDENED[panels.dtype], stored) if panels.dtype in _WIDENED else stored

    return rule


def try_form(cpu: Cpu, call: Value) -> None:
    """Raises Refused unless the call has a form."""
    node = call.node
    given = leaves(fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"]))
    vals = [*given, *leaves(node.meta["val"])]
    for val in filter(torch.is_tensor, vals):
        require(val.device.type == "cpu", "it is not on the CPU")
        require(
            val.dtype in ANY or op_name(node).startswith("fxfusion::"), f"it is not tested in {val.dtype}"
        )
        require(example_value(val.numel()) != 0, "a tensor is empty")
    sized = [val for val in vals if isinstance(val, (torch.Tensor, *SYMBOLIC))]
    require(not free_unbacked_symbols(sized), "a size depends on the data")
    require(
        all(isinstance(val, torch.SymInt) for val in vals if isinstance(val, SYMBOLIC)),
        "it takes a dynamic fraction",
    )
    translation = Translation(cpu, _examples(vals), {}, is_trial=True)

    def operand(leaf: Any) -> Any:
        if not isinstance(leaf, fx.Node):
            return translation.sizes([leaf.node.expr])[0] if isinstance(leaf, SYMBOLIC) else leaf
        if (known := constant_of(call.graph, leaf)) is not None:
            return translation.constant(leaf, known)
        shape = translation.sizes(_described(leaf.meta["val"]).shape)
        return in_memory(Address(Buffer(leaf.meta["val"].dtype)), shape, dense_strides(shape))

    translation.call(node, _described(node.meta["val"]), operand)


class Program(Translation):
    def __init__(self, cpu: Cpu, blueprint: Blueprint, constants: Sequence[torch.Tensor]) -> None:
        nodes = blueprint.module.graph.nodes
        groups = {node: blueprint.groups[node.name] for node in nodes if node.name in blueprint.groups}
        super().__init__(cpu, blueprint.examples, groups)
        self.types = blueprint.types
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self.readings: dict[
            Any, tuple[int, int, int, int]
        ] = {}  # for each symbol: input, axis, scale and offset
        self._made: dict[fx.Node, Any] = {}
        placeholders = blueprint.module.graph.find_nodes(op="placeholder")
        count = len(placeholders) - len(constants)
        for node in placeholders[:count]:
            self._made[node] = self._input(node)
        require(
            self.readings.keys() == self.symbols.keys(),
            "a dynamic size cannot be read from any of its inputs",
        )
        for node, plain in zip(placeholders[count:], constants):
            self._made[node] = self.constant(node, plain)
        for node in nodes:
            if node.op == "call_function":
                self._lower(node)
        for node in leaves(blueprint.module.graph.output_node().args):
            self._output(self._made[node])

    def _input(self, node: fx.Node) -> Tensor:
        described, place = self.types[node.name], len(self.inputs)
        for axis, size in enumerate(described.shape):
            if not isinstance(size, int) and (linear := solve_linear(size)):
                self.readings.setdefault(linear[0], (place, axis, *linear[1:]))
        shape = self.sizes(described.shape)
        is_known = all(
            getattr(each, "free_symbols", set()) <= self.symbols.keys() for each in described.strides
        )
        # An input that is laid out otherwise is copied, which an expanded one would have no room for.
        strides = self.sizes(described.strides) if is_known else dense_strides(shape)
        if not is_apart([*map(example, shape)], [*map(example, strides)]):
            strides = dense_strides(shape)
        is_read = any(op_name(user) != "sym_size" for user in node.users)
        self.inputs.append(Port(shape, strides if is_read else None, described.dtype))
        self.lowering.needs += shape
        return in_memory(Address(Buffer(described.dtype, place=place)), shape, strides)

    def _operand(self, leaf: Any) -> Any:
        if not isinstance(leaf, fx.Node):
            return leaf
        return self._made[leaf] if leaf in self._made else self.sizes([self.types[leaf.name]])[0]

    def _lower(self, node: fx.Node) -> None:
        k, described = self.lowering, self.types.get(node.name)
        if not isinstance(described, (Type, list)):
            return  # a size, which is worked out from its formula
        if node.target is operator.getitem:
            k.begin(node, None, None)
            made = self._made[node.args[0]][node.args[1]]  # type: ignore[index]
        else:
            made = self.call(node, described, self._operand)
        if isinstance(made, Tensor):
            if made.shape != (shape := self.sizes(described.shape)):  # type: ignore[union-attr]
                made = moved(made, shape, lambda index: index)
            k.end(made)
        else:
            k.inherits()
        self._made[node] = made

    def _output(self, x: Tensor) -> None:
        place, strides = len(self.inputs) + len(self.outputs), dense_strides(x.shape)
        self.outputs.append(Port(x.shape, strides, x.dtype))
        self.lowering.fresh, self.lowering.call = None, x.call
        start, own = x.located() or (None, [])
        is_dense = all(size == 1 or a == b for size, a, b in zip(x.shape, own, strides))
        if start and is_dense and (start.offset, start.buffer.size, start.buffer.place) == (0, x.numel, None):
            start.buffer.place = place  # whatever computes it writes straight into the output
        else:
            self.lowering.copied(x, range(x.ndim), Buffer(x.dtype, x.numel, place))


def is_apart(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """True if no two elements share memory."""
    reach = 1
    for stride, size in sorted(zip(strides, shape)):
        if (size > 1 and stride < reach) or not stride:
            return False
        reach += (size - 1) * stride
    return True
